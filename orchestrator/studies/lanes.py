"""Runs arms side by side, each in a thread that has its own part of the cluster."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from orchestrator.errors import StoppedError
from orchestrator.steps.job import Compute
from orchestrator.steps.progress import Progress
from orchestrator.steps.stopping import uninterruptible

Work = Callable[[Compute, Progress], None]

_SECONDS_BETWEEN_UPDATES = 0.5
_PARTS = 10_000


class _Lane(Progress):
    def __init__(self, name: str, progress: Progress, stopping: threading.Event) -> None:
        self.name, self._progress, self._stopping = name, progress, stopping
        self.doing = self._title = ""
        self._total: int | None = None
        self.trained = 0.0
        """The share of its steps."""

    def begin(self, title: str, total: int | None = None, unit: str = "", done: int = 0) -> None:
        if self._stopping.is_set() and title != "train":
            raise StoppedError("stopped")
        self.doing, self._title, self._total = title, title, total

    def update(self, done: int, detail: str = "") -> None:
        # Training hears of a signal by itself, and saves a checkpoint first.
        if self._stopping.is_set() and self._title != "train":
            raise StoppedError("stopped")
        self.doing = f"{self._title} {done / self._total:.0%}" if self._total else self._title
        if self._title == "train" and self._total:
            self.trained = done / self._total

    def note(self, message: str) -> None:
        self._progress.note(f"{self.name}: {message}")


def _width(least: int, compute: Compute) -> int:
    """How many trainings of `least` workers fit at once, when the cluster has grown as far as it will."""
    compute.make_room(0)
    capacity = compute.capacity()
    return max(capacity.ranks + capacity.coming_cpus, capacity.promised) // least


def run_in_lanes(arms: Sequence[tuple[str, Work]], least: int, compute: Compute, progress: Progress) -> None:
    """An arm needs `least` workers. Its work raises only to stop the sweep, and then no other arm starts."""
    width = max(1, min(len(arms), _width(least, compute)))
    if width == 1:
        for number, (name, work) in enumerate(arms, 1):
            progress.note(f"run {number} of {len(arms)}: {name}")
            work(compute, progress)
        return

    parts: queue.SimpleQueue[Compute] = queue.SimpleQueue()
    for _ in range(width):
        parts.put(compute.part(width, least))
    stopping = threading.Event()
    lanes = [_Lane(name, progress, stopping) for name, _ in arms]

    def attempt(work: Work, lane: _Lane) -> None:
        part = parts.get()
        try:
            if not stopping.is_set():
                work(part, lane)
        except BaseException:
            stopping.set()
            raise
        finally:
            lane.doing, lane.trained = "", 1.0
            parts.put(part)

    progress.begin(f"sweep: {len(arms)} runs, {width} at a time", _PARTS * len(arms))
    threads = ThreadPoolExecutor(width, thread_name_prefix="arm")
    try:
        futures = [threads.submit(attempt, work, lane) for (_, work), lane in zip(arms, lanes, strict=True)]
        while wait(futures, _SECONDS_BETWEEN_UPDATES).not_done:
            done = int(_PARTS * sum(lane.trained for lane in lanes))
            progress.update(done, "; ".join([lane.doing for lane in lanes if lane.doing][:4]))
    except BaseException:
        stopping.set()
        raise
    finally:
        with uninterruptible():  # A thread that outlived the cluster would make Ray start another.
            threads.shutdown()
            while not parts.empty():
                parts.get().make_room(0)
            compute.make_room(0)
    for future in futures:
        future.result()
