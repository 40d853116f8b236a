"""Counts the time that a training has lost to restarts. Time in a scheduler's queue costs nothing, and is left out."""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass

from orchestrator.steps.job import WORK
from orchestrator.steps.step import check_format
from orchestrator.store.folder import Folder

_FILE, _FORMAT = f"{WORK}/downtime.json", 1


@dataclass
class Downtime:
    seconds: float = 0.0
    """For which a driver has supervised the training, since its first step began."""
    seconds_lost: float = 0.0
    """From the last step before each restart to the first after it, and the steps that were then done again."""
    restarts: int = 0
    first_step: int | None = None
    step: int = 0
    advanced_at: float = 0.0
    """What `seconds` was when `step` was reached."""

    def __post_init__(self) -> None:
        self._clock = time.monotonic()

    @property
    def share(self) -> float:
        return self.seconds_lost / self.seconds if self.seconds else 0.0

    def start(self, step: int) -> None:
        """The ranks have loaded `step`, and begin the next."""
        if self.first_step is None:
            self.first_step, self._clock = step, time.monotonic()
        else:
            self._tick()
            undone = min(max(self.step - step, 0) / max(self.step - self.first_step, 1), 1)
            self.seconds_lost += self.seconds - self.advanced_at + undone * (self.advanced_at - self.seconds_lost)
            self.restarts += 1
        self.step, self.advanced_at = step, self.seconds

    def reach(self, step: int) -> None:
        self._tick()
        if step != self.step:
            self.step, self.advanced_at = step, self.seconds

    def _tick(self) -> None:
        before, self._clock = self._clock, time.monotonic()
        self.seconds += self._clock - before

    @classmethod
    def read(cls, training: Folder) -> Downtime:
        if not (stored := training.read_json(_FILE)):
            return cls()
        check_format(training.url_of(_FILE), stored.pop("format", None), _FORMAT)
        return cls(**stored)

    def write(self, training: Folder) -> None:
        training.write_json(_FILE, {"format": _FORMAT, **asdict(self)})

    def summary(self) -> dict[str, float]:
        return {
            "seconds": round(self.seconds, 1),
            "seconds_lost": round(self.seconds_lost, 1),
            "restarts": self.restarts,
        }
