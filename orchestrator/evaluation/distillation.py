"""TinyBERT's task phase (Jiao et al. 2020): first the teacher's layers are learnt, and then its predictions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.errors import InputError
from orchestrator.evaluation.augmentation import augmented
from orchestrator.evaluation.data.dataset import Dataset
from orchestrator.evaluation.data.labels import match_with_model
from orchestrator.evaluation.fine_tuning import Report, fine_tune, run_loop
from orchestrator.evaluation.kinds.sequences import Whole
from orchestrator.evaluation.kinds.supervised import Lesson, Supervised, probabilities
from orchestrator.evaluation.language_model import load_language_model
from orchestrator.evaluation.lessons import Course
from orchestrator.evaluation.metrics import Metrics
from orchestrator.evaluation.networks import outputs_of
from orchestrator.objectives.base import Batch
from orchestrator.objectives.layers import check_pairing, layer_losses, look_inside


class _LayerLearner(nn.Module):
    def __init__(self, student: Supervised, teacher: Supervised) -> None:
        super().__init__()
        self.network, self._teacher = (
            student.network,
            (teacher.network.eval(),),
        )  # In a tuple, so that it stays as it is.
        self.projection = nn.Linear(student.config.hidden_size, teacher.config.hidden_size, device=student.device)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        student, _ = look_inside(self.network.model.base_model, **self.network.inputs_of(batch))
        with torch.no_grad():
            teacher, _ = look_inside(self._teacher[0].model.base_model, **self._teacher[0].inputs_of(batch))
        heads = self.network.model.config.num_attention_heads
        return layer_losses(student, teacher, self.projection, heads, batch["attention_mask"].bool())


class _LayerCourse(Course):
    def label_counts(self, batch: Batch) -> dict[str, float]:
        lengths = batch["attention_mask"].sum(1)
        return dict.fromkeys(("embeddings", "states"), float(lengths.sum())) | {"attention": float(lengths @ lengths)}


def distil(
    student: Supervised,
    folders: Mapping[str, str],
    data: Dataset,
    seed: int,
    score_of: Callable[[Metrics], float],
    report: Report,
) -> dict[str, Any]:
    """`folders` has the fine-tuned `teacher`, and the `augmenter` if there is one."""
    task, settings = student.task, student.task.distillation
    assert settings
    if not isinstance(student, Whole):
        raise InputError("an encoder-decoder cannot be the student of `distillation`")
    try:
        teacher = type(student).restore(folders["teacher"], task, replace(student.setup), student.device)
        if settings.layer_epochs:
            check_pairing(student.config, teacher.config)
            if student.tokenizer.get_vocab() != teacher.tokenizer.get_vocab():
                raise InputError("has another vocabulary than the student: set `layer_epochs: 0`")
        outputs = outputs_of(teacher.config)
        names = match_with_model(data.train, outputs) if data.labels else {}
    except InputError as error:
        raise InputError(f"as a teacher, {error}") from None
    examples = data.train
    if settings.augment:
        report(0, "augmenting")
        language = load_language_model(
            folders["augmenter"], student.setup.max_length, task.micro_batch_size, student.device
        )
        examples = augmented(examples, language, settings.augment, seed)
    lessons: Sequence[Lesson] = student.lessons(examples)
    if names:  # A regression keeps its own labels, as in the authors' code.
        scores = np.stack([sum(own) for own in teacher.score_groups(teacher.rows(examples))])
        absent = np.full(len(scores), -np.inf)
        ordered = np.stack([scores[:, outputs.index(names[one])] if one in names else absent for one in data.labels], 1)
        lessons = [lesson._replace(target=probabilities(own)) for lesson, own in zip(lessons, ordered, strict=True)]

    first, layers = settings.layer_epochs / (settings.layer_epochs + task.epochs), []
    if settings.layer_epochs:
        constant = {"learning_rate": settings.layer_learning_rate, "warmup_share": 0, "final_rate_share": 1}
        course, learner = _LayerCourse(student, lessons, seed, False), _LayerLearner(student, teacher)
        tell: Report = lambda share, detail: report(first * share, f"layers, {detail}")  # noqa: E731
        try:
            layers = run_loop(student, learner, course, settings.layer_epochs, constant, [], score_of, tell)["epochs"]
        except InputError as error:
            raise InputError(f"in learning the teacher's layers: {error}") from None
    record = fine_tune(
        student, data, seed, score_of, lambda share, text: report(first + (1 - first) * share, text), lessons
    )
    return record | {"layer_epochs": layers, "augmented_examples": len(examples)}
