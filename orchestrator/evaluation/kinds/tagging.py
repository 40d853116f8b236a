"""A tag for each word, read from its first piece. A long sentence goes through in overlapping windows."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from orchestrator.evaluation import metrics
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.framing import Row
from orchestrator.evaluation.kinds.base import Prediction, sides
from orchestrator.evaluation.kinds.supervised import IGNORED, Lesson, Supervised
from orchestrator.evaluation.networks import Head


class Window(NamedTuple):
    row: Row
    positions: dict[int, int]
    """Of the words that get their tag here. The others in the row are context."""


class Tagging(Supervised):
    head: Head = "TokenClassification"

    @property
    def usual_metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("f1",) if metrics.are_entity_tags(self.setup.labels) else ("accuracy",)

    def windows(self, examples: Sequence[Example]) -> list[list[Window]]:
        words = list({word: None for example in examples for word in example.texts})
        # A word that the tokenizer makes nothing of, such as a zero-width space, still needs its tag.
        unknown = [self.tokenizer.unk_token_id or self.config.pad_token_id]
        pieces = self.framer.pieces([f" {word}" for word in words])
        by_word = {word: own or unknown for word, own in zip(words, pieces, strict=True)}
        return [list(self._windows([by_word[word] for word in example.texts])) for example in examples]

    def _windows(self, words: list[list[int]]) -> Iterator[Window]:
        room = self.framer.room()
        margin = room // 4 if sum(map(len, words)) > room else 0
        words = [pieces[: room - 2 * margin] for pieces in words]
        edges = [0, *itertools.accumulate(map(len, words))]
        first = 0
        while first < len(words):
            start = bisect.bisect_left(edges, edges[first] - margin)
            stop = bisect.bisect_right(edges, edges[start] + room) - 1
            last = stop if stop == len(words) else bisect.bisect_right(edges, edges[start] + room - margin) - 1
            row = self.framer.frame([piece for pieces in words[start:stop] for piece in pieces])
            yield Window(row, {word: row.starts[0] + edges[word] - edges[start] for word in range(first, last)})
            first = last

    def lessons(self, examples: Sequence[Example]) -> list[Lesson]:
        lessons = []
        for example, windows in zip(examples, self.windows(examples), strict=True):
            for row, positions in windows:
                target = [IGNORED] * len(row.ids)
                for word, position in positions.items():
                    target[position] = self.config.label2id[example.label[word]]
                lessons.append(Lesson([row], target, len(positions)))
        return lessons

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        targets = batch["targets"].flatten().long()
        return functional.cross_entropy(scores.flatten(0, 1), targets, ignore_index=IGNORED, reduction="sum")

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        sentences = self.windows(examples)
        scored = self.score_groups([[window.row for window in windows] for windows in sentences])
        return [
            {
                "words": example.texts,
                "prediction": [
                    self.setup.labels[scores[position].argmax()]
                    for window, scores in zip(windows, own, strict=True)
                    for position in window.positions.values()
                ],
            }
            for example, windows, own in zip(examples, sentences, scored, strict=True)
        ]

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> metrics.Metrics:
        return metrics.of_tags(*sides(examples, predictions), metrics.are_entity_tags(self.setup.labels))
