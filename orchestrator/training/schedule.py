"""What each step takes: its batch size, its sequence length, its place in the data and its learning rate."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.config.training import Phase, TrainConfig

# A ramp climbs in this many stairs at most, which keeps positions in closed form.
_STAIRS = 64
_SHORTEST_TRANSITION_STEPS = 10
_MOST_VALIDATIONS, _VALIDATION_SHARE = 20, 0.05
_VALIDATION_INTERVALS = (10, 20, 25, 40, 50, 75, 100, 125, 150, 200, 250, 400, 500, 1000)


class Segment(NamedTuple):
    """Steps from `first` on that are all alike."""

    first: int
    batch_size: int
    sequence_length: int
    tokens_before: int

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.sequence_length


class Rates(NamedTuple):
    """A step's learning rates."""

    layers: float
    embeddings: float
    """Of the token embeddings and the output layer."""


@dataclass(frozen=True)
class Origin:
    """The checkpoint of another training at which this one takes over."""

    step: int
    tokens: int
    skipped_tokens: int
    rates: Rates
    rate_share: float = 1.0
    """What that training's rollbacks had left of the rate, where this one is to keep to it."""


@dataclass(frozen=True)
class Rollback:
    """How the steps after `step` go, now that they have led to a spike."""

    step: int
    finding: str
    tries: int
    """The rollbacks in a row at this part of the run, this one included."""
    skipped_tokens: int
    """The data that is passed over, by this rollback and all before it."""
    rate_share: float

    def __str__(self) -> str:
        rate = "" if self.rate_share == 1 else f" at {self.rate_share:g} of the rate"
        return f"{self.finding}. Rolled back to step {self.step}, to go on with other batches{rate}"


