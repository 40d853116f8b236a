"""One long call with a share of a machine to itself. It is a Ray task, so a warm worker serves one after another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ray

from orchestrator.compute.nodes import capacity, room
from orchestrator.errors import OrchestratorError

_RETRIES = 3
_SECONDS_BETWEEN_POLLS = 0.5


@ray.remote(max_retries=_RETRIES)
def _run(function: Callable[[], Any], threads: int) -> Any:
    import torch

    torch.set_num_threads(threads)
    try:
        return function()
    except OrchestratorError as error:
        return error  # Raised, it would arrive wrapped in Ray's traceback.


def call(function: Callable[[], Any], side_by_side: int, poll: Callable[[], None]) -> Any:
    gpus, nodes = capacity(shared=True).gpus, room(shared=False)
    if gpus:
        cpus = min((node.cpus // node.gpus for node in nodes if node.gpus), default=0)
    else:  # As many as still let all the calls find room at once.
        sizes = range(1, max((node.cpus for node in nodes), default=0) + 1)
        cpus = max((size for size in sizes if sum(node.cpus // size for node in nodes) >= side_by_side), default=1)
    reference = _run.options(num_cpus=cpus, num_gpus=int(gpus)).remote(function, max(cpus, 1))
    try:
        while not ray.wait([reference], timeout=_SECONDS_BETWEEN_POLLS)[0]:
            poll()
    except BaseException:
        ray.cancel(reference, force=True)
        raise
    try:
        outcome = ray.get(reference)
    except (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError, ray.exceptions.OutOfMemoryError) as error:
        raise OrchestratorError(f"a worker died {_RETRIES + 1} times on one task: {error}") from None
    if isinstance(outcome, OrchestratorError):
        raise outcome
    return outcome
