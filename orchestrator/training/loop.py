"""The training loop, of every rank and every fine-tuning. It knows no model.

A step only queues work on the device. Its loss stays there until something depends on it, and the steps since the last
read are then gone through in order. So when they are read changes no result.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from orchestrator.config.training import CheckpointConfig, TrainConfig
from orchestrator.data.loader import prefetched
from orchestrator.data.sampling import mix
from orchestrator.objectives.base import Batch
from orchestrator.training import devices, spikes
from orchestrator.training.checkpointing import TrainState
from orchestrator.training.deepspeed_engine import Layout
from orchestrator.training.schedule import Rates, Schedule, Segment
from orchestrator.training.spikes import LossHistory, StepLoss
from orchestrator.training.status import Request

Item = TypeVar("Item")


class CountsLabels(Protocol):
    def label_counts(self, batch: Batch) -> Mapping[str, float]: ...


class Loader(Protocol):
    def micro_batches(self, tokens_before: int, batch_size: int, length: int) -> list[Batch]: ...


class Engine(Protocol):
    layout: Layout

    @property
    def loss_scale_state(self) -> dict[str, float]: ...

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Tensor]: ...

    def backward(self, loss: Tensor) -> None: ...

    def step(self, rates: Rates) -> Tensor: ...


class Group(Protocol):
    rank: int

    def sum(self, values: Sequence[float]) -> list[float]: ...

    def sum_on_device(self, values: Tensor) -> Tensor: ...


class Saver(Protocol):
    def is_due(self, state: TrainState) -> bool: ...

    def save(self, state: TrainState, good_step: int, before_commit: Callable[[], None]) -> None: ...

    def check(self) -> None: ...

    def wait(self) -> None: ...


class Logger(Protocol):
    @property
    def request(self) -> Request: ...

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]: ...

    def began(self, step: int) -> None: ...

    def record(
        self, state: TrainState, segment: Segment, loss: float, norm: float | None, rate: float, scores: Any
    ) -> None: ...

    def note(self, message: str) -> None: ...

    def flush(self) -> None: ...


# A loss this many times both the first step's and blind guessing's has diverged, unless it is a brief spike.
_DIVERGED_FACTOR, _LONGEST_SPIKE_STEPS = 1.5, 100


class DivergedError(Exception):
    """Says what was found. The loop's state is then that of the step at which it was."""


class StepInput(NamedTuple):
    micro_batches: list[dict[str, Tensor]]
    terms: list[str]
    label_counts: Tensor
    """This rank's, for each term."""


class UnreadStep(NamedTuple):
    step: int
    position: int
    loss_and_norm: Tensor
    """On the device: this rank's share of the loss, and the gradient's norm, which is finite if it was applied."""
    is_scaled: bool


