"""Where a logged step goes: `metrics.jsonl`, TensorBoard, and Weights & Biases when that is asked for."""

from __future__ import annotations

import json
import struct
import threading
import time
from typing import Any

from orchestrator.config.schema import Config, train_settings
from orchestrator.store.folder import Folder

METRICS = "metrics.jsonl"
_EVENTS = "tensorboard/events.out.tfevents.0.orchestrator"

Line = dict[str, Any]


def read_metrics(training: Folder) -> list[Line]:
    return [json.loads(line) for line in training.read(METRICS).splitlines()] if training.exists(METRICS) else []


class Metrics:
    """Objects cannot be appended to, so both files are written whole. That way a redone step never shows twice."""

    def __init__(self, config: Config, training: Folder, resumed_step: int) -> None:
        self._training = training
        self._text, self._events = bytearray(), bytearray(_event(file_version="brain.Event:2"))
        self._guard, self._flushing = threading.Lock(), threading.Lock()
        self._flushed = -1
        self._wandb = None
        self.last: Line = {}
        for line in read_metrics(training):
            if line["step"] <= resumed_step:
                self.add(line)
        if settings := train_settings(config).wandb:
            import wandb

            # Named by the fingerprint, so that a resumed training goes on in the same chart.
            identity = {"id": training.url.rpartition("/")[2], "name": config.name, "resume": "allow"}
            self._wandb = wandb.init(project=settings.project, entity=settings.entity, **identity)  # type: ignore[arg-type]

    def add(self, line: Line) -> None:
        numbers = {key: value for key, value in line.items() if value is not None and key not in ("step", "time")}
        values = [{"tag": key, "simple_value": value} for key, value in numbers.items()]
        event = _event(step=line["step"], wall_time=line.get("time", time.time()), summary={"value": values})
        with self._guard:
            self._text += json.dumps(line, allow_nan=False).encode() + b"\n"
            self._events += event
        self.last = line
        if self._wandb:
            self._wandb.log(numbers, step=line["step"])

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


def _event(**fields: Any) -> bytes:
    """One record of an event file. tensorboardX's own writer can only append, and only to a local file."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    data = Event(**fields).SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, data))
