"""The training loop, of every rank and every fine-tuning, and its parts for a single device. It knows no model."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from orchestrator.config.training import CheckpointConfig, TrainConfig
from orchestrator.data.loader import prefetched
from orchestrator.data.sampling import mix
from orchestrator.objectives.base import Batch
from orchestrator.training import spikes
from orchestrator.training.checkpointing import TrainState
from orchestrator.training.deepspeed_engine import Layout
from orchestrator.training.devices import clip_gradients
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

    def __call__(self, batch: Batch) -> dict[str, Tensor]: ...

    def backward(self, loss: Tensor) -> None: ...

    def step(self, rates: Rates) -> float | None: ...


class Group(Protocol):
    rank: int

    def sum(self, values: Sequence[float]) -> list[float]: ...


class Saver(Protocol):
    def is_due(self, state: TrainState) -> bool: ...

    def save(self, state: TrainState, good_step: int, before_commit: Callable[[], None]) -> None: ...

    def check(self) -> None: ...

    def wait(self) -> None: ...


class Logger(Protocol):
    @property
    def request(self) -> Request: ...

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]: ...

    def record(
        self, state: TrainState, segment: Segment, loss: float, norm: float | None, rate: float, scores: Any
    ) -> None: ...

    def note(self, message: str) -> None: ...

    def flush(self) -> None: ...


# A loss this many times both the first step's and blind guessing's has diverged, unless it is a brief spike.
_DIVERGED_FACTOR, _LONGEST_SPIKE_STEPS = 1.5, 100


class DivergedError(Exception):
    """Says what was found. The loop's state is then that of the step at which it was."""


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

    def _run(self, batches: Iterable[tuple[int, int, list[Batch]]]) -> None:
        state, schedule = self.state, self.schedule
        skipped, last_saved = set(self.train.skip_steps), time.monotonic()
        for step, position, micro_batches in batches:
            segment, last = schedule.at(step), step == schedule.steps
            local_loss, norm = (math.nan, None) if step in skipped else self._train_step(step, micro_batches)
            # Only the first rank hears from the driver, and only its clock counts.
            overdue = self.group.rank == 0 and time.monotonic() - last_saved > 60 * self.checkpoint.every_minutes
            loss, request, save_due = self.group.sum([local_loss, self.metrics_logger.request, overdue])

            state.step, state.tokens = step, state.tokens + segment.tokens_per_step
            state.rates, state.skipped_tokens = schedule.rates(step), schedule.skipped_tokens(step)
            if step not in skipped:
                self._count(StepLoss(step, position, loss), is_applied=norm is not None)

            scores = self.validate(segment.sequence_length) if last or step % self.validate_every == 0 else None
            self.metrics_logger.record(state, segment, loss, norm, schedule.learning_rate(step), scores)
            validation_loss = (scores or {}).get("validation_loss")
            self._refuse_divergence(loss, validation_loss)
            self._look_for_spike()
            if validation_loss is not None and validation_loss < (state.best_loss or math.inf):
                state.best_step, state.best_loss = step, validation_loss

            self.saver.check()
            if last or self.saver.is_due(state) or save_due or request == Request.LEAVE_NOW:
                good_step = step if last else spikes.last_good_step(state.history, schedule, step)
                self.saver.save(state, good_step=good_step, before_commit=self.metrics_logger.flush)
                last_saved = time.monotonic()
                if request != Request.NONE:
                    break

    def _batches(self) -> Iterator[tuple[int, int, list[Batch]]]:
        first, tokens = self.state.step + 1, self.state.tokens
        for step in range(first, self.schedule.steps + 1):
            segment, position = self.schedule.at(step), tokens + self.schedule.skipped_tokens(step)
            yield step, position, self.loader.micro_batches(position, segment.batch_size, segment.sequence_length)
            tokens += segment.tokens_per_step

    def _train_step(self, step: int, micro_batches: list[Batch]) -> tuple[float, float | None]:
        """Returns this rank's share of the loss, and the gradient's norm if it was applied."""
        local_loss = torch.zeros((), device=self.engine.layout.device)
        for loss in self._losses(step, micro_batches):
            self.engine.backward(loss)
            local_loss += loss.detach()
        norm = self.engine.step(self.schedule.rates(step))
        return local_loss.item(), norm

    def _losses(self, step: int, micro_batches: list[Batch]) -> Iterator[Tensor]:
        # loss = Σ over terms (Σ over ranks and micro-batches of the summed loss) / (the term's labels in the batch).
        # Dividing by that one global count makes the result the same at any world size and gradient accumulation.
        counts = [self.objective.label_counts(batch) for batch in micro_batches]
        totals = self.group.sum([sum(count[term] for count in counts) for term in counts[0]])
        torch.manual_seed(int(mix(self.seed, step, self.group.rank)[0]))
        for batch in micro_batches:
            sums = self.engine(batch)
            yield torch.stack([sums[term] / max(total, 1) for term, total in zip(counts[0], totals, strict=True)]).sum()

    def _count(self, entry: StepLoss, is_applied: bool) -> None:
        state = self.state
        if is_applied:
            state.updates, state.non_finite_in_a_row = state.updates + 1, 0
            state.first_loss = entry.loss if state.first_loss is None else state.first_loss
            state.diverged_in_a_row = state.diverged_in_a_row + 1 if entry.loss > self._highest_sound_loss else 0
        else:
            state.non_finite_steps += 1
            # In fp16 the gradient overflows by design, while the loss scale is finding its level.
            if math.isfinite(entry.loss) and self.engine.loss_scale_state.get("cur_scale", 1) > 1:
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
            micro_batches = loader.micro_batches(entry.position, segment.batch_size, segment.sequence_length)
            return self.group.sum([sum(loss.item() for loss in self._losses(entry.step, micro_batches))])[0]

        if finding := spikes.confirm(state.history, state.step, loss_now):
            if self.train.max_rollbacks:
                raise DivergedError(finding)
            state.spikes.append(finding)
            self.metrics_logger.note(finding)
        state.history = LossHistory()


