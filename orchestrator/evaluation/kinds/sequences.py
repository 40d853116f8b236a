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
from orchestrator.evaluation.encoding import Row
from orchestrator.evaluation.kinds.base import Prediction, sides
from orchestrator.evaluation.kinds.supervised import Call, Lesson, Supervised, probabilities
from orchestrator.evaluation.models import Head


def _targets_by_row(batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Each row's target, and its share of its lesson."""
    rows = batch["rows"]
    return batch["targets"].repeat_interleave(rows, 0), 1 / rows.repeat_interleave(rows)


class Whole(Supervised):
    def segments(self, example: Example) -> list[list[str]]:
        """The one or two texts of each row."""
        return [example.texts]

    def rows(self, examples: Sequence[Example], both_orders: bool = False) -> list[list[Row]]:
        groups = [self.segments(example) for example in examples]
        if both_orders or self.setup.symmetric:
            groups = [own + [texts[::-1] for texts in own if len(texts) == 2] for own in groups]
        distinct = list({text: None for own in groups for texts in own for text in texts})
        pieces = dict(zip(distinct, self.framer.pieces(distinct), strict=True))
        return [[self.framer.frame(*(pieces[text] for text in texts)) for texts in own] for own in groups]

    def calls(self, example: Example) -> list[Call]:
        pairs = zip(self.rows([example])[0], self.segments(example), strict=False)
        # A tokenizer in Python may take one piece more off the other text of a pair.
        return [
            Call(row, texts[0], (*texts, None)[1]) for row, texts in pairs if self.tokenizer.is_fast or not row.is_cut
        ]

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        groups = self.rows(examples)
        return [
            self.decide(np.stack(scores)) | ({"cut": True} if any(row.is_cut for row in rows) else {})
            for rows, scores in zip(groups, self.score_groups(groups), strict=True)
        ]

    def lessons(self, examples: Sequence[Example]) -> list[Lesson]:
        groups = self.rows(examples, self.learns_both_orders)
        return [Lesson(rows, self.target(one)) for rows, one in zip(groups, examples, strict=True)]

    def target(self, example: Example) -> Sequence[float]:
        return [example.label]

    def decide(self, scores: np.ndarray) -> Prediction:
        raise NotImplementedError


class Classification(Whole):
    def target(self, example: Example) -> Sequence[float]:
        names = names_in(example)
        return [label in names for label in self.setup.labels]

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        targets, shares = _targets_by_row(batch)
        compare = functional.binary_cross_entropy_with_logits if self.setup.many_labels else functional.cross_entropy
        return (compare(scores, targets, reduction="none").view(len(shares), -1).sum(1) * shares).sum()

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
            nn.init.constant_(last[-1].bias, fmean(one.label for one in examples))
        return lessons

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        targets, shares = _targets_by_row(batch)
        return ((scores - targets)[:, 0].square() * shares).sum()

    def decide(self, scores: np.ndarray) -> Prediction:
        return {"prediction": float(scores.sum())}

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> metrics.Metrics:
        return metrics.of_numbers(*sides(examples, predictions))


class MultipleChoice(Whole):
    head: Head = "MultipleChoice"
    outputs = ("score",)

    def segments(self, example: Example) -> list[list[str]]:
        """The first text, and then each option after the second text, if there is one."""
        return [[example.texts[0], " ".join([*example.texts[1:], option]).strip()] for option in example.options]

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        logits = nn.utils.rnn.pad_sequence(list(scores[:, 0].split(batch["rows"].tolist())), True, -torch.inf)
        return functional.cross_entropy(logits, batch["targets"][:, 0].long(), reduction="sum")

    def decide(self, scores: np.ndarray) -> Prediction:
        return {"prediction": int(scores.argmax()), "probabilities": probabilities(scores[:, 0])}

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> metrics.Metrics:
        return {"accuracy": metrics.accuracy(*sides(examples, predictions))}
