"""What a run is doing, from the store and, where this machine reaches it, from the scheduler."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.checkpoints.catalog import list_steps
from orchestrator.errors import InputError, OrchestratorError, StoppedError
from orchestrator.launch.launcher import Handle, JobState, launcher_of
from orchestrator.launch.records import BEAT_SECONDS, State, is_asked_to_stop, read_job
from orchestrator.steps.lock import Lock, find_training
from orchestrator.store.filesystem import absolute
from orchestrator.store.folder import Folder
from orchestrator.store.lease import EXPIRY_SECONDS
from orchestrator.store.retries import first_contact
from orchestrator.training.metrics import read_metrics

_SLOW_AFTER_SECONDS, _SLOW_AFTER_ADVANCES = 120, 10
_BEATS_TO_WATCH = 3


@dataclass(frozen=True)
class Observation:
    state: str
    """One of the record's states, or `starting` or `dead`."""
    record: State
    handle: Handle | None = None
    job: JobState | None = None
    """None for a run without a job, and where the scheduler cannot be asked."""

    @property
    def is_over(self) -> bool:
        """Whether nothing more will happen by itself."""
        if self.state in ("finished", "cancelled") or self.record.exit_status == InputError.exit_status:
            return True
        if self.job:
            return self.job.state == "ended" and self.state != "running"
        # A scheduler that we cannot ask may be about to start a stopped run again.
        return self.state in ("failed", "dead") or (self.state == "stopped" and not self.handle)

    @property
    def exit_status(self) -> int:
        return StoppedError.exit_status if self.record.exit_status is None else self.record.exit_status


def open_run(address: str) -> Folder:
    run = Folder(absolute(address).rstrip("/"))
    with first_contact(f"{address} cannot be read"):
        if State.read(run) is None and not Lock.read(run.url).steps:
            raise InputError(f"{address} is no run. A run's address is <store>/runs/<name>")
    return run


def observe(run: Folder) -> Observation:
    record = State.read(run)
    if record is None:  # Run from Python, by an earlier release, or with nothing to build.
        lock = Lock.read(run.url)
        unfinished = lock.unfinished or not lock.steps
        record = State("stopped") if unfinished else State("finished", exit_status=0)
        return Observation(record.state, record)
    handle, job = read_job(run, record.submission), None
    if handle and record.state != "finished":
        with suppress(OrchestratorError):
            job = launcher_of(handle.launcher).look(handle)
        record = State.read(run) or record  # After the scheduler, or a job that has just ended well would seem dead.
    scheduled = job.state if job else None
    state: str = record.state
    if state == "running" and not _is_beating(run, record, in_doubt=scheduled in ("queued", "ended")):
        state = "dead"
    elif state == "running" and (record := State.read(run) or record).state != "running":
        state = record.state
    if state in ("queued", "stopped", "dead") and is_asked_to_stop(run, record):
        state = "cancelled"
    elif state in ("queued", "stopped") and scheduled == "running":
        state = "starting"
    elif state in ("stopped", "dead", "failed") and scheduled == "queued" and record.exit_status != 2:
        state = "queued"
    elif state == "queued" and scheduled == "ended":
        state, record = "failed", replace(record, exit_status=1, message="the job ended before the run could start")
    return Observation(state, record, handle, job)


def _is_beating(run: Folder, record: State, in_doubt: bool) -> bool:
    """A fresh time stamp is believed. An old one may come from a wrong clock, so then we watch for the next beat."""
    if abs(time.time() - record.time) < EXPIRY_SECONDS and not in_doubt:
        return True
    deadline = time.monotonic() + _BEATS_TO_WATCH * BEAT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 6)
        if State.read(run) != record:
            return True
    return False


def status_of(run: Folder) -> dict[str, Any]:
    """What `status --json` prints."""
    seen = observe(run)
    record, running = seen.record, seen.state == "running"
    line: dict[str, Any] = {}
    checkpoint = None
    if "train" in Lock.read(run.url).steps:
        training = find_training(run.url)
        checkpoint, line = max(list_steps(training), default=None), (read_metrics(training) or [{}])[-1]
    usual = _SLOW_AFTER_ADVANCES * (record.seconds_per_advance or 0)
    handle = seen.handle
    return {
        "run": run.url,
        "state": seen.state,
        "slow": running and record.seconds_since_advance > max(_SLOW_AFTER_SECONDS, usual),
        "stage": record.stage,
        "activity": record.activity if running else None,
        "progress": {"done": record.done, "total": record.total, "unit": record.unit} if record.total else None,
        "step": record.done if record.activity == "train" else line.get("step", checkpoint),
        "loss": line.get("loss"),
        "seconds_left": record.seconds_left if running else None,
        "last_checkpoint": checkpoint,
        "seconds_since_progress": round(record.seconds_since_advance) if running else None,
        "seconds_since_heartbeat": max(0, round(time.time() - record.time)) if record.driver else None,
        "exit_status": record.exit_status if seen.is_over else None,
        "message": record.message or None,
        "job": handle
        and {
            "launcher": handle.launcher,
            "ids": handle.ids,
            "state": seen.job and seen.job.detail,
            "output": handle.output,
        },
    }
