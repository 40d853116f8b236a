"""Runs tasks on a Ray cluster: a pool of actors for data work, and single long calls."""

from __future__ import annotations

import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from statistics import median
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.compute import nodes
from orchestrator.compute.nodes import capacity, room, staying_nodes
from orchestrator.compute.ray_internals import AutoscalerRequest
from orchestrator.errors import OrchestratorError, StoppedError
from orchestrator.steps.job import Capacity, RanksLostError, RanksOutOfMemoryError
from orchestrator.steps.process import heavy_imports

_RETRIES = 3
_PATIENCE, _LEAST_PATIENCE_SECONDS = 3, 60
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


def call(function: Callable[[], Any], concurrency: int, poll: Callable[[], None]) -> Any:
    gpus, nodes = capacity(shared=True).gpus, room(shared=False)
    if gpus:
        cpus = min((node.cpus // node.gpus for node in nodes if node.gpus), default=0)
    else:  # As many as still let all the calls find room at once.
        sizes = range(1, max((node.cpus for node in nodes), default=0) + 1)
        cpus = max((size for size in sizes if sum(node.cpus // size for node in nodes) >= concurrency), default=1)
    return _call_on(gpus, cpus, function, poll)


def _call_on(gpus: bool, cpus: int, function: Callable[[], Any], poll: Callable[[], None]) -> Any:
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


_SECONDS_TO_ANSWER, _SECONDS_TO_COUNT_KILLS = 600, 10
_GONE = (ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError)


@ray.remote(num_cpus=0)
def _call(function: Callable[[], Any]) -> Any:
    return function()


def on_every_node(function: Callable[[], Any], within: float | None = None) -> dict[str, Any]:
    calls, answers = {}, {}
    for node in staying_nodes():
        there, name = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False), node["NodeManagerHostname"]
        name += f" ({node['NodeID'][:8]})" * (name in calls)
        calls[name] = _call.options(scheduling_strategy=there).remote(function)
    ready = set(ray.wait(list(calls.values()), num_returns=len(calls), timeout=within or _SECONDS_TO_ANSWER)[0])
    for name, call in sorted(calls.items()):
        if call in ready:
            with suppress(*[ray.exceptions.RayError] if within else _GONE):
                answers[name] = ray.get(call)
        elif within:
            ray.cancel(call, force=True)
        else:
            nodes.suspects.add(name)
            raise StoppedError(f"the node {name} has not answered for {_SECONDS_TO_ANSWER} seconds")
    return answers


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
    def __init__(self, gpus: int = 0) -> None:
        """Each actor has so many."""
        self._actors: list[Any] = []
        self._gpus = gpus

    def __len__(self) -> int:
        return len(self._actors)

    def shrink(self, size: int) -> None:
        while len(self._actors) > size:
            ray.kill(self._actors.pop())

    def map(self, function: Callable[[Any], Any], tasks: Sequence[Any], workers: int) -> Iterator[tuple[int, Any]]:
        wanted = min(workers, len(tasks))
        while len(self._actors) < wanted:
            self._actors.append(_Worker.options(num_gpus=self._gpus).remote())  # type: ignore[attr-defined]
        phase, reference = uuid.uuid4().hex, ray.put(function)
        waiting, unfinished = iter(range(len(tasks))), len(tasks)
        # An actor gets work only once it has answered: on a busy cluster some never find a CPU.
        calls: dict[Any, tuple[Any, int | None, float]] = {
            actor.ready.remote(): (actor, None, 0) for actor in self._actors[:workers]
        }
        idle, repeated, usual = list[Any](), set[int](), deque[float](maxlen=100)

        def start(actor: Any, index: int) -> None:
            calls[actor.run.remote(phase, [reference], tasks[index])] = (actor, index, time.monotonic())

        while unfinished:
            for call in ray.wait(list(calls), timeout=1)[0]:
                actor, index, began = calls.pop(call)
                outcome = _outcome_of(call)
                if (following := next(waiting, None)) is not None:
                    start(actor, following)
                else:
                    idle.append(actor)
                if index is not None:
                    for other in [other for other in calls if calls[other][1] == index] if index in repeated else ():
                        ray.kill(slower := calls.pop(other)[0])
                        self._actors.remove(slower)
                    usual.append(time.monotonic() - began)
                    unfinished -= 1
                    yield index, outcome
            # A task on a sick machine or a stalled connection starts again elsewhere. The first to end counts.
            if idle and usual and getattr(function, "may_run_twice", False):
                overdue = time.monotonic() - max(_LEAST_PATIENCE_SECONDS, _PATIENCE * median(usual))
                for _, index, began in list(calls.values()):
                    if idle and index is not None and index not in repeated and began < overdue:
                        repeated.add(index)
                        start(idle.pop(), index)


def _outcome_of(call: Any) -> Any:
    try:
        outcome = ray.get(call)
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
        raise OrchestratorError(f"a worker died {_RETRIES + 1} times on one task: {error}") from None
    if isinstance(outcome, OrchestratorError):
        raise outcome
    return outcome


class RayCompute:
    def __init__(self, shared: bool, parts: int = 1, least: int = 1, whole: RayCompute | None = None) -> None:
        """A `shared` cluster may run others' work, and may grow."""
        self._shared, self._parts, self._least, self._whole = shared, parts, least, whole or self
        self._pool = Pool()
        self._views: list[RayCompute] = []
        self._whole._views.append(self)
        self._demand: AutoscalerRequest | None = None
        self._shrinking = threading.Lock()
        self._ranks = 0

    def part(self, parts: int, least: int = 1) -> RayCompute:
        return RayCompute(self._shared, self._parts * parts, least, self._whole)

    def spare(self) -> RayCompute | None:
        capacity = self.capacity()
        # On CPUs there is always room, since the system shares the cores out.
        if capacity.gpus and not (0 < self._ranks < capacity.ranks):
            return None
        return self._spare

    @cached_property
    def _spare(self) -> RayCompute:
        return _Spare(self._shared, self._parts, self._least, self._whole)

    def cpus(self) -> int:
        return self._share_of(max(nodes.total_cpus(), (self._shared and nodes.promised("CPUS")) or 0))

    def capacity(self) -> Capacity:
        capacity = nodes.capacity(self._shared)
        ranks = capacity.ranks
        if not capacity.gpus and (actors := sum(len(view._pool) for view in self._whole._views)):
            ranks = min(ranks + actors, nodes.total_cpus())  # A pool gives up its CPUs whenever they are needed.
        # Another part's calls come out of its share, not of this one.
        if self._shared and self._parts > 1 and in_flight:
            ranks = min(ranks + sum(in_flight), nodes.capacity(shared=False).ranks)
        return replace(capacity, ranks=self._share_of(ranks), promised=self._share_of(capacity.promised))

    def map(
        self, function: Callable[[Any], Any], tasks: Sequence[Any], workers: int | None = None
    ) -> Iterator[tuple[int, Any]]:
        return self._pool.map(function, tasks, workers or max(1, self.cpus()))

    def map_on_devices(
        self, function: Callable[[Any], Any], tasks: Sequence[Any], workers: int | None = None
    ) -> Iterator[tuple[int, Any]]:
        if not self.capacity().gpus:
            yield from self.map(function, tasks, workers)
            return
        self._empty_the_pool()
        pool, capacity = Pool(gpus=1), self.capacity()
        try:
            yield from pool.map(function, tasks, workers or max(capacity.ranks, capacity.promised, 1))
        finally:
            pool.shrink(0)

    def call(self, function: Callable[[], Any], concurrency: int, poll: Callable[[], None]) -> Any:
        self._empty_the_pool()
        return call(function, concurrency * self._parts, poll)

    def make_room(self, ranks: int) -> None:
        self._empty_the_pool()
        if self._demand and not ranks:
            self._demand.close()
            self._demand = None
        elif ranks and self._shared and (self._demand or ranks > self.capacity().ranks):
            self._demand = self._demand or AutoscalerRequest()
            self._demand.set("GPU" if self.capacity().gpus else "CPU", ranks)

    def on_every_node(self, function: Callable[[], Any], within: float | None = None) -> dict[str, Any]:
        return on_every_node(function, within)

    def suspect(self, node: str) -> None:
        nodes.suspects.add(node)

    def run_ranks(
        self, function: Callable[[], None], workers: int, poll: Callable[[], None], timeout: float, spread: bool = False
    ) -> None:
        """With `spread`, no two ranks share a node."""
        with heavy_imports():
            from orchestrator.compute.ray_train import run_ranks, threads_for

        self._empty_the_pool()
        gpus = self.capacity().gpus
        threads = 1 if spread and not gpus else threads_for(workers * self._parts, gpus, nodes.room(self._shared))
        self._ranks, kills = workers, self._oom_kills()
        try:
            run_ranks(function, workers, poll, timeout, gpus, threads, spread)
        except RanksLostError as error:
            # To Ray, the kernel's signal looks like anyone's.
            if type(error) is RanksLostError and any(
                now > kills.get(node, now) for node, now in self._oom_kills().items()
            ):
                raise RanksOutOfMemoryError("the kernel killed it") from None
            raise
        finally:
            self._ranks = 0

    def _oom_kills(self) -> dict[str, int]:
        """By node, of those that answer soon."""
        return on_every_node(nodes.oom_kills, _SECONDS_TO_COUNT_KILLS) if self._shared else {"": nodes.oom_kills()}

    def close(self) -> None:
        for view in self._views:
            view._pool.shrink(0)
            view.make_room(0)

    def _share_of(self, count: int) -> int:
        return min(count, max(self._least, count // self._parts))

    def _empty_the_pool(self) -> None:
        with self._shrinking:
            if len(self._pool):
                self._pool.shrink(0)
                time.sleep(1 if self._shared else 0)  # Until Ray counts those CPUs as free.


class _Spare(RayCompute):
    """Its calls reserve no CPU, which the ranks may all hold or be about to ask for, and have one thread."""

    def call(self, function: Callable[[], Any], concurrency: int, poll: Callable[[], None]) -> Any:
        return _call_on(self.capacity().gpus, 0, function, poll)
