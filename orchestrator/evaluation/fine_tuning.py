"""Fine-tunes with the loop that pretrains, and keeps the epoch that is best on the development split."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from orchestrator.config.training import CheckpointConfig, TrainConfig
from orchestrator.errors import InputError
from orchestrator.evaluation.data.dataset import Dataset
from orchestrator.evaluation.embeddings import learning_only
from orchestrator.evaluation.kinds.supervised import Supervised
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
    kind: Supervised, data: Dataset, seed: int, score_of: Callable[[Metrics], float], report: Report
) -> dict[str, Any]:
    """Leaves `kind` with the weights and the threshold of the best epoch, and returns the training's record."""
    task, device = kind.task, kind.device
    learner, lessons = Learner(kind).train(), kind.lessons(data.train)
    with_language = learner.output_matrix is not None
    course = Course(kind, lessons, seed, with_language)
    train = TrainConfig(
        steps=task.epochs * course.steps_per_epoch,
        batch_size=task.batch_size,
        learning_rate=peak_rate(task, kind.config),
        warmup_share=task.warmup_share,
        weight_decay=task.weight_decay,
        betas=(0.9, 0.999),
        epsilon=1e-8,
        validate_every=course.steps_per_epoch,
    )
    precision = task.precision if task.precision != "auto" else "bf16" if devices.has_fast_bf16(device) else "fp32"
    if device.type == "cpu" and not kind.config.is_encoder_decoder:
        speed_up_dropout(kind.network.model)
    timeline = Timeline(train, task.epochs * course.steps_per_epoch)
    epochs = _Epochs(kind, data, score_of, timeline.steps, report)
    model, seen = kind.network.model, {piece for lesson in lessons for row in lesson.rows for piece in row.ids}
    # The language-model loss reaches every row of a table that is also the output layer.
    with nullcontext() if with_language else learning_only(model, seen):
        Loop(
            train=train,
            checkpoint=CheckpointConfig(),
            seed=seed,
            timeline=timeline,
            objective=course,
            feed=course,
            engine=SoloEngine(learner, train, Layout(device, 0, precision), layer_shares(model, task.layer_decay)),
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
        self, kind: Supervised, data: Dataset, score_of: Callable[[Metrics], float], steps: int, report: Report
    ) -> None:
        self._kind, self._dev, self._score_of, self._steps, self._report = kind, data.dev, score_of, steps, report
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
