"""Kinds with one answer for a whole input: a label, a number or an option."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.evaluation import metrics
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.data.labels import names_in
from orchestrator.evaluation.framing import Row
from orchestrator.evaluation.kinds.base import Prediction, sides
from orchestrator.evaluation.kinds.supervised import Lesson, Supervised, probabilities
from orchestrator.evaluation.networks import Head


def _by_lesson(scores: Tensor, batch: Mapping[str, Tensor], filler: float) -> Tensor:
    return nn.utils.rnn.pad_sequence(list(scores.split(batch["rows"].tolist())), True, filler)


class Whole(Supervised):
    def rows(self, examples: Sequence[Example]) -> list[list[Row]]:
        """A symmetric pair has a row for each order. The head is linear, so adding scores is adding states."""
        pieces, groups = iter(self.framer.pieces([text for example in examples for text in example.texts])), []
        for example in examples:
            segments = [next(pieces) for _ in example.texts]
            orders = [segments, segments[::-1]] if self.setup.symmetric and len(segments) == 2 else [segments]
            groups.append([self.framer.frame(*order) for order in orders])
        return groups

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        groups = self.rows(examples)
        return [
            self.decide(np.stack(scores)) | ({"cut": True} if any(row.is_cut for row in rows) else {})
            for rows, scores in zip(groups, self.score_groups(groups), strict=True)
        ]

    def lessons(self, examples: Sequence[Example]) -> list[Lesson]:
        return [Lesson(rows, self.target(one)) for rows, one in zip(self.rows(examples), examples, strict=True)]

    def target(self, example: Example) -> Sequence[float]:
        return [example.label]

    def decide(self, scores: np.ndarray) -> Prediction:
        raise NotImplementedError


class Classification(Whole):
    def target(self, example: Example) -> Sequence[float]:
        names = names_in(example)
        return [label in names for label in self.setup.labels]

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        logits, targets = _by_lesson(scores, batch, 0).sum(1), batch["targets"]
        compare = functional.binary_cross_entropy_with_logits if self.setup.many_labels else functional.cross_entropy
        return compare(logits, targets, reduction="sum")

    def decide(self, scores: np.ndarray) -> Prediction:
        logits, labels = scores.sum(0), self.setup.labels
        if self.setup.many_labels:
            return {"prediction": [label for label, logit in zip(labels, logits, strict=True) if logit > 0]}
        return {"prediction": labels[logits.argmax()], "probability": max(probabilities(logits))}

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> metrics.Metrics:
        if self.setup.many_labels:
            return metrics.of_label_sets(*sides(examples, predictions))
        return metrics.of_labels(*sides(examples, predictions), self.setup.positive, self.task.negative)


class Regression(Whole):
    outputs = ("score",)
    usual_metrics = ("pearson", "spearman")

    def lessons(self, examples: Sequence[Example]) -> list[Lesson]:
        # Starting from the mean, the first steps need not bend the whole model to reach the scale of the labels.
        lessons = super().lessons(examples)
        last = [layer for layer in self.network.modules() if isinstance(layer, nn.Linear) and layer.out_features == 1]
        if last and last[-1].bias is not None:
            nn.init.constant_(last[-1].bias, fmean(one.label for one in examples) / len(lessons[0].rows))
        return lessons

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return functional.mse_loss(_by_lesson(scores, batch, 0).sum(1), batch["targets"], reduction="sum")

    def decide(self, scores: np.ndarray) -> Prediction:
        return {"prediction": float(scores.sum())}

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> metrics.Metrics:
        return metrics.of_numbers(*sides(examples, predictions))


class MultipleChoice(Whole):
    head: Head = "MultipleChoice"
    outputs = ("score",)

    def rows(self, examples: Sequence[Example]) -> list[list[Row]]:
        """The first text, and then each option after the second text, if there is one."""
        groups = []
        for example in examples:
            endings = [" ".join([*example.texts[1:], option]).strip() for option in example.options]
            context, *options = self.framer.pieces([example.texts[0], *endings])
            groups.append([self.framer.frame(context, option) for option in options])
        return groups

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        logits = _by_lesson(scores[:, 0], batch, -torch.inf)
        return functional.cross_entropy(logits, batch["targets"][:, 0].long(), reduction="sum")

    def decide(self, scores: np.ndarray) -> Prediction:
        return {"prediction": int(scores.argmax()), "probabilities": probabilities(scores[:, 0])}

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> metrics.Metrics:
        return {"accuracy": metrics.accuracy(*sides(examples, predictions))}