class SingleDeviceEngine:
    def __init__(
        self, learner: nn.Module, train: TrainConfig, layout: Layout, rate_share: Callable[[Tensor], float]
    ) -> None:
        """`rate_share` gives the share of the learning rate at which a weight learns."""
        self.learner, self.layout, self._limit = learner, layout, train.max_grad_norm
        self.loss_scale_state: dict[str, float] = {}
        self._weights = [weight for weight in learner.parameters() if weight.requires_grad]
        alike = defaultdict(list)
        for weight in self._weights:
            alike[rate_share(weight), train.weight_decay if weight.dim() > 1 else 0.0].append(weight)
        groups = [{"params": group, "share": share, "weight_decay": decay} for (share, decay), group in alike.items()]
        self._optimizer = train.chosen_optimizer.build(groups, train)

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        device = self.layout.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.layout.precision == "bf16"):
            return self.learner({name: torch.from_numpy(value).to(device) for name, value in batch.items()})

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, rates: Rates) -> float | None:
        for group in self._optimizer.param_groups:
            group["lr"] = rates.layers * group["share"]
        norm = clip_gradients(self._weights, self._limit)
        if math.isfinite(norm):
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm if math.isfinite(norm) else None


class SingleProcessGroup:
    """A group of one."""

    rank = 0

    def sum(self, values: Sequence[float]) -> list[float]:
        return [float(value) for value in values]


class NoCheckpoints:
    """For a training that is short enough to start again."""

    def is_due(self, state: TrainState) -> bool:
        return False

    def save(self, state: TrainState, good_step: int, before_commit: Callable[[], None]) -> None:
        before_commit()

    def check(self) -> None:
        pass

    def wait(self) -> None:
        pass
