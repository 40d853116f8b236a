"""Runs a trial on one device or on several, and follows its progress from the driver."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from orchestrator.errors import OrchestratorError
from orchestrator.steps.job import WORK, Job, RanksLostError, RanksNotPlacedError, RanksOutOfMemoryError
from orchestrator.steps.step import describe_files, locate_files
from orchestrator.store.filesystem import is_local, retry_for
from orchestrator.store.folder import Folder, StoredFile

RANK_TIMEOUT_SECONDS = 1800
_STATUS, _OUTCOME = f"{WORK}/status.json", f"{WORK}/outcome.json"
_PARTS, _RESTARTS = 1000, 3

Outcome = tuple[dict[str, Any], dict[str, StoredFile]]
"""A trial's summary, and the files that it wrote."""


class StatusFile:
    """How far a trial is. Neither end looks at it often, and neither fails when the store does."""

    def __init__(self, output: Folder) -> None:
        self._folder, self._due = Folder(output.url, output.fence), 0.0
        self._latest: tuple[float, str] = (0.0, "")

    def write(self, share: float, detail: str) -> None:
        if self._is_due():
            with retry_for(0), suppress(OSError, OrchestratorError):
                self._folder.write_json(_STATUS, [share, detail])

    def read(self) -> tuple[float, str]:
        if self._is_due():
            with retry_for(0), suppress(OSError, OrchestratorError):
                self._latest = self._folder.read_json(_STATUS) or self._latest
        return self._latest

    def _is_due(self) -> bool:
        if time.monotonic() < self._due:
            return False
        self._due = time.monotonic() + (2 if is_local(self._folder.url) else 10)
        return True


def _following(job: Job, title: str) -> Callable[[], None]:
    status = StatusFile(job.output)

    def poll() -> None:
        share, detail = status.read()
        job.progress.update(int(share * _PARTS), detail)

    job.progress.begin(title, _PARTS)
    return poll


def call(job: Job, title: str, function: Callable[[], Any]) -> Any:
    return job.compute.call(function, job.concurrency, _following(job, title))


def on_devices(job: Job, title: str, trial: Callable[..., Outcome | None], most: int) -> Outcome:
    """On as many as the cluster has, up to `most`. Ranks that are lost start again, from the trial's checkpoint."""
    losses = 0
    while most > 1 and (workers := min(most, job.compute.capacity().ranks)) > 1:
        job.compute.make_room(0)  # A part cannot free the CPUs that the whole's idle actors hold.
        compute, on_rank = job.compute.part(job.concurrency, workers), partial(_on_rank, trial, job.output)
        try:
            compute.run_ranks(on_rank, workers, _following(job, title), RANK_TIMEOUT_SECONDS)
        except RanksNotPlacedError:  # Other trials have the devices.
            continue
        except RanksLostError as error:
            if isinstance(error, RanksOutOfMemoryError) or (losses := losses + 1) > _RESTARTS:
                raise OrchestratorError(f"{title}: a worker was lost: {error}") from None
            job.progress.note(f"evaluate: a worker was lost, and {title} resumes: {error}")
        else:
            outcome = job.output.read_json(_OUTCOME)
            return outcome["summary"], locate_files(job.output, outcome["files"])
    return call(job, title, trial)


def _on_rank(trial: Callable[..., Outcome | None], output: Folder) -> None:
    if outcome := trial(as_rank=True):
        output.write_json(_OUTCOME, {"summary": outcome[0], "files": describe_files(outcome[1])})
