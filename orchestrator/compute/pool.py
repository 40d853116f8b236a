"""A pool of Ray actors that serves every phase of data work, so that imports and compiled kernels are paid for once."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray

from orchestrator.errors import OrchestratorError

_RETRIES = 3


@ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=_RETRIES)
class _Worker:
    def __init__(self) -> None:
        self._phase = ""
        self._function: Callable[[Any], Any] = print

    def ready(self) -> None:
        pass

    def run(self, phase: str, function: list[Any], task: Any) -> Any:
        # The function comes as a reference, so a restarted actor can fetch it and a warm one need not.
        if phase != self._phase:
            self._phase, self._function = phase, ray.get(function[0])
        try:
            return self._function(task)
        except OrchestratorError as error:
            return error  # Raised, it would arrive wrapped in Ray's traceback.


class Pool:
    def __init__(self) -> None:
        self._actors: list[Any] = []

    def __len__(self) -> int:
        return len(self._actors)

    def shrink(self, size: int) -> None:
        while len(self._actors) > size:
            ray.kill(self._actors.pop())

    def map(self, function: Callable[[Any], Any], tasks: Sequence[Any], workers: int) -> Iterator[tuple[int, Any]]:
        wanted = min(workers, len(tasks))
        while len(self._actors) < wanted:
            self._actors.append(_Worker.remote())  # type: ignore[attr-defined]
        phase, reference = uuid.uuid4().hex, ray.put(function)
        waiting, unfinished = deque(range(len(tasks))), len(tasks)
        # An actor gets work only once it has answered: on a busy cluster some never find a CPU.
        calls: dict[Any, tuple[Any, int | None]] = {
            actor.ready.remote(): (actor, None) for actor in self._actors[:workers]
        }
        while unfinished:
            for call in ray.wait(list(calls), timeout=1)[0]:
                actor, index = calls.pop(call)
                outcome = _outcome_of(call)
                if waiting:
                    following = waiting.popleft()
                    calls[actor.run.remote(phase, [reference], tasks[following])] = (actor, following)
                if index is not None:
                    unfinished -= 1
                    yield index, outcome


def _outcome_of(call: Any) -> Any:
    try:
        outcome = ray.get(call)
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
        raise OrchestratorError(f"a worker died {_RETRIES + 1} times on one task: {error}") from None
    if isinstance(outcome, OrchestratorError):
        raise outcome
    return outcome
