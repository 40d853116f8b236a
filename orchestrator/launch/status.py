"""`status`, `logs` and `cancel`: the driver's heartbeat in the store, and reading it from any machine."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

from orchestrator.checkpoints.catalog import list_steps
from orchestrator.errors import InputError, OrchestratorError, StoppedError
from orchestrator.launch.launcher import Handle, JobState, launcher_of
from orchestrator.steps.job import Progress
from orchestrator.steps.step import STAGES, Lock, Result, StoredRun, check_format
from orchestrator.store.filesystem import absolute, first_contact, redacted, retry_for, without_secrets
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import open_input
from orchestrator.store.lease import EXPIRY_SECONDS
from orchestrator.training.downtime import Downtime
from orchestrator.training.metrics import last_validation, read_metrics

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


_SECONDS_FOR_THE_LAST_WRITE = 20

logger = logging.getLogger(__name__)


class Heartbeat(Progress):
    def __init__(self, submission: str | None = None, last: bool = True) -> None:
        """Unless this is the `last` job of its submission, the run is not finished when the job is."""
        self.state = State("running", submission, driver=uuid.uuid4().hex)
        self.cancelled = False
        self._last = last
        self._first, self._advances = 0, 0
        self._began = self._advanced = time.monotonic()

    def begin(self, title: str, total: int | None = None, unit: str = "", done: int = 0) -> None:
        state, stage = self.state, title.partition(":")[0]
        state.stage = stage if stage in STAGES else state.stage
        state.activity, state.total, state.unit, state.done = title, total, unit, done if total else None
        state.seconds_left = state.seconds_per_advance = None
        self._first, self._advances = done, 0
        self._began = self._advanced = time.monotonic()

    def update(self, done: int, detail: str = "") -> None:
        state = self.state
        if done > (state.done or 0):
            state.done, self._advanced, self._advances = done, time.monotonic(), self._advances + 1
            seconds = self._advanced - self._began
            state.seconds_per_advance = seconds / self._advances
            state.seconds_left = seconds * (state.total - done) / (done - self._first) if state.total else None

    def stage_finished(self, stage: str, cached: bool, seconds: float) -> None:
        self.state.stage = stage

    def report(self, result: Any) -> None:
        self.state.result = redacted(result)

    @contextmanager
    def beating(self, run: Folder) -> Iterator[None]:
        """Keeps the state fresh, even while the work stands still, and leaves how the block ended."""
        finished = threading.Event()

        def beat() -> None:
            self._beat(run)
            while not finished.wait(BEAT_SECONDS):
                self._beat(run)

        heart = threading.Thread(target=beat, name="heartbeat", daemon=True)
        heart.start()
        failure = None
        try:
            yield
        except BaseException as error:
            failure = error
            raise
        finally:
            finished.set()
            heart.join()
            self._conclude(failure)
            with retry_for(_SECONDS_FOR_THE_LAST_WRITE), suppress(OrchestratorError, OSError):
                self.state.write(run)

    def _beat(self, run: Folder) -> None:
        self.state.seconds_since_advance = time.monotonic() - self._advanced
        try:
            with retry_for(0):
                self.state.write(run)
                if not self.cancelled and is_asked_to_stop(run, self.state):
                    self.cancelled = True
                    os.kill(os.getpid(), signal.SIGTERM)
        except Exception as error:  # The run itself retries, and reports what is wrong.
            logger.warning("could not write the run's state: %s", error)

    def _conclude(self, failure: BaseException | None) -> None:
        state = self.state
        state.activity, state.seconds_left = "", None
        if failure is None:
            state.state, state.exit_status = ("finished", 0) if self._last else ("queued", None)
            return
        failure = StoppedError("stopped") if isinstance(failure, KeyboardInterrupt) else failure
        state.exit_status = getattr(failure, "exit_status", 1)
        stopped = state.exit_status == StoppedError.exit_status
        state.state = "failed" if not stopped else "cancelled" if self.cancelled else "stopped"
        state.message = without_secrets(str(failure) if isinstance(failure, OrchestratorError) else repr(failure))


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
            job = launcher_of(handle.launcher).poll(handle)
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
    lines: list[dict[str, Any]] = []
    checkpoint, times = None, dict[str, Any]()
    if "train" in Lock.read(run.url).steps:
        training = StoredRun.open(run.url).training
        checkpoint, lines = max(list_steps(training), default=None), read_metrics(training)
        times = finished.summary if (finished := Result.open(training.url)) else Downtime.read(training).summary()
    line = lines[-1] if lines else {}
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
        **last_validation(lines),
        "tokens_per_second": line.get("tokens_per_second"),
        "restarts": times.get("restarts"),
        "share_lost_to_restarts": times["seconds_lost"] / times["seconds"] if times.get("seconds") else None,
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


_SECONDS_BETWEEN_READS = 2.0
# A scheduler serves many users, and should be asked less often than the store.
_READS_PER_POLL = 3


class LogReader:
    """There is one file for each start of the driver. Each is replaced, now and then, by a longer one."""

    def __init__(self, run: Folder, skip_existing: bool = False) -> None:
        self._logs = run / LOGS
        self._passed = set(self._logs.names() if skip_existing else ())
        self._offset = 0

    def read(self) -> str:
        """What has been added since the last call."""
        text, names = "", [name for name in self._logs.names() if name not in self._passed]
        for name in names:
            with open_input(self._logs.url_of(name), wait=True) as stream:
                stream.seek(self._offset)
                data = stream.read()
            text += data.decode(errors="replace")
            self._offset += len(data)
            if name != names[-1]:
                self._passed.add(name)
                self._offset = 0
        return text


def follow(run: Folder, reader: LogReader, show: Callable[[str], None]) -> Observation:
    """Shows the logs until nothing more will happen, through requeues and retries."""
    while not (seen := observe(run)).is_over:
        for _ in range(_READS_PER_POLL):
            show(reader.read())
            time.sleep(_SECONDS_BETWEEN_READS)
    show(reader.read())
    return seen


def cancel(run: Folder, seconds_to_save: float, note: Callable[[str], None]) -> bool:
    """Lets the run save, and then ends its job. Returns whether there was anything to stop."""
    seen = observe(run)
    if seen.is_over and (seen.state == "finished" or not seen.handle or (seen.job and seen.job.state == "ended")):
        return False
    ask_to_stop(run, seen.record)
    if seen.state == "running":
        note("asking the run to save and stop")
    deadline = time.monotonic() + seconds_to_save
    while seen.state == "running" and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_READS)
        seen = observe(run)
    ended = seen.state != "running"
    if seen.handle:
        try:
            launcher_of(seen.handle.launcher).stop(seen.handle)
            ended = True
        except OrchestratorError as error:
            note(f"the scheduler was not told ({error}). If it starts the job again, the job will end at once")
    if not ended:
        raise OrchestratorError("the run has been asked to stop, but has not yet. `status` will show when it has")
    if seen.record.state in ("queued", "running", "stopped"):
        with suppress(OrchestratorError):
            replace(seen.record, state="cancelled", exit_status=StoppedError.exit_status).write(run)
    return True