@dataclass
class TrainingLoop:
    train: TrainConfig
    checkpoint: CheckpointConfig
    seed: int
    schedule: Schedule
    objective: CountsLabels
    loader: Loader
    engine: Engine
    group: Group
    saver: Saver
    metrics_logger: Logger
    validate: Callable[[int], dict[str, float]]
    validate_every: int
    state: TrainState
    chance_loss: float = math.inf
    """The loss of guessing blindly. Without it, only a loss that is not finite counts as diverged."""
    second_loader: Loader | None = None
    """Makes earlier batches again while `loader` works ahead. Without it, no spike is looked for."""
    before_step: Callable[[TrainState, int], None] = lambda state, step: None

    def run(self) -> bool:
        """Trains from `state` on. Returns whether it reached the end, or else left as the driver asked."""
        try:
            with closing(prefetched(self._batches())) as batches:
                self._run(self.metrics_logger.timed(batches))
        except DivergedError:
            self.saver.wait()
            raise
        self.saver.wait()
        return self.state.step == self.schedule.steps

    def _run(self, batches: Iterable[tuple[int, int, StepInput]]) -> None:
        state, schedule, last_saved = self.state, self.schedule, time.monotonic()
        unread: list[UnreadStep] = []
        for step, position, given in batches:
            self.metrics_logger.began(step)
            self.before_step(state, step)
            outcome = self._train_step(step, given)
            unread.append(UnreadStep(step, position, outcome, self.engine.loss_scale_state.get("cur_scale", 1) > 1))
            state.step, last = step, step == schedule.steps
            # Only the first rank hears from the driver, and only its clock counts. The device works on meanwhile.
            overdue = self.group.rank == 0 and time.monotonic() - last_saved > 60 * self.checkpoint.every_minutes
            request, save_due = self.group.sum([self.metrics_logger.request, overdue])
            saves = last or save_due or request == Request.LEAVE_NOW
            if saves or self.saver.is_due(state) or self._depends_on(unread):
                self._read(unread)
                unread = []

            self.saver.check()
            if saves or self.saver.is_due(state):
                good_step = step if last else spikes.last_good_step(state.history, schedule, step)
                self.saver.save(state, good_step=good_step, before_commit=self.metrics_logger.flush)
                last_saved = time.monotonic()
                if request != Request.NONE:
                    break

    def _batches(self) -> Iterator[tuple[int, int, StepInput]]:
        first, tokens = self.state.step + 1, self.state.tokens
        for step in range(first, self.schedule.steps + 1):
            segment, position = self.schedule.at(step), tokens + self.schedule.skipped_tokens(step)
            yield step, position, self._input_of(self.loader, position, segment)
            tokens += segment.tokens_per_step

    def _input_of(self, loader: Loader, position: int, segment: Segment) -> StepInput:
        batches = loader.micro_batches(position, segment.batch_size, segment.sequence_length)
        counts = [self.objective.label_counts(batch) for batch in batches]
        own = torch.tensor([sum(count[term] for count in counts) for term in counts[0]], dtype=torch.float64)
        pin = partial(devices.pinned, device=self.engine.layout.device)
        tensors = [{name: pin(values) for name, values in batch.items()} for batch in batches]
        return StepInput(tensors, list(counts[0]), pin(own))

    def _train_step(self, step: int, given: StepInput) -> Tensor:
        device = self.engine.layout.device
        if step in self.train.skip_steps:
            return torch.full((2,), math.nan, device=device)
        outcome = torch.zeros(2, device=device)
        for loss in self._losses(step, given):
            self.engine.backward(loss)
            outcome[0] += loss.detach()
        outcome[1] += self.engine.step(self.schedule.rates(step))
        return outcome

    def _losses(self, step: int, given: StepInput) -> Iterator[Tensor]:
        # loss = Σ over terms (Σ over ranks and micro-batches of the summed loss) / (the term's labels in the batch).
        # Dividing by that one global count makes the result the same at any world size and gradient accumulation.
        device = self.engine.layout.device
        totals = self.group.sum_on_device(given.label_counts.to(device, non_blocking=True)).clamp(min=1).float()
        devices.seed(int(mix(self.seed, step, self.group.rank)[0]), device)
        for batch in given.micro_batches:
            sums = self.engine(batch)
            yield (torch.stack([sums[term] for term in given.terms]) / totals).sum()

    def _depends_on(self, unread: list[UnreadStep]) -> bool:
        """Whether the latest step is logged or validated, or is the first at which a spike could be confirmed."""
        step, high_since = unread[-1].step, self.state.history.high_since or unread[0].step
        could_be_spike = bool(self.second_loader) and step - high_since + 1 >= spikes.patience(self.schedule)
        return step % self.train.log_every == 0 or step % self.validate_every == 0 or could_be_spike

    def _read(self, unread: list[UnreadStep]) -> None:
        state, schedule = self.state, self.schedule
        shares, norms = torch.stack([one.loss_and_norm for one in unread]).T.tolist()
        for (step, position, _, is_scaled), loss, norm in zip(unread, self.group.sum(shares), norms, strict=True):
            segment, is_applied = schedule.at(step), math.isfinite(norm)
            state.step, state.tokens = step, state.tokens + segment.tokens_per_step
            state.rates, state.skipped_tokens = schedule.rates(step), schedule.skipped_tokens(step)
            if step not in self.train.skip_steps:
                self._count(StepLoss(step, position, loss), is_applied, is_scaled)

            validates = step == schedule.steps or step % self.validate_every == 0
            scores = self.validate(segment.sequence_length) if validates else None
            rate = schedule.learning_rate(step)
            self.metrics_logger.record(state, segment, loss, norm if is_applied else None, rate, scores)
            validation_loss = (scores or {}).get("validation_loss")
            self._refuse_divergence(loss, validation_loss)
            self._look_for_spike()
            if validation_loss is not None and validation_loss < (state.best_loss or math.inf):
                state.best_step, state.best_loss = step, validation_loss

    def _count(self, entry: StepLoss, is_applied: bool, is_scaled: bool) -> None:
        state = self.state
        if is_applied:
            state.updates, state.non_finite_in_a_row = state.updates + 1, 0
            state.first_loss = entry.loss if state.first_loss is None else state.first_loss
            state.diverged_in_a_row = state.diverged_in_a_row + 1 if entry.loss > self._highest_sound_loss else 0
        else:
            state.non_finite_steps += 1
            # In fp16 the gradient overflows by design, while the loss scale is finding its level.
            if math.isfinite(entry.loss) and is_scaled:
                return
            state.non_finite_in_a_row += 1
        state.history.add(entry, is_sound=not (state.non_finite_in_a_row or state.diverged_in_a_row))

    @property
    def _highest_sound_loss(self) -> float:
        return _DIVERGED_FACTOR * max(self.chance_loss, self.state.first_loss or 0)

    def _refuse_divergence(self, training_loss: float, validation_loss: float | None) -> None:
        state = self.state
        if state.non_finite_in_a_row >= self.train.max_non_finite_steps:
            raise DivergedError(
                f"the loss or its gradient was not finite in {state.non_finite_in_a_row} steps in a row, "
                f"up to {state.step}"
            )
        if state.step < self.schedule.steps and state.diverged_in_a_row < _LONGEST_SPIKE_STEPS:
            return
        training_loss = training_loss if state.diverged_in_a_row else 0
        name, loss = ("training", training_loss) if validation_loss is None else ("validation", validation_loss)
        if not loss <= self._highest_sound_loss:
            raise DivergedError(
                f"training has diverged: the {name} loss is {loss:.4g} at step {state.step}, "
                f"and the loss began at {state.first_loss or math.nan:.4g}"
            )

    def _look_for_spike(self) -> None:
        state, loader = self.state, self.second_loader
        if not (loader and spikes.is_suspect(state.history, self.schedule, state.step)):
            return
        if state.non_finite_in_a_row and state.step < self.schedule.steps:
            return  # Those have their own count.

        @torch.no_grad()
        def loss_now(entry: StepLoss) -> float:
            segment = self.schedule.at(entry.step)
            losses = self._losses(entry.step, self._input_of(loader, entry.position, segment))
            return self.group.sum([sum(loss.item() for loss in losses)])[0]

        if finding := spikes.confirm(state.history, state.step, loss_now):
            if self.train.max_rollbacks:
                raise DivergedError(finding)
            state.spikes.append(finding)
            self.metrics_logger.note(finding)
        state.history = LossHistory()