class Schedule:
    """Steps count from 1."""

    def __init__(
        self, train: TrainConfig, steps: int, origin: Origin | None = None, rollbacks: Sequence[Rollback] = ()
    ) -> None:
        self.train, self.steps, self.origin, self.rollbacks = train, steps, origin, rollbacks
        phases = train.phases or [Phase(share=1)]
        phase_ends = [round(steps * share) for share in itertools.accumulate(phase.share for phase in phases)]
        self._phase_starts = [0, *phase_ends[:-1]]
        ramp_steps = round(steps * train.batch_ramp.share) if train.batch_ramp else 0
        stairs = (ramp_steps * stair // _STAIRS for stair in range(_STAIRS + 1))
        self._segments: list[Segment] = []
        for done in sorted(edge for edge in {*phase_ends, *stairs, origin.step if origin else 0} if edge < steps):
            phase = phases[min(bisect.bisect_right(phase_ends, done), len(phases) - 1)]
            batch_size = phase.batch_in(train)
            if train.batch_ramp and done < ramp_steps:
                start = train.batch_ramp.start_of(batch_size)
                batch_size = start + (batch_size - start) * done // ramp_steps
            self._segments.append(Segment(done + 1, batch_size, phase.length_in(train), self.tokens_after(done)))

    @classmethod
    def of(cls, train: TrainConfig, epoch_tokens: int, origin: Origin | None = None) -> Schedule:
        """The schedule that spends the config's budget, of which `origin` has spent a part."""
        if train.steps:
            return cls(train, train.steps, origin)
        budget = train.tokens or math.ceil((train.epochs or 1) * epoch_tokens)
        if origin and origin.tokens >= budget:
            return cls(train, origin.step, origin)
        done = origin.step if origin else 0
        candidates = range(done + 1, done + budget + 1)
        enough = bisect.bisect_left(candidates, budget, key=lambda steps: cls(train, steps, origin).tokens_after(steps))
        return cls(train, candidates[enough], origin)

    @property
    def segments(self) -> list[Segment]:
        return list(self._segments)

    def at(self, step: int) -> Segment:
        return self._segments[bisect.bisect_right(self._segments, step, key=lambda segment: segment.first) - 1]

    def phases_begun(self, step: int) -> list[Phase]:
        return self.train.phases[: bisect.bisect_left(self._phase_starts, step)]

    def tokens_after(self, step: int) -> int:
        if step == 0:
            return 0
        if self.origin and step == self.origin.step:
            return self.origin.tokens
        segment = self.at(step)
        return segment.tokens_before + (step - segment.first + 1) * segment.tokens_per_step

    def skipped_tokens(self, step: int) -> int:
        """How far the step's place in the data is ahead of the tokens that were trained on."""
        latest = self._rollback_before(step) or self.origin
        return latest.skipped_tokens if latest else 0

    @property
    def decay_start(self) -> int | None:
        """The last step at the peak rate, where the schedule holds it. A longer run can go on from there."""
        return self.steps - round(self.train.decay_share * self.steps) if self.train.schedule == "wsd" else None

    def validation_interval(self, validation_tokens: int) -> int:
        """In steps. With `auto`, a round number that keeps to a small share of the time on a short run too."""
        if self.train.validate_every != "auto":
            return self.train.validate_every
        # A forward pass takes a third of the FLOPs of a step.
        affordable = _VALIDATION_SHARE * self.tokens_after(self.steps) / max(validation_tokens / 3, 1)
        least = self.steps / min(_MOST_VALIDATIONS, affordable)
        return next((steps for steps in _VALIDATION_INTERVALS if steps >= least), _VALIDATION_INTERVALS[-1])

    def rates(self, step: int) -> Rates:
        rates = self._planned_rates(step)
        if self.origin and step < (end := self._end_of_transition(self.origin)):
            done = (step - self.origin.step) / (end - self.origin.step)
            ends = zip(self.origin.rates, self._planned_rates(end), strict=True)
            rates = Rates(*(first + done * (last - first) for first, last in ends))
        rollback = self._rollback_before(step)
        return Rates(*(rate * rollback.rate_share for rate in rates)) if rollback else rates

    def learning_rate(self, step: int) -> float:
        return self.rates(step).embeddings / self.train.embedding_rate_factor

    def _rollback_before(self, step: int) -> Rollback | None:
        return next((rollback for rollback in reversed(self.rollbacks) if rollback.step < step), None)

    def _end_of_transition(self, origin: Origin) -> int:
        """Until this step the rates go in a line from the checkpoint's to this schedule's, so that they never jump."""
        planned = self._planned_rates(origin.step)
        if all(map(math.isclose, origin.rates, planned)):
            return origin.step
        # Only a rise needs the time of a warm-up. Whoever branches off at a lower rate wants it soon.
        rises = any(ours > theirs for ours, theirs in zip(planned, origin.rates, strict=True))
        length = max(_SHORTEST_TRANSITION_STEPS, self._warmup * rises)
        warmed_up = min(self._frozen + self._warmup, self.steps)
        return max(warmed_up, origin.step + min(length, math.ceil((self.steps - origin.step) / 2)))

    @property
    def _warmup(self) -> int:
        return round(self.train.warmup_share * self.steps)

    @property
    def _frozen(self) -> int:
        return round(self.train.embeddings_first_share * self.steps)

    def _planned_rates(self, step: int) -> Rates:
        rate = self._planned_rate(step) * (self.origin.rate_share if self.origin else 1)
        thawed = min(1, max(0, step - self._frozen) / max(1, self._warmup)) if self._frozen else 1
        return Rates(rate * thawed, rate * self.train.embedding_rate_factor)

    def _planned_rate(self, step: int) -> float:
        train, warmup = self.train, self._warmup
        if step <= warmup:
            return train.learning_rate * step / warmup
        if train.schedule == "inverse_sqrt":
            return train.learning_rate * max(math.sqrt(max(warmup, 1) / step), train.final_rate_share)
        last_at_peak = warmup if self.decay_start is None else self.decay_start
        # The rate would reach its floor one step after the end, so that the last step still learns.
        fallen = max(0, step - last_at_peak) / (self.steps + 1 - last_at_peak)
        remaining = (1 + math.cos(math.pi * fallen)) / 2 if train.schedule == "cosine" else 1 - fallen
        return train.learning_rate * (train.final_rate_share + (1 - train.final_rate_share) * remaining)
