"""Builds steps that need nothing of each other at the same time, each from a thread that waits for its worker."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

from orchestrator.errors import StoppedError
from orchestrator.pipeline.planning import Planned
from orchestrator.steps.progress import Progress
from orchestrator.steps.stopping import uninterruptible

_SECONDS_BETWEEN_UPDATES = 0.5


def waves(missing: list[Planned]) -> Iterator[list[Planned]]:
    """One step at a time, in order, except that those marked `side_by_side` wait until they can all go together."""
    while missing:
        unbuilt = {planned.step.name for planned in missing}
        ready = [planned for planned in missing if unbuilt.isdisjoint(need.name for need in planned.step.needs)]
        wave = [planned for planned in ready if not planned.step.side_by_side][:1] or ready
        yield wave
        missing = [planned for planned in missing if all(planned is not built for built in wave)]


class _Lane(Progress):
    """What one step of a wave has to tell."""

    def __init__(self, progress: Progress, stopping: threading.Event) -> None:
        self._progress, self._stopping = progress, stopping
        self._total, self.share, self.title, self.detail = 1, 0.0, "", ""

    def begin(self, title: str, total: int | None = None, unit: str = "", done: int = 0) -> None:
        self._total, self.title = total or 1, title

    def update(self, done: int, detail: str = "") -> None:
        if self._stopping.is_set():
            raise StoppedError("stopped")
        self.share, self.detail = done / self._total, detail

    def note(self, message: str) -> None:
        self._progress.note(message)


def build_side_by_side(
    wave: list[Planned], build: Callable[[Planned, Progress], None], width: int, progress: Progress
) -> None:
    """After a failure no more steps start, and those under way are finished, so that their work is kept."""
    stopping, failures = threading.Event(), list[BaseException]()
    lanes = [_Lane(progress, stopping) for _ in wave]

    def attempt(planned: Planned, lane: _Lane) -> None:
        try:
            if not failures and not stopping.is_set():
                build(planned, lane)
        except BaseException as error:
            if not failures and not stopping.is_set() and width > 1:
                progress.note(f"{planned.step.name} failed. The steps that are under way are finished first")
            failures.append(error)
        lane.share, lane.title = 1, ""

    progress.begin(f"{wave[0].step.stage}: {len(wave)} to run, {width} at a time", 100)
    threads = ThreadPoolExecutor(width, thread_name_prefix="step")
    try:
        futures = [threads.submit(attempt, planned, lane) for planned, lane in zip(wave, lanes, strict=True)]
        while wait(futures, _SECONDS_BETWEEN_UPDATES).not_done:
            details = [f"{lane.title} {lane.detail}".strip() for lane in lanes if lane.title]
            progress.update(int(100 * sum(lane.share for lane in lanes) / len(lanes)), "; ".join(details[:3]))
    finally:
        stopping.set()
        with uninterruptible():  # A thread that outlived the cluster would make Ray start another.
            threads.shutdown()
    if failures:
        raise failures[0]
