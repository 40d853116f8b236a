"""A tag for each word, read from its first piece. A long sentence goes through in overlapping windows.

The other pieces learn to continue the tag, since transformers' `pipeline` reads every piece.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from orchestrator.evaluation import metrics
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.encoding import Row, splitting_words
from orchestrator.evaluation.kinds.base import Prediction, sides
from orchestrator.evaluation.kinds.supervised import IGNORED, Call, Lesson, Supervised
from orchestrator.evaluation.models import Head


class Window(NamedTuple):
    row: Row
    positions: dict[int, range]
    """Of the pieces of the words that get their tag here. The others in the row are context."""


class Tagging(Supervised):
    head: Head = "TokenClassification"
    usual_length = 512

    @property
    def usual_metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("f1",) if metrics.are_entity_tags(self.setup.labels) else ("accuracy",)

    def windows(self, examples: Sequence[Example]) -> list[list[Window]]:
        words = list({word: None for example in examples for word in example.texts})
        by_word = dict(zip(words, self.framer.pieces([f" {word}" for word in words]), strict=True))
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
            shift = row.starts[0] - edges[start]
            yield Window(
                row, {word: range(shift + edges[word], shift + edges[word + 1]) for word in range(first, last)}
            )
            first = last

    def lessons(self, examples: Sequence[Example]) -> list[Lesson]:
        lessons = []
        for example, windows in zip(examples, self.windows(examples), strict=True):
            for row, positions in windows:
                target = [IGNORED] * len(row.ids)
                for word, places in positions.items():
                    tag = example.label[word]
                    for place in places:
                        target[place] = self.config.label2id[tag if place == places[0] else self._continuing(tag)]
                lessons.append(Lesson([row], target, sum(map(len, positions.values()))))
        return lessons

    def _continuing(self, tag: str) -> str:
        inside = f"I{tag[1:]}"
        return inside if tag[0] in "BSU" and metrics.is_entity_tag(tag) and inside in self.config.label2id else tag

    def calls(self, example: Example) -> list[Call]:
        row, *others = (window.row for window in self.windows([example])[0])
        return [] if others else [Call(row, " ".join(example.texts)), Call(row, example.texts)]

    def tokenizer_settings(self) -> dict[str, Any]:
        # `pipeline` leaves the words beyond this length untagged, and does not say so.
        return super().tokenizer_settings() | {"model_max_length": self.longest_input}

    @classmethod
    def _adapt_tokenizer(cls, tokenizer: Any) -> Any:
        return splitting_words(tokenizer)

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        targets = batch["targets"].flatten().long()
        return functional.cross_entropy(scores.flatten(0, 1), targets, ignore_index=IGNORED, reduction="sum")

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        sentences, labels = self.windows(examples), self.setup.labels
        # A word that the tokenizer makes nothing of, such as a zero-width space, still needs its tag.
        blank = "O" if "O" in labels else labels[0]
        scored = self.score_groups([[window.row for window in windows] for windows in sentences])
        return [
            {
                "words": example.texts,
                "prediction": [
                    labels[scores[places[0]].argmax()] if places else blank
                    for window, scores in zip(windows, own, strict=True)
                    for places in window.positions.values()
                ],
            }
            for example, windows, own in zip(examples, sentences, scored, strict=True)
        ]

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> metrics.Metrics:
        return metrics.of_tags(*sides(examples, predictions), metrics.are_entity_tags(self.setup.labels))
