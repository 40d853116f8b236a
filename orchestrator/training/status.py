"""How the driver and the first rank talk: small files in the store, since they may share nothing else."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import NamedTuple

from orchestrator.steps.job import WORK
from orchestrator.store.filesystem import retry_for
from orchestrator.store.folder import Folder

_STATUS, _REQUEST, _RANKS = f"{WORK}/status.json", f"{WORK}/request.json", f"{WORK}/ranks.json"
# A slow store is asked less often, but a request to leave must be heard well within a spot node's notice.
_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS, _REST_PER_LOOK = 0.25, 2, 20
# The metrics grow with the run. This keeps rewriting them to a fiftieth of the time.
_REST_PER_FLUSH = 50

logger = logging.getLogger(__name__)


class Request(IntEnum):
    NONE = 0
    LEAVE_AT_CHECKPOINT = 1
    LEAVE_NOW = 2
    """Save after the step that is under way, and leave."""


class RankProcess(NamedTuple):
    rank: int
    node: str
    pid: int
    started: float


class Finding(NamedTuple):
    """About the machines, with the node and the rank that are to blame."""

    text: str
    node: str | None = None
    rank: int | None = None


@dataclass
class Status:
    attempt: str
    """Tells this start of the ranks from earlier ones, whose files may still be there."""
    first_step: int = 0
    """The last step that was done before this attempt."""
    step: int = 0
    steps: int = 0
    detail: str = ""
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    summary: dict[str, object] | None = None
    """Set when training is finished."""


def read_status(training: Folder, attempt: str) -> Status | None:
    stored = training.read_json(_STATUS)
    if not stored or stored["attempt"] != attempt:
        return None
    return Status(**stored | {"findings": [Finding(*finding) for finding in stored["findings"]]})


def write_ranks(training: Folder, attempt: str, ranks: list[RankProcess]) -> None:
    training.write_json(_RANKS, {"attempt": attempt, "ranks": ranks})


def read_ranks(training: Folder, attempt: str) -> list[RankProcess]:
    stored = training.read_json(_RANKS)
    return [RankProcess(*rank) for rank in stored["ranks"]] if stored and stored["attempt"] == attempt else []


def send_request(training: Folder, attempt: str, request: Request) -> None:
    training.write_json(_REQUEST, {"attempt": attempt, "request": request})


class StatusChannel:
    """The first rank's end. A thread does the reading and writing, so that a slow store never holds up a step."""

    def __init__(self, training: Folder, status: Status, flush_metrics: Callable[[], None]) -> None:
        self.request = Request.NONE
        self._training, self._status, self._flush_metrics = training, status, flush_metrics
        self._sent: dict[str, object] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="status", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._send_status()

    def _serve(self) -> None:
        next_flush = 0.0
        while not self._closing.is_set():
            started = time.monotonic()
            try:
                with retry_for(0):
                    stored = self._training.read_json(_REQUEST)
                    if stored and stored["attempt"] == self._status.attempt:
                        self.request = Request(stored["request"])
                    self._send_status()
                    if (flush_started := time.monotonic()) > next_flush:
                        self._flush_metrics()
                        next_flush = time.monotonic() + _REST_PER_FLUSH * (time.monotonic() - flush_started)
            except Exception as error:  # The next checkpoint insists, and reports what is wrong.
                logger.warning("could not reach the store: %s", error)
            rest = _REST_PER_LOOK * (time.monotonic() - started)
            self._closing.wait(min(_LONGEST_REST_SECONDS, max(_SHORTEST_REST_SECONDS, rest)))

    def _send_status(self) -> None:
        if (status := asdict(self._status)) != self._sent:
            self._training.write_json(_STATUS, status)
            self._sent = status
