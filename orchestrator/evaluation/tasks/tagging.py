"""A tag for each word, read from its first piece. A long sentence goes through in overlapping windows.

The other pieces learn to continue the tag, since transformers' `pipeline` reads every piece.
"""

from __future__ import annotations

import bisect
import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from orchestrator.evaluation import bootstrap, metrics
from orchestrator.evaluation.encoding import Row, splitting_words, word_spans
from orchestrator.evaluation.examples import (
    Decision,
    Example,
    TaskFormat,
    TaskRow,
    label_of,
    name_of,
    names_in,
    occurrences,
    text_of,
)
from orchestrator.evaluation.metrics import Metrics
from orchestrator.evaluation.tasks.base import (
    IGNORED,
    Call,
    Features,
    Prediction,
    Setup,
    SupervisedModel,
    SupervisedTask,
    gold_and_predicted,
)

if TYPE_CHECKING:
    from orchestrator.evaluation.models import Head
    from orchestrator.evaluation.readers import File


class WordWindow(NamedTuple):
    row: Row
    positions: dict[int, range]
    """Of the pieces of the words that get their tag here. The others in the row are context."""


class TaggingModel(SupervisedModel):
    head: Head = "TokenClassification"
    usual_length = 512

    def windows(self, examples: Sequence[Example]) -> list[list[WordWindow]]:
        words = list({word: None for example in examples for word in example.texts})
        by_word = dict(zip(words, self.builder.pieces([f" {word}" for word in words]), strict=True))
        return [list(self._windows([by_word[word] for word in example.texts])) for example in examples]

    def _windows(self, words: list[list[int]]) -> Iterator[WordWindow]:
        room = self.builder.room()
        margin = room // 4 if sum(map(len, words)) > room else 0
        words = [pieces[: room - 2 * margin] for pieces in words]
        edges = [0, *itertools.accumulate(map(len, words))]
        first = 0
        while first < len(words):
            start = bisect.bisect_left(edges, edges[first] - margin)
            stop = bisect.bisect_right(edges, edges[start] + room) - 1
            last = stop if stop == len(words) else bisect.bisect_right(edges, edges[start] + room - margin) - 1
            row = self.builder.frame([piece for pieces in words[start:stop] for piece in pieces])
            shift = row.starts[0] - edges[start]
            yield WordWindow(
                row, {word: range(shift + edges[word], shift + edges[word + 1]) for word in range(first, last)}
            )
            first = last

    def features(self, examples: Sequence[Example]) -> list[Features]:
        items = []
        for example, windows in zip(examples, self.windows(examples), strict=True):
            for row, positions in windows:
                target = [IGNORED] * len(row.ids)
                for word, places in positions.items():
                    tag = example.label[word]
                    for place in places:
                        target[place] = self.config.label2id[tag if place == places[0] else self._continuing(tag)]
                items.append(Features([row], target, sum(map(len, positions.values()))))
        return items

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

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        sentences, labels, predictions = self.windows(examples), self.setup.labels, []
        # A word that the tokenizer makes nothing of, such as a zero-width space, still needs its tag.
        blank = ("O" if "O" in labels else labels[0], 1.0)
        scored = self.score_groups([[window.row for window in windows] for windows in sentences])
        for example, windows, own in zip(examples, sentences, scored, strict=True):
            found = []
            for window, scores in zip(windows, own, strict=True):
                logits = scores[: len(window.row.ids)].astype(float)
                shares = (1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)).round(6).tolist()
                best = logits.argmax(1).tolist()
                found += [(labels[best[at[0]]], shares[at[0]]) if at else blank for at in window.positions.values()]
            tags, shares = [tag for tag, _ in found], [share for _, share in found]
            predictions.append({"words": example.texts, "prediction": tags, "probabilities": shares})
        return predictions


