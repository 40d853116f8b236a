"""One long call with a share of a machine to itself. It is a Ray task, so on CPUs a warm worker serves several."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ray

from orchestrator.compute.nodes import capacity, room
from orchestrator.errors import OrchestratorError
from orchestrator.steps.importing import heavy_imports

_RETRIES = 3
_SECONDS_BETWEEN_POLLS = 0.5


in_flight: list[int] = []
"""The GPUs, or else the CPUs, that each of this driver's calls has asked for."""


def _run(function: Callable[[], Any], threads: int) -> Any:
    with heavy_imports():
        import torch

    torch.set_num_threads(threads)
    try:
        return function()
    except OrchestratorError as error:
        return error  # Raised, it would arrive wrapped in Ray's traceback.


_ON_CPUS = ray.remote(max_retries=_RETRIES)(_run)
# A worker that has used a GPU stays on that card, and keeps its memory.
_ON_A_GPU = ray.remote(max_retries=_RETRIES, max_calls=1)(_run)


def call(function: Callable[[], Any], side_by_side: int, poll: Callable[[], None]) -> Any:
    gpus, nodes = capacity(shared=True).gpus, room(shared=False)
    if gpus:
        cpus = min((node.cpus // node.gpus for node in nodes if node.gpus), default=0)
    else:  # As many as still let all the calls find room at once.
        sizes = range(1, max((node.cpus for node in nodes), default=0) + 1)
        cpus = max((size for size in sizes if sum(node.cpus // size for node in nodes) >= side_by_side), default=1)
    task = (_ON_A_GPU if gpus else _ON_CPUS).options(num_cpus=cpus, num_gpus=int(gpus))
    reference, asked = task.remote(function, max(cpus, 1)), 1 if gpus else cpus
    in_flight.append(asked)
    try:
        while not ray.wait([reference], timeout=_SECONDS_BETWEEN_POLLS)[0]:
            poll()
    except BaseException:
        ray.cancel(reference, force=True)
        raise
    finally:
        in_flight.remove(asked)
    try:
        outcome = ray.get(reference)
    except (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError, ray.exceptions.OutOfMemoryError) as error:
        raise OrchestratorError(f"a worker died {_RETRIES + 1} times on one task: {error}") from None
    if isinstance(outcome, OrchestratorError):
        raise outcome
    return outcome
