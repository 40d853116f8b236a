"""The training loop, of every rank and every fine-tuning, and its parts for a single device. It knows no model."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from orchestrator.config.training import CheckpointConfig, TrainConfig
from orchestrator.data.loader import prefetched
from orchestrator.data.sampling import mix
from orchestrator.errors import InputError
from orchestrator.objectives.base import Batch
from orchestrator.training.checkpointing import TrainState
from orchestrator.training.deepspeed_engine import Layout
from orchestrator.training.devices import clip_gradients
from orchestrator.training.schedule import Rates, Schedule, Segment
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
    def save(self, state: TrainState, before_commit: Callable[[], None]) -> None: ...

    def check(self) -> None: ...

    def wait(self) -> None: ...


class Logger(Protocol):
    @property
    def request(self) -> Request: ...

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]: ...

    def record(
        self, state: TrainState, segment: Segment, loss: float, norm: float | None, rate: float, scores: Any
    ) -> None: ...

    def flush(self) -> None: ...


# A loss this many times both the first step's and blind guessing's has diverged, unless it is a brief spike.
_DIVERGED_FACTOR, _LONGEST_SPIKE_STEPS = 1.5, 100


def _advise_branching(finding: str) -> InputError:
    remedy = "Lower it and pass --restart, or branch off with train.continue_from at a lower rate or with skip_steps"
    return InputError(f"{finding}. {remedy}", "train.learning_rate")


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
    state: TrainState
    on_divergence: Callable[[str], Exception] = _advise_branching
    chance_loss: float = math.inf
    """The loss of guessing blindly. Without it, only a loss that is not finite counts as diverged."""

    def run(self) -> bool:
        """Trains from `state` on. Returns whether it reached the end, or else left as the driver asked."""
        train, state = self.train, self.state
        skipped, bad_in_a_row, high_in_a_row, last_saved = set(train.skip_steps), 0, 0, time.monotonic()
        for step, micro_batches in self.metrics_logger.timed(prefetched(self._batches())):
            segment, rate = self.schedule.at(step), self.schedule.learning_rate(step)
            local_loss, norm = (math.nan, None) if step in skipped else self._train_step(step, micro_batches)
            # Only the first rank hears from the driver, and only its clock counts.
            overdue = self.group.rank == 0 and time.monotonic() - last_saved > 60 * self.checkpoint.every_minutes
            loss, request, save_due = self.group.sum([local_loss, self.metrics_logger.request, overdue])

            state.step, state.tokens = step, state.tokens + segment.tokens_per_step
            if norm is not None:
                state.updates, bad_in_a_row = state.updates + 1, 0
                state.first_loss = loss if state.first_loss is None else state.first_loss
                high_in_a_row = high_in_a_row + 1 if loss > self._highest_sound_loss else 0
            elif step not in skipped:
                state.non_finite_steps += 1
                # In fp16 the gradient overflows by design, while the loss scale is finding its level.
                bad_in_a_row += not math.isfinite(loss) or self.engine.loss_scale_state.get("cur_scale", 1) <= 1
                if bad_in_a_row >= train.max_non_finite_steps:
                    self.saver.wait()
                    message = f"the loss or its gradient was not finite in {bad_in_a_row} steps in a row, up to {step}"
                    raise self.on_divergence(message)

            last = step == self.schedule.steps
            scores = self.validate(segment.sequence_length) if last or step % train.validate_every == 0 else None
            self.metrics_logger.record(state, segment, loss, norm, rate, scores)
            if last or high_in_a_row >= _LONGEST_SPIKE_STEPS:
                self._refuse_divergence(step, (scores or {}).get("validation_loss"), loss if high_in_a_row else 0)

            self.saver.check()
            planned = last or step % self.checkpoint.every_steps == 0 or step in self.checkpoint.milestones
            if planned or save_due or request == Request.LEAVE_NOW:
                self.saver.save(state, before_commit=self.metrics_logger.flush)
                last_saved = time.monotonic()
                if request != Request.NONE:
                    break
        self.saver.wait()
        return state.step == self.schedule.steps

    @property
    def _highest_sound_loss(self) -> float:
        return _DIVERGED_FACTOR * max(self.chance_loss, self.state.first_loss or 0)

    def _refuse_divergence(self, step: int, validation_loss: float | None, training_loss: float) -> None:
        name, loss = ("training", training_loss) if validation_loss is None else ("validation", validation_loss)
        if not loss <= self._highest_sound_loss:
            self.saver.wait()
            raise self.on_divergence(
                f"training has diverged: the {name} loss is {loss:.4g} at step {step}, "
                f"and the loss began at {self.state.first_loss or math.nan:.4g}"
            )

    def _batches(self) -> Iterator[tuple[int, list[Batch]]]:
        first, tokens = self.state.step + 1, self.state.tokens
        for step in range(first, self.schedule.steps + 1):
            segment = self.schedule.at(step)
            yield step, self.loader.micro_batches(tokens, segment.batch_size, segment.sequence_length)
            tokens += segment.tokens_per_step

    def _train_step(self, step: int, micro_batches: list[Batch]) -> tuple[float, float | None]:
        """Returns this rank's share of the loss, and the gradient's norm if it was applied."""
        # loss = Σ over terms (Σ over ranks and micro-batches of the summed loss) / (the term's labels in the batch).
        # Dividing by that one global count makes the result the same at any world size and gradient accumulation.
        counts = [self.objective.label_counts(batch) for batch in micro_batches]
        totals = self.group.sum([sum(count[term] for count in counts) for term in counts[0]])
        torch.manual_seed(int(mix(self.seed, step, self.group.rank)[0]))
        local_loss = torch.zeros((), device=self.engine.layout.device)
        for batch in micro_batches:
            sums = self.engine(batch)
            loss = torch.stack(
                [sums[term] / max(total, 1) for term, total in zip(counts[0], totals, strict=True)]
            ).sum()
            self.engine.backward(loss)
            local_loss += loss.detach()
        norm = self.engine.step(self.schedule.rates(step))
        return local_loss.item(), norm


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

    def save(self, state: TrainState, before_commit: Callable[[], None]) -> None:
        before_commit()

    def check(self) -> None:
        pass

    def wait(self) -> None:
        pass