class Tagging(SupervisedTask):
    """A tag for each word, such as an entity's or a part of speech."""

    model_class = TaggingModel
    rates = ("accuracy", "f1", "precision", "recall")

    @property
    def has_named_labels(self) -> bool:
        return True

    def example(self, record: TaskRow, layout: TaskFormat) -> Example:
        words, tags = record[layout.text[0]], label_of(record, layout)
        if not (isinstance(words, list) and isinstance(tags, list) and len(words) == len(tags) > 0):
            raise record.location.error("the words and the tags should be two lists of one length")
        is_unnamed = "ner_tags" in record.fields and tags is record.fields["ner_tags"] and isinstance(tags[0], int)
        if is_unnamed and self.trains and not (self.label_names or self.metrics):
            raise record.location.error("the tags are numbers, in which no entity can be seen: set `label_names`")
        return Example([text_of(word, record, "word") for word in words], [name_of(tag, record) for tag in tags])

    def container_of(self, file: File, is_table: bool) -> str:
        first = next((line for line in file.lines if line.strip() and not line.startswith("#")), "")
        return "conllu" if file.suffix == "conllu" or (first.count("\t") == 9 and first[0] == "1") else "conll"

    def check_train(self, examples: Sequence[Example]) -> None:
        """One slip among entity tags would turn their F1 into an accuracy, which all the `O` flatter."""
        if self.metrics == ["accuracy"]:
            return
        counts = Counter(name for example in examples for name in names_in(example))
        odd = [name for name in counts if not metrics.is_entity_tag(name)]
        if (
            odd
            and metrics.are_entity_tags(list(counts.keys() - odd))
            and 2 * sum(map(counts.__getitem__, odd)) < counts.total()
        ):
            name, location = next((name, location) for name, location in occurrences(examples) if name in odd)
            remedy = "Mend it or rename it in `label_names`; if these are no entities, set `metrics: accuracy`"
            raise location.error(f"the tag {name!r:.40} is unlike the others, such as O, B-X and I-X. {remedy}")

    def may_respell(self, label: str) -> bool:
        return metrics.is_entity_tag(label)  # In some sets of morphological tags, each letter's case has a meaning.

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup) -> Metrics:
        return metrics.of_tags(*gold_and_predicted(examples, predictions), metrics.are_entity_tags(setup.labels))

    def decisions(self, example: Example, prediction: Prediction, setup: Setup) -> list[Decision]:
        """An entity with the wrong ends is one that was missed, and one that was made up."""
        gold, found = (
            {(first, end): name for name, first, end in _units(tags, setup)}
            for tags in (example.label, prediction["prediction"])
        )
        return [
            Decision(
                gold.get(at), found.get(at), fmean(prediction["probabilities"][words]), " ".join(example.texts[words])
            )
            for at in gold | found
            for words in [slice(*at)]
        ]

    def resamplers(
        self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup
    ) -> list[bootstrap.Resampler]:
        pairs = list(zip(examples, predictions, strict=True))
        right = [sum(map(operator.eq, example.label, line["prediction"])) for example, line in pairs]
        return [
            bootstrap.means({"accuracy": right}, [len(example.texts) for example in examples]),
            bootstrap.of_classes([self.decisions(*pair, setup) for pair in pairs], lambda name: True),
        ]

    def default_metrics(self, layout: TaskFormat, setup: Setup) -> tuple[str, ...]:
        return ("f1",) if metrics.are_entity_tags(setup.labels) else ("accuracy",)

    def typed_example(self, texts: list[str]) -> Example:
        self.expect(len(texts) == 1, "one text")
        spans = word_spans(texts[0])
        return Example([texts[0][start:end] for start, end in spans], spans=spans, running_text=texts[0])

    def input_columns(self, layout: TaskFormat) -> tuple[str, ...]:
        return ("text",)

    def unlabelled(self, record: TaskRow, layout: TaskFormat) -> Example:
        return self.typed_example([record["text"]])

    def annotate(self, example: Example, prediction: Prediction, setup: Setup) -> Prediction:
        found = [
            {"text": example.running_text[start:end], "type": name, "start": start, "end": end}
            | {"probability": round(fmean(prediction["probabilities"][first:last]), 6)}
            for name, first, last in _units(prediction["prediction"], setup)
            for start, end in [(example.spans[first][0], example.spans[last - 1][1])]
        ]
        return {"entities" if metrics.are_entity_tags(setup.labels) else "tags": found}

    def output(self, example: Example, prediction: Prediction, setup: Setup) -> Prediction:
        return self.annotate(example, prediction, setup)

    def describe(self, prediction: Prediction) -> str:
        return " ".join(map("/".join, zip(prediction["words"], prediction["prediction"], strict=True)))


def _units(tags: Sequence[str], setup: Setup) -> list[tuple[str, int, int]]:
    """The entities, or for other tags each word: its class, first word and end."""
    if metrics.are_entity_tags(setup.labels):
        return metrics.entities(tags)
    return [(tag, at, at + 1) for at, tag in enumerate(tags)]
