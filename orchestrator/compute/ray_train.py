"""Runs one attempt of a group of ranks under Ray Train: NCCL on GPUs, gloo on CPUs."""

from __future__ import annotations

import os
import tempfile
import threading
import uuid
from collections.abc import Callable
from functools import partial

from ray import train
from ray.train.torch import get_device

from orchestrator.compute import ray_internals
from orchestrator.compute.nodes import Node
from orchestrator.compute.ray_internals import RANK_TIMEOUT
from orchestrator.errors import OrchestratorError
from orchestrator.steps.job import RanksLostError, RanksNotPlacedError, RanksOutOfMemoryError

_POLL_SECONDS = 0.5
_KILLED_BY_MEMORY_MONITOR = "running low on memory"


def run_ranks(
    function: Callable[[], None],
    workers: int,
    poll: Callable[[], None],
    timeout: float,
    gpus: bool,
    threads: int,
    spread: bool,
) -> None:
    os.environ[RANK_TIMEOUT] = str(timeout)
    with tempfile.TemporaryDirectory(prefix="ray-train-") as scratch:
        trainer = ray_internals.torch_trainer(
            partial(_run_rank, function, threads),
            timeout=max(int(timeout), 60),
            scratch=scratch,
            scaling_config=train.ScalingConfig(
                num_workers=workers,
                use_gpu=gpus,
                resources_per_worker={"GPU": 1} if gpus else {"CPU": threads},
                placement_strategy="STRICT_SPREAD" if spread else "PACK",
            ),
            run_config=train.RunConfig(
                name=uuid.uuid4().hex,
                storage_path=scratch,  # Ray Train wants one. Our checkpoints go straight to the store.
                # The caller decides on retries: it knows whether the run is making progress, and how many ranks fit.
                failure_config=train.FailureConfig(
                    max_failures=0, controller_failure_limit=0, max_preemption_failures=0
                ),
            ),
        )
        failures: list[BaseException] = []

        def fit() -> None:
            try:
                trainer.fit()
            except BaseException as error:
                failures.append(error)

        # In the main thread, Ray Train would take Ctrl-C for itself and exit with status 0.
        fitting = threading.Thread(target=fit, name="ray-train", daemon=True)
        fitting.start()
        while fitting.is_alive():
            fitting.join(_POLL_SECONDS)
            poll()
        if failures:
            ray_internals.release_placement(scratch)
    if failures:
        raise _explain(failures[0])


def threads_for(workers: int, gpus: bool, nodes: list[Node]) -> int:
    """The most CPUs that each rank can have, with all of a rank's on one node."""
    if gpus:  # An offloaded optimiser runs on these.
        return max(1, min((node.cpus // node.gpus for node in nodes if node.gpus), default=1))
    most = max((node.cpus for node in nodes), default=1)
    return next((n for n in range(most, 0, -1) if sum(node.cpus // n for node in nodes) >= workers), 1)


def _run_rank(function: Callable[[], None], threads: int) -> None:
    import torch

    torch.set_num_threads(threads)
    device = get_device()
    if device.type == "cuda":
        # DeepSpeed takes LOCAL_RANK for the device's index, but Ray hands out GPUs in any order.
        os.environ["LOCAL_RANK"] = str(device.index)
    function()


def _explain(failure: BaseException) -> OrchestratorError:
    by_rank = getattr(failure, "worker_failures", {})
    of_ranks = list(by_rank.values())
    causes = of_ranks or [getattr(failure, "controller_failure", failure)]
    for cause in causes:
        if isinstance(cause, OrchestratorError):
            return cause
    if any(_KILLED_BY_MEMORY_MONITOR in str(cause) for cause in of_ranks):
        return RanksOutOfMemoryError("Ray's memory monitor killed it")
    if ray_internals.is_startup_timeout(causes[0]):
        return RanksNotPlacedError("the cluster has no free room for the workers")
    # What the other ranks have raised only follows from that.
    if lost := [rank for rank, cause in by_rank.items() if ray_internals.is_lost_worker(cause)]:
        return RanksLostError("It was killed, crashed or lost its machine", lost[0])
    lines = [line for line in str(causes[0]).strip().splitlines() if line.strip()]
    return RanksLostError(f"{type(causes[0]).__name__}: {lines[0] if lines else ''}", next(iter(by_rank), None))
