"""Finds loss spikes, and decides how training goes on from before one.

All of it follows from the losses and the step, and its state is in every checkpoint. A rollback names the last step
that stands, not a checkpoint: training repeats itself up to that step from whichever checkpoint there is. So neither
the clock nor the checkpoint settings nor a restart changes the outcome.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from orchestrator.training.schedule import Rollback, Schedule

# A loss is high when it is above its level by the larger of these, and by three times its noise on top.
_LEAST_RISE, _LEAST_RELATIVE_RISE, _NOISE_FACTOR = 0.5, 0.1, 3
_WINDOW_STEPS = 8
# The level follows a loss that takes longer than this to rise by so much, as one does when the rate warms up again.
_SLOWEST_RISE_STEPS = 200
_RECURS_WITHIN_STEPS = 1000


class StepLoss(NamedTuple):
    step: int
    position: int
    """Of the step's batch in the data, in tokens."""
    loss: float


@dataclass
class LossHistory:
    recent: list[StepLoss] = field(default_factory=list)
    """The last steps whose loss was not high."""
    reference: list[StepLoss] = field(default_factory=list)
    """Those that last set the level."""
    level: float = 0.0
    noise: float = 0.0
    """A running mean of the change from one loss to the next."""
    high_since: int | None = None
    lowest_high: float | None = None
    """The lowest loss since then."""

    @property
    def least_rise(self) -> float:
        return max(_LEAST_RISE, _LEAST_RELATIVE_RISE * self.level)

    def add(self, entry: StepLoss, is_sound: bool) -> None:
        if not is_sound or (self.recent and entry.loss > self.level + self.least_rise + _NOISE_FACTOR * self.noise):
            self.high_since = self.high_since or entry.step
            if math.isfinite(entry.loss):
                self.lowest_high = min(entry.loss, self.lowest_high or math.inf)
            return
        self.high_since = self.lowest_high = None
        if self.recent:
            self.noise += (abs(entry.loss - self.recent[-1].loss) - self.noise) / len(self.recent)
        self.recent = [*self.recent, entry][-_WINDOW_STEPS:]
        self.level += self.least_rise / _SLOWEST_RISE_STEPS
        if (mean := fmean(one.loss for one in self.recent)) <= self.level or len(self.recent) < _WINDOW_STEPS:
            self.level, self.reference = mean, self.recent


def patience(schedule: Schedule) -> int:
    """The high losses in a row that make a spike. A rollback goes back as many steps before the first of them."""
    return min(max(schedule.steps // 40, 3), 20)


def is_suspect(history: LossHistory, schedule: Schedule, step: int) -> bool:
    if history.high_since is None or not history.reference:
        return False
    return step - history.high_since + 1 >= patience(schedule) or step == schedule.steps


def confirm(history: LossHistory, step: int, loss_now: Callable[[StepLoss], float]) -> str | None:
    """Names the spike, unless the model does as well as it did on earlier batches. Then the text has got harder."""
    before = fmean(entry.loss for entry in history.reference)
    now = fmean(map(loss_now, history.reference))
    # Learning harder text costs a little on the earlier one, but far less than the loss has risen by.
    risen = max((history.lowest_high or 0) - history.level, history.least_rise)
    if now - before < min(risen / 2, 2 * history.least_rise):
        return None
    return (
        f"the loss spiked at step {history.high_since}: by step {step} it had gone from {before:.4g} to {now:.4g} "
        "on the same batches"
    )


def last_good_step(history: LossHistory, schedule: Schedule, step: int) -> int:
    """Where a rollback after `step` would go back to. No later one goes further."""
    start = schedule.origin.step if schedule.origin else 0
    settled = schedule.rollbacks[-1].step if schedule.rollbacks else start
    return max(settled, (history.high_since or step + 1) - 1 - patience(schedule))


def next_rollback(history: LossHistory, schedule: Schedule, step: int, finding: str) -> Rollback:
    """Other data is enough for most spikes. One that comes back needs a lower rate."""
    good = last_good_step(history, schedule, step)
    skipped = schedule.skipped_tokens(step) + schedule.tokens_after(step) - schedule.tokens_after(good)
    last = schedule.rollbacks[-1] if schedule.rollbacks else None
    if last and good - last.step <= _RECURS_WITHIN_STEPS:
        return Rollback(good, finding, last.tries + 1, skipped, last.rate_share / 2)
    return Rollback(good, finding, 1, skipped, last.rate_share if last else 1.0)
