"""What each step takes: its batch size, its sequence length, its place in the data and its learning rate."""

from __future__ import annotations

import bisect
import itertools
import math
from typing import NamedTuple

from orchestrator.config.training import Phase, TrainConfig

# A ramp climbs in this many stairs at most, which keeps positions in closed form.
_STAIRS = 64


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


class Schedule:
    """Steps count from 1."""

    def __init__(self, train: TrainConfig, steps: int) -> None:
        self.train, self.steps = train, steps
        phases = train.phases or [Phase(share=1)]
        phase_ends = [round(steps * share) for share in itertools.accumulate(phase.share for phase in phases)]
        ramp_steps = round(steps * train.batch_ramp.share) if train.batch_ramp else 0
        stairs = (ramp_steps * stair // _STAIRS for stair in range(_STAIRS + 1))
        self._segments: list[Segment] = []
        for done in sorted(edge for edge in {*phase_ends, *stairs} if edge < steps):
            phase = phases[min(bisect.bisect_right(phase_ends, done), len(phases) - 1)]
            batch_size = phase.batch_in(train)
            if train.batch_ramp and done < ramp_steps:
                start = train.batch_ramp.start_of(batch_size)
                batch_size = start + (batch_size - start) * done // ramp_steps
            length = phase.length_in(train)
            self._segments.append(Segment(done + 1, batch_size, length, self.tokens_after(done)))

    @classmethod
    def of(cls, train: TrainConfig, epoch_tokens: int) -> Schedule:
        """The schedule that spends the config's budget."""
        if train.steps:
            return cls(train, train.steps)
        budget = train.tokens or math.ceil((train.epochs or 1) * epoch_tokens)
        candidates = range(1, budget + 1)
        enough = bisect.bisect_left(candidates, budget, key=lambda steps: cls(train, steps).tokens_after(steps))
        return cls(train, candidates[enough])

    @property
    def segments(self) -> list[Segment]:
        return list(self._segments)

    def at(self, step: int) -> Segment:
        return self._segments[bisect.bisect_right(self._segments, step, key=lambda segment: segment.first) - 1]

    def tokens_after(self, step: int) -> int:
        if step == 0:
            return 0
        segment = self.at(step)
        return segment.tokens_before + (step - segment.first + 1) * segment.tokens_per_step

    def rates(self, step: int) -> Rates:
        train, rate = self.train, self.learning_rate(step)
        thawed = 1.0
        if frozen := round(train.embeddings_first_share * self.steps):
            thawed = min(1, max(0, step - frozen) / max(1, round(train.warmup_share * self.steps)))
        return Rates(rate * thawed, rate * train.embedding_rate_factor)

    def learning_rate(self, step: int) -> float:
        train = self.train
        warmup = round(train.warmup_share * self.steps)
        if step <= warmup:
            return train.learning_rate * step / warmup
        if train.schedule == "inverse_sqrt":
            return train.learning_rate * max(math.sqrt(max(warmup, 1) / step), train.final_rate_share)
        last_at_peak = self.steps - round(train.decay_share * self.steps) if train.schedule == "wsd" else warmup
        # The rate would reach its floor one step after the end, so that the last step still learns.
        fallen = max(0, step - last_at_peak) / (self.steps + 1 - last_at_peak)
        remaining = (1 + math.cos(math.pi * fallen)) / 2 if train.schedule == "cosine" else 1 - fallen
        return train.learning_rate * (train.final_rate_share + (1 - train.final_rate_share) * remaining)
