"""Logs a training's steps to `metrics.jsonl`, TensorBoard, and Weights & Biases when that is asked for."""

from __future__ import annotations

import faulthandler
import json
import math
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from orchestrator.config.schema import Config, train_settings
from orchestrator.store.folder import Folder
from orchestrator.training.schedule import Segment
from orchestrator.training.status import Request, Status, StatusChannel

if TYPE_CHECKING:
    from orchestrator.training.checkpointing import TrainState
    from orchestrator.training.stragglers import StragglerDetector


METRICS = "metrics.jsonl"
_EVENTS = "tensorboard/events.out.tfevents.0.orchestrator"

Line = dict[str, Any]


def read_metrics(training: Folder) -> list[Line]:
    return [json.loads(line) for line in training.read(METRICS).splitlines()] if training.exists(METRICS) else []


def last_validation(lines: list[Line], up_to: float = math.inf) -> Line:
    """The latest validation loss, and its step. Both are None before the first."""
    line = next((line for line in reversed(lines) if line["step"] <= up_to and "validation_loss" in line), {})
    return {"validation_loss": line.get("validation_loss"), "validation_step": line.get("step")}


class MetricsWriter:
    """Objects cannot be appended to, so both files are written whole. That way a redone step never shows twice."""

    def __init__(self, config: Config, training: Folder, resumed_step: int) -> None:
        self._training = training
        self._guard, self._flushing = threading.Lock(), threading.Lock()
        self._wandb = None
        self._keep(read_metrics(training), resumed_step)
        if settings := train_settings(config).wandb:
            import wandb

            # Named by the fingerprint, so that a resumed training goes on in the same chart.
            identity = {"id": training.name, "name": config.name, "resume": "allow"}
            self._wandb = wandb.init(project=settings.project, entity=settings.entity, **identity)  # type: ignore[arg-type]

    def add(self, line: Line) -> None:
        with self._guard:
            self._append(line)
        if self._wandb:
            self._wandb.log(_numbers(line), step=line["step"])

    def rewind(self, step: int) -> None:
        with self._flushing, self._guard:
            self._keep([json.loads(line) for line in self._text.splitlines()], step)

    def _keep(self, lines: list[Line], last_step: int) -> None:
        self._text, self._events = bytearray(), bytearray(_event(file_version="brain.Event:2"))
        self._flushed = -1
        self.last: Line = {}
        self.validation_loss: float | None = None
        for line in lines:
            if line["step"] <= last_step:
                self._append(line)

    def _append(self, line: Line) -> None:
        values = [{"tag": key, "simple_value": value} for key, value in _numbers(line).items()]
        self._text += json.dumps(line, allow_nan=False).encode() + b"\n"
        self._events += _event(step=line["step"], wall_time=line.get("time", time.time()), summary={"value": values})
        self.last, self.validation_loss = line, line.get("validation_loss", self.validation_loss)

    def flush(self) -> None:
        with self._flushing:
            with self._guard:
                text, events = bytes(self._text), bytes(self._events)
            if len(text) != self._flushed:
                self._training.write(METRICS, text)
                self._training.write(_EVENTS, events)
                self._flushed = len(text)

    def close(self) -> None:
        self.flush()
        if self._wandb:
            self._wandb.finish()


def _numbers(line: Line) -> Line:
    return {key: value for key, value in line.items() if value is not None and key not in ("step", "time")}


def _event(**fields: Any) -> bytes:
    """One record of an event file. tensorboardX's own writer can only append, and only to a local file."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    data = Event(**fields).SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, data))


Item = TypeVar("Item")


def reset_watchdog(minutes: float) -> None:
    """Ends this process, with every thread's stack in the log, unless called again in time. The driver restarts it."""
    faulthandler.dump_traceback_later(60 * minutes, exit=True, file=sys.__stderr__ or sys.stderr)


class MetricsLogger:
    def __init__(
        self,
        config: Config,
        training: Folder | None,
        status: Status,
        token_flops: Callable[[int], float],
        peak: float | None,
        stragglers: StragglerDetector | None,
    ) -> None:
        """`token_flops` takes a sequence length. `peak` is the FLOP/s of all ranks' devices, if it is known."""
        self._train, self._status, self._token_flops, self._peak = train_settings(config), status, token_flops, peak
        self._metrics = MetricsWriter(config, training, status.first_step) if training else None
        self._channel = StatusChannel(training, status, self.flush) if training else None
        self._stragglers = stragglers
        self._since, self._tokens, self._flops, self._waited = time.monotonic(), 0, 0.0, 0.0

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
            reset_watchdog(self._train.timeout_minutes)
            yield batch
            asked = time.monotonic()

    def began(self, step: int) -> None:
        self._status.step = step - 1

    def record(
        self, state: TrainState, segment: Segment, loss: float, norm: float | None, rate: float, scores: Line | None
    ) -> None:
        self._status.step = state.step
        self._tokens += segment.tokens_per_step
        token_flops = self._token_flops(segment.sequence_length)
        self._flops += segment.tokens_per_step * token_flops
        if scores is None and state.step % self._train.log_every:
            return
        now = time.monotonic()
        seconds, tokens, own_flops, waited = now - self._since, self._tokens, self._flops, self._waited
        self._since, self._tokens, self._flops, self._waited = now, 0, 0.0, 0.0
        if self._stragglers:
            self._status.findings += self._stragglers.compare(waited, seconds, segment.batch_size)
        if self._metrics is None:
            return
        # The steps before this start of the ranks that have no line are taken to be like this one.
        before = self._metrics.last if "flops" in self._metrics.last else {"tokens": 0, "flops": 0}
        flops = before["flops"] + (state.tokens - tokens - before["tokens"]) * token_flops + own_flops
        self._metrics.add(
            {
                "step": state.step,
                "loss": loss if math.isfinite(loss) else None,
                "grad_norm": norm,
                "learning_rate": rate,
                "tokens": state.tokens,
                "flops": flops,
                "tokens_per_second": tokens / seconds,
                "mfu": self._peak and own_flops / self._peak / seconds,
                "data_wait_share": waited / seconds,
                "non_finite_steps": state.non_finite_steps,
                "time": round(time.time(), 3),
                **{name: score if math.isfinite(score) else None for name, score in (scores or {}).items()},
            }
        )
        validation = self._metrics.validation_loss
        validated = "" if validation is None else f", validation loss {validation:.3f}"
        self._status.detail = f"loss {loss:.3f}{validated}, {tokens / seconds:,.0f} tokens/s"

    def note(self, message: str) -> None:
        self._status.notes.append(message)

    def rewind(self, step: int) -> None:
        """Forgets the steps after this one."""
        self._tokens, self._flops, self._waited = 0, 0.0, 0.0
        if self._metrics:
            self._metrics.rewind(step)

    def flush(self) -> None:
        if self._metrics:
            self._metrics.flush()

    def close(self) -> None:
        if self._metrics and self._channel:
            self._metrics.close()
            self._channel.close()
