"""Keeps the time and the record of a rank's steps. Only the first rank's is written down."""

from __future__ import annotations

import faulthandler
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from orchestrator.config.schema import Config, train_settings
from orchestrator.store.folder import Folder
from orchestrator.training.checkpointing import TrainState
from orchestrator.training.metrics import Line, Metrics
from orchestrator.training.schedule import Segment
from orchestrator.training.status import Request, Status, StatusChannel

Item = TypeVar("Item")


def expect_progress(minutes: float) -> None:
    """Ends this process, with every thread's stack in the log, unless called again in time. The driver restarts it."""
    faulthandler.dump_traceback_later(60 * minutes, exit=True, file=sys.__stderr__ or sys.stderr)


class MetricsLogger:
    def __init__(
        self, config: Config, training: Folder | None, status: Status, ideal_seconds: Callable[[Segment], float]
    ) -> None:
        """`ideal_seconds` is how long a step would take if the ranks did nothing but multiply matrices."""
        self._train, self._status, self._ideal_seconds = train_settings(config), status, ideal_seconds
        self._metrics = Metrics(config, training, status.first_step) if training else None
        self._channel = StatusChannel(training, status, self.flush) if training else None
        self._since, self._tokens, self._ideal, self._waited = time.monotonic(), 0, 0.0, 0.0

    @property
    def request(self) -> Request:
        return self._channel.request if self._channel else Request.NONE

    @property
    def last_line(self) -> Line:
        return self._metrics.last if self._metrics else {}

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]:
        """The same batches, while the time spent waiting for them is counted."""
        asked = self._since = time.monotonic()
        for batch in batches:
            self._waited += time.monotonic() - asked
            expect_progress(self._train.timeout_minutes)
            yield batch
            asked = time.monotonic()

    def record(
        self, state: TrainState, segment: Segment, loss: float, norm: float | None, rate: float, scores: Line | None
    ) -> None:
        self._status.step = state.step
        self._tokens += segment.tokens_per_step
        self._ideal += self._ideal_seconds(segment)
        if self._metrics is None or (scores is None and state.step % self._train.log_every):
            return
        now = time.monotonic()
        seconds = now - self._since
        self._metrics.add(
            {
                "step": state.step,
                "loss": loss if math.isfinite(loss) else None,
                "grad_norm": norm,
                "learning_rate": rate,
                "tokens": state.tokens,
                "tokens_per_second": self._tokens / seconds,
                "mfu": self._ideal / seconds,
                "data_wait_share": self._waited / seconds,
                "non_finite_steps": state.non_finite_steps,
                "time": round(time.time(), 3),
                **{name: score if math.isfinite(score) else None for name, score in (scores or {}).items()},
            }
        )
        self._status.detail = f"loss {loss:.3f}, {self._tokens / seconds:,.0f} tokens/s"
        self._since, self._tokens, self._ideal, self._waited = now, 0, 0.0, 0.0

    def flush(self) -> None:
        if self._metrics:
            self._metrics.flush()

    def close(self) -> None:
        if self._metrics and self._channel:
            self._metrics.close()
            self._channel.close()
