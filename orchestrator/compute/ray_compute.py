"""The `Compute` of a Ray cluster that this process is connected to."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from orchestrator.compute import nodes
from orchestrator.compute.calls import call, in_flight
from orchestrator.compute.everywhere import on_every_node
from orchestrator.compute.pool import Pool
from orchestrator.steps.importing import heavy_imports
from orchestrator.steps.job import Capacity

if TYPE_CHECKING:
    from orchestrator.compute.demand import Demand


class RayCompute:
    def __init__(self, shared: bool, parts: int = 1, least: int = 1, whole: RayCompute | None = None) -> None:
        """A `shared` cluster may run others' work, and may grow."""
        self._shared, self._parts, self._least, self._whole = shared, parts, least, whole or self
        self._pool = Pool()
        self._views: list[RayCompute] = []
        self._whole._views.append(self)
        self._demand: Demand | None = None
        self._shrinking = threading.Lock()

    def part(self, parts: int, least: int = 1) -> RayCompute:
        return RayCompute(self._shared, self._parts * parts, least, self._whole)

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

    def call(self, function: Callable[[], Any], side_by_side: int, poll: Callable[[], None]) -> Any:
        self._empty_the_pool()
        return call(function, side_by_side * self._parts, poll)

    def make_room(self, ranks: int) -> None:
        self._empty_the_pool()
        if self._demand and not ranks:
            self._demand.close()
            self._demand = None
        elif ranks and self._shared and (self._demand or ranks > self.capacity().ranks):
            from orchestrator.compute.demand import Demand

            self._demand = self._demand or Demand()
            self._demand.set("GPU" if self.capacity().gpus else "CPU", ranks)

    def on_every_node(self, function: Callable[[], Any]) -> dict[str, Any]:
        return on_every_node(function)

    def run_ranks(
        self, function: Callable[[], None], workers: int, poll: Callable[[], None], timeout: float, spread: bool = False
    ) -> None:
        """With `spread`, no two ranks share a node."""
        with heavy_imports():
            from orchestrator.compute.ranks import run_ranks, threads_for

        self._empty_the_pool()
        gpus = self.capacity().gpus
        threads = 1 if spread and not gpus else threads_for(workers * self._parts, gpus, nodes.room(self._shared))
        run_ranks(function, workers, poll, timeout, gpus, threads, spread)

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
