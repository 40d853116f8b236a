"""Fine-tunes with the loop that pretrains, and keeps the epoch that is best on the development split."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import nn

from orchestrator.config.training import CheckpointConfig, TrainConfig
from orchestrator.errors import InputError
from orchestrator.evaluation.data.dataset import Dataset
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.divergence import LossWatch
from orchestrator.evaluation.embeddings import learning_only
from orchestrator.evaluation.kinds.supervised import Lesson, Supervised
from orchestrator.evaluation.lessons import Course, Learner
from orchestrator.evaluation.metrics import Metrics
from orchestrator.evaluation.rates import layer_shares, peak_rate
from orchestrator.models.cpu import speed_up_dropout
from orchestrator.training import devices
from orchestrator.training.engine import Layout
from orchestrator.training.loop import Loop
from orchestrator.training.mailbox import Request
from orchestrator.training.parts import Item
from orchestrator.training.solo import Alone, NoCheckpoints, SoloEngine
from orchestrator.training.state import State
from orchestrator.training.timeline import Stretch, Timeline

Report = Callable[[float, str], None]
"""Takes the share of the work that is done, and a few words."""


def fine_tune(
    kind: Supervised,
    data: Dataset,
    seed: int,
    score_of: Callable[[Metrics], float],
    report: Report,
    lessons: Sequence[Lesson] = (),
) -> dict[str, Any]:
    """Leaves `kind` with the weights and the threshold of the best epoch, and returns the training's record."""
    lessons = lessons or kind.lessons(data.train)
    watch = LossWatch(len(lessons), kind.task.batch_size)
    learner = Learner(kind, watch)
    course = Course(kind, lessons, seed, with_language=learner.output_matrix is not None)
    rates = {"learning_rate": peak_rate(kind.task, kind.config), "warmup_share": kind.task.warmup_share}
    record = run_loop(kind, learner, course, kind.task.epochs, rates, data.dev, score_of, report)
    watch.check(record["best_epoch"])
    return record


def run_loop(
    kind: Supervised,
    learner: nn.Module,
    course: Course,
    epoch_count: int,
    rates: Mapping[str, Any],
    dev: Sequence[Example],
    score_of: Callable[[Metrics], float],
    report: Report,
) -> dict[str, Any]:
    """`rates` has the keys of `train` that set the schedule."""
    task, device, model = kind.task, kind.device, kind.network.model
    train = TrainConfig(
        batch_size=task.batch_size,
        weight_decay=task.weight_decay,
        betas=(0.9, 0.999),
        epsilon=1e-8,
        validate_every=course.steps_per_epoch,
        # A training of fewer steps must not end, and be scored, without having taken one.
        max_non_finite_steps=min(TrainConfig().max_non_finite_steps, epoch_count * course.steps_per_epoch),
        **rates,
    )
    precision = task.precision if task.precision != "auto" else "bf16" if devices.has_fast_bf16(device) else "fp32"
    if device.type == "cpu" and not kind.config.is_encoder_decoder:
        speed_up_dropout(model)
    timeline = Timeline(train, epoch_count * course.steps_per_epoch)
    epochs, layout = _Epochs(kind, dev, score_of, timeline.steps, report), Layout(device, 0, precision)
    # The language-model loss reaches every row of a table that is also the output layer.
    with nullcontext() if course.with_language else learning_only(model, course.tokens):
        Loop(
            train=train,
            checkpoint=CheckpointConfig(),
            seed=course.seed,
            timeline=timeline,
            objective=course,
            feed=course,
            engine=SoloEngine(learner.train(), train, layout, layer_shares(model, task.layer_decay)),
            group=Alone(),
            saver=NoCheckpoints(),
            journal=epochs,
            validate=epochs.validate,
            state=State(train.optimizer, tokenizer=""),
            on_divergence=lambda finding: InputError(f"{finding}. Lower the task's `learning_rate`"),
        ).run()
        best_epoch = epochs.restore_best()
    record = {"learning_rate": train.learning_rate, "steps": timeline.steps, "precision": precision}
    return record | {"best_epoch": best_epoch, "epochs": epochs.lines}


class _Epochs:
    """The loop's journal and its validation."""

    request = Request.NONE

    def __init__(
        self, kind: Supervised, dev: Sequence[Example], score_of: Callable[[Metrics], float], steps: int, report: Report
    ) -> None:
        self._kind, self._dev, self._score_of, self._steps, self._report = kind, dev, score_of, steps, report
        self.lines: list[dict[str, Any]] = []
        self._losses: list[float] = []
        self._best_score, self._best_epoch = -math.inf, kind.task.epochs
        self._best_weights: dict[str, Any] = {}
        self._best_setup = kind.setup

    def validate(self, sequence_length: int) -> Metrics:
        if not self._dev:
            return {}
        kind, epoch = self._kind, len(self.lines) + 1
        scores = kind.develop(self._dev)
        kind.network.train()
        if (score := self._score_of(scores)) >= self._best_score:
            self._best_score, self._best_epoch, self._best_setup = score, epoch, replace(kind.setup)
            learning = kind.network.named_parameters() if epoch < kind.task.epochs else ()
            self._best_weights = {
                name: one.detach().to("cpu", copy=True) for name, one in learning if one.requires_grad
            }
        return scores

    def restore_best(self) -> int:
        self._kind.network.load_state_dict(self._best_weights, strict=False)
        self._kind.setup = self._best_setup
        return self._best_epoch

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]:
        return iter(batches)

    def record(self, state: State, stretch: Stretch, loss: float, norm: float | None, rate: float, scores: Any) -> None:
        self._losses += [loss] * math.isfinite(loss)
        self._report(state.step / self._steps, f"step {state.step:,} of {self._steps:,}")
        if scores is not None:
            mean = sum(self._losses) / len(self._losses) if self._losses else None
            self.lines.append({"epoch": len(self.lines) + 1, "loss": mean, "dev": scores})
            self._losses = []

    def flush(self) -> None:
        pass
