"""The driver's end of `status` and `cancel`."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from orchestrator.errors import OrchestratorError, StoppedError
from orchestrator.launch.records import BEAT_SECONDS, State, is_asked_to_stop
from orchestrator.steps.progress import Progress
from orchestrator.steps.step import STAGES
from orchestrator.store.filesystem import redacted, without_secrets
from orchestrator.store.folder import Folder
from orchestrator.store.retries import patience

_SECONDS_FOR_THE_LAST_WORD = 20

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
            with patience(_SECONDS_FOR_THE_LAST_WORD), suppress(OrchestratorError, OSError):
                self.state.write(run)

    def _beat(self, run: Folder) -> None:
        self.state.seconds_since_advance = time.monotonic() - self._advanced
        try:
            with patience(0):
                self.state.write(run)
                if not self.cancelled and is_asked_to_stop(run, self.state):
                    self.cancelled = True
                    os.kill(os.getpid(), signal.SIGTERM)
        except Exception as error:  # The run itself insists, and reports what is wrong.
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
