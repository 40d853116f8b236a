"""The driver's watch over one start of the ranks: it shows their progress, asks them to leave, and names a bad one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from orchestrator.config.schema import train_settings
from orchestrator.errors import DamagedError, StoppedError
from orchestrator.steps.job import Job
from orchestrator.store.filesystem import retry_for
from orchestrator.training import hangs
from orchestrator.training.downtime import Downtime
from orchestrator.training.hangs import RankState
from orchestrator.training.status import Finding, RankProcess, Request, read_ranks, read_status, send_request

SECONDS_TO_SETTLE = 2
"""What is free lags behind what has happened, so a change must last before it counts."""
_SECONDS_BETWEEN_INSPECTIONS, _SECONDS_BETWEEN_WRITES = 15, 10
_MOST_STACKS = 2


class Monitor:
    def __init__(
        self, job: Job, attempt: str, has_grown: Callable[[], bool], stop: threading.Event, downtime: Downtime
    ) -> None:
        self._job, self._attempt, self._has_grown, self._stop, self._downtime = job, attempt, has_grown, stop, downtime
        self._sent, self._notes, self._findings, self._step = Request.NONE, 0, 0, -1
        self._last_full = self._last_change = time.monotonic()
        self._last_write = -float("inf")
        self._ranks: list[RankProcess] = []
        self._in_doubt: list[RankState] = []
        self.training = False
        self.culprits: list[RankState] = []
        """The ranks that hold up the step that is under way."""

    def __call__(self) -> None:
        # Trouble with the store is the ranks' to ride out or to report.
        with retry_for(0), suppress(StoppedError, DamagedError, OSError):
            self._show_progress()
            if self._stop.is_set() and not self.training:
                raise KeyboardInterrupt  # There is nothing to save yet.
            request, reason = self._request()
            if request > self._sent:
                send_request(self._job.output, self._attempt, request)
                self._sent = request
                self._note(reason)
            self._look_for_hang()

    def _request(self) -> tuple[Request, str]:
        if self._stop.is_set():
            return Request.LEAVE_NOW, "saving a checkpoint before stopping; Ctrl-C again stops at once"
        if self._job.compute.capacity().leaving:
            return Request.LEAVE_NOW, "a node is being drained: saving, to go on without it"
        if not self._has_grown():
            self._last_full = time.monotonic()
        elif time.monotonic() - self._last_full > SECONDS_TO_SETTLE:
            return Request.LEAVE_AT_CHECKPOINT, "the cluster has grown: more workers join at the next checkpoint"
        return Request.NONE, ""

    def _show_progress(self) -> None:
        status, progress, downtime = read_status(self._job.output, self._attempt), self._job.progress, self._downtime
        if status is None:
            return
        for note in status.notes[self._notes :]:
            self._note(note)
        self._notes, news, self._findings = len(status.notes), status.findings[self._findings :], len(status.findings)
        self._report(news)
        if not self.training:
            self.training = True
            downtime.start(status.first_step)
            if status.first_step:
                self._note(f"resuming from step {status.first_step}")
            progress.begin("train", status.steps, "steps", done=status.first_step)
        if status.step != self._step:
            self._step, self._last_change, self._in_doubt, self.culprits = status.step, time.monotonic(), [], []
        downtime.reach(status.step)
        lost = f"{downtime.share:.0%} lost to restarts" * bool(downtime.restarts)
        progress.update(status.step, ", ".join(filter(None, (status.detail, lost))))
        if time.monotonic() - self._last_write > _SECONDS_BETWEEN_WRITES:
            self._last_write = time.monotonic()
            downtime.write(self._job.output)

    def _report(self, findings: Sequence[Finding]) -> None:
        for number, finding in enumerate(findings):
            self._note(finding.text)
            if finding.node:
                self._job.compute.suspect(finding.node)
            if finding.rank is not None and number < _MOST_STACKS:
                for state in hangs.inspect(self._job.compute, self._processes()[finding.rank :][:1]):
                    self._show_stack(state)

    def _look_for_hang(self) -> None:
        """A rank is named when two inspections find it in the same place. Only a frozen one is sure not to go on."""
        timeout = 60 * train_settings(self._job.config).timeout_minutes
        if time.monotonic() - self._last_change < min(_SECONDS_BETWEEN_INSPECTIONS, timeout / 4):
            return
        self._last_change = time.monotonic()
        states = hangs.inspect(self._job.compute, ranks) if (ranks := self._processes()) else []
        found, alive = hangs.culprits(states), {state.process for state in states if state.stack}
        self.culprits = [state for state in self.culprits if state in found or state.process not in alive]
        confirmed, self._in_doubt = [state for state in found if state in self._in_doubt], found
        if not confirmed or confirmed == self.culprits:
            return
        self.culprits = confirmed
        for number, state in enumerate(confirmed):
            fault = "is frozen" if state.state == "frozen" else "keeps the others waiting"
            self._note(f"rank {state.process.rank} on {state.process.node} {fault}")
            if number < _MOST_STACKS:
                self._show_stack(state)
        if confirmed[0].state == "frozen":
            hangs.kill(self._job.compute, [state.process for state in confirmed])

    def name_of(self, rank: int | None) -> str:
        known = [f"rank {rank} on {process.node}" for process in self._processes() if process.rank == rank]
        return known[0] if known else "a worker"

    def _processes(self) -> list[RankProcess]:
        self._ranks = self._ranks or read_ranks(self._job.output, self._attempt)
        return self._ranks

    def _show_stack(self, state: RankState) -> None:
        for frame in state.stack or ("py-spy may not read its stack on that node",):
            self._job.progress.note(f"    {frame}")

    def _note(self, message: str) -> None:
        self._job.progress.note(f"train: {message}")
