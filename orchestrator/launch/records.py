"""Three small files in a run's folder, through which any machine follows the run and stops it."""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from orchestrator.launch.launcher import Handle
from orchestrator.steps.result import check_format
from orchestrator.store.folder import Folder

BEAT_SECONDS = 3.0
LOGS = "logs"

_STATE, _JOB, _CANCEL = "state.json", "job.json", "cancel.json"
_FORMAT = 1


@dataclass
class State:
    """Written by `submit`, then again and again by the driver."""

    state: Literal["queued", "running", "finished", "stopped", "cancelled", "failed"]
    submission: str | None = None
    driver: str | None = None
    """Names the latest process that has worked on the run."""
    stage: str | None = None
    activity: str = ""
    done: int | None = None
    total: int | None = None
    unit: str = ""
    seconds_left: float | None = None
    seconds_per_advance: float | None = None
    seconds_since_advance: float = 0.0
    exit_status: int | None = None
    message: str = ""
    result: Any = None
    time: float = field(default_factory=time.time)

    @classmethod
    def read(cls, run: Folder) -> State | None:
        stored = _read(run, _STATE)
        return (
            cls(**{entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored}) if stored else None
        )

    def write(self, run: Folder) -> None:
        self.time = time.time()
        _write(run, _STATE, asdict(self))


def write_job(run: Folder, submission: str | None, handle: Handle) -> None:
    _write(run, _JOB, {"submission": submission, "job": asdict(handle)})


def read_job(run: Folder, submission: str | None) -> Handle | None:
    stored = _read(run, _JOB) if submission else None
    return Handle(**stored["job"]) if stored and stored["submission"] == submission else None


def ask_to_stop(run: Folder, state: State) -> None:
    """The request names its addressee, so it needs no removal and never stops a later run."""
    _write(run, _CANCEL, {"for": state.submission or state.driver})


def is_asked_to_stop(run: Folder, state: State) -> bool:
    stored = _read(run, _CANCEL)
    return bool(stored) and stored["for"] == (state.submission or state.driver)


def _read(run: Folder, name: str) -> Any:
    if stored := run.read_json(name):
        check_format(run.url_of(name), stored.get("format"), _FORMAT)
    return stored


def _write(run: Folder, name: str, value: dict[str, Any]) -> None:
    run.write_json(name, {"format": _FORMAT, **value})
