"""Task kinds with one answer for a whole input: classification, regression, multiple choice and relations."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from orchestrator.config.evaluate import Names
from orchestrator.config.section import How, Pretrained, Section
from orchestrator.errors import InputError
from orchestrator.evaluation import bootstrap, metrics
from orchestrator.evaluation.encoding import Row
from orchestrator.evaluation.examples import (
    Decision,
    Example,
    TaskFormat,
    TaskRow,
    choice_example,
    label_of,
    name_of,
    names_in,
    number_of,
    options_of,
    texts_of,
)
from orchestrator.evaluation.metrics import Metrics
from orchestrator.evaluation.tasks.base import (
    Call,
    Features,
    LabelTask,
    Prediction,
    Setup,
    SupervisedModel,
    SupervisedTask,
    choice_decisions,
    gold_and_predicted,
    of_accuracy,
    probabilities,
)
from orchestrator.evaluation.tasks.text_to_text import TextToTextTask

if TYPE_CHECKING:
    from torch import Tensor

    from orchestrator.evaluation.dataset import Dataset
    from orchestrator.evaluation.models import Head
    from orchestrator.models.architectures import Architecture

_SPAN = re.compile(r"\s*\[\s*(\d{1,12})\s*,\s*(\d{1,12})\s*\]\s*")
_MARKERS = {1: ("[ENT]",), 2: ("[HD]", "[TL]")}
_MENTION = re.compile(r"\[\[(.+?)\]\]")


def _targets_by_row(batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Each row's target, and its share of its item."""
    rows = batch["rows"]
    return batch["targets"].repeat_interleave(rows, 0), 1 / rows.repeat_interleave(rows)


class SequenceModel(SupervisedModel):
    """Gives each example one answer. A subclass has its `target`, its `loss` and how to `decide` from the scores."""

    def segments(self, example: Example) -> list[list[str]]:
        """The one or two texts of each row."""
        return [example.texts]

    def rows(self, examples: Sequence[Example], both_orders: bool = False) -> list[list[Row]]:
        groups = [self.segments(example) for example in examples]
        if both_orders or self.setup.symmetric:
            groups = [own + [texts[::-1] for texts in own if len(texts) == 2] for own in groups]
        distinct = list({text: None for own in groups for texts in own for text in texts})
        pieces = dict(zip(distinct, self.builder.pieces(distinct), strict=True))
        return [[self.builder.frame(*(pieces[text] for text in texts)) for texts in own] for own in groups]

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

    def predict_whole(self, examples: Sequence[Example]) -> list[Prediction]:
        """A long text gets the mean of its windows' scores. Of several labels, it gets each that any window has."""
        windows = [
            self.rows(self._windows(example)) if any(row.is_cut for row in rows) else [rows]
            for example, rows in zip(examples, self.rows(examples), strict=True)
        ]
        scored, predictions = iter(self.score_groups([rows for own in windows for rows in own])), []
        for own in windows:
            scores, lengths = np.array([next(scored) for _ in own]), [len(rows[0].ids) for rows in own]
            found = self.decide(scores.max(0) if self.setup.many_labels else np.average(scores, 0, lengths))
            predictions.append(found | ({"cut": True} if any(row.is_cut for rows in own for row in rows) else {}))
        return predictions

    def _windows(self, example: Example) -> list[Example]:
        """Over its longest text."""
        texts, room = example.texts, self.builder.room(len(self.segments(example)[0]))
        at = texts.index(max(texts, key=len))
        others = self.builder.pieces([*texts[:at], *texts[at + 1 :], max(example.options, key=len, default="")])
        spans = self.builder.passages(texts[at], max(room - sum(map(len, others)), room // 2))
        return [replace(example, texts=[*texts[:at], texts[at][slice(*span)], *texts[at + 1 :]]) for span in spans]

    def features(self, examples: Sequence[Example]) -> list[Features]:
        groups = self.rows(examples, self.learns_both_orders)
        return [Features(rows, self.target(one)) for rows, one in zip(groups, examples, strict=True)]

    def target(self, example: Example) -> Sequence[float]:
        return [example.label]

    def decide(self, scores: np.ndarray) -> Prediction:
        raise NotImplementedError


class ClassificationModel(SequenceModel):
    def target(self, example: Example) -> Sequence[float]:
        names = names_in(example)
        return [label in names for label in self.setup.labels]

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        from torch.nn import functional

        targets, shares = _targets_by_row(batch)
        compare = functional.binary_cross_entropy_with_logits if self.setup.many_labels else functional.cross_entropy
        return (compare(scores, targets, reduction="none").view(len(shares), -1).sum(1) * shares).sum()

    def decide(self, scores: np.ndarray) -> Prediction:
        logits, labels = scores.sum(0), self.setup.labels
        if self.setup.many_labels:
            shares = ((1 + np.tanh(logits.astype(float) / 2)) / 2).round(6).tolist()
            return {
                "prediction": [label for label, logit in zip(labels, logits, strict=True) if logit > 0],
                "probabilities": dict(zip(labels, shares, strict=True)),
            }
        return {"prediction": labels[logits.argmax()], "probability": max(probabilities(logits))}


class RegressionModel(SequenceModel):
    outputs = ("score",)

    def features(self, examples: Sequence[Example]) -> list[Features]:
        from torch import nn

        # Starting from the mean, the first steps need not bend the whole model to reach the scale of the labels.
        items = super().features(examples)
        last = [layer for layer in self.network.modules() if isinstance(layer, nn.Linear) and layer.out_features == 1]
        if last and last[-1].bias is not None:
            nn.init.constant_(last[-1].bias, fmean(one.label for one in examples))
        return items

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        targets, shares = _targets_by_row(batch)
        return ((scores - targets)[:, 0].square() * shares).sum()

    def decide(self, scores: np.ndarray) -> Prediction:
        return {"prediction": float(scores.sum())}


class MultipleChoiceModel(SequenceModel):
    head: Head = "MultipleChoice"
    outputs = ("score",)

    def segments(self, example: Example) -> list[list[str]]:
        """The first text, and then each option after the second text, if there is one."""
        return [[example.texts[0], " ".join([*example.texts[1:], option]).strip()] for option in example.options]

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        from torch.nn import functional
        from torch.nn.utils import rnn

        logits = rnn.pad_sequence(list(scores[:, 0].split(batch["rows"].tolist())), True, -math.inf)
        return functional.cross_entropy(logits, batch["targets"][:, 0].long(), reduction="sum")

    def decide(self, scores: np.ndarray) -> Prediction:
        shares = probabilities(scores[:, 0])
        return {"prediction": int(scores.argmax()), "probability": max(shares), "probabilities": shares}


class RelationModel(ClassificationModel):
    markers = (*_MARKERS[1], *_MARKERS[2])

    def segments(self, example: Example) -> list[list[str]]:
        """As in `[HD]Ada[HD] was born in[TL] London[TL].`"""
        (text,), cuts = example.texts, []
        for (start, end), marker in zip(example.spans, _MARKERS[len(example.spans)], strict=True):
            # The space before a word belongs to its first piece. Where two mentions touch, one closes first.
            cuts += [(start - (text[start - 1 : start] == " "), 1, marker), (end, 0, marker)]
        for place, _, marker in sorted(cuts, reverse=True):
            text = text[:place] + marker + text[place:]
        return [[text]]

    def rows(self, examples: Sequence[Example], both_orders: bool = False) -> list[list[Row]]:
        known, markers = self.tokenizer.get_vocab(), _MARKERS[len(examples[0].spans)]
        if missing := [marker for marker in markers if marker not in known]:
            raise InputError(f"the model has no marker token {missing[0]}: give the task a `train` file")
        texts = [self.segments(example)[0][0] for example in examples]
        encoded = self.tokenizer(texts, add_special_tokens=False, split_special_tokens=False, verbose=False)
        return [[self._row(ids, [known[one] for one in self.markers if one in known])] for ids in encoded["input_ids"]]

    def calls(self, example: Example) -> list[Call]:
        return [call for call in super().calls(example) if not call.row.is_cut]

    def _windows(self, example: Example) -> list[Example]:
        return [example]  # What counts is near its mentions.

    def tokenizer_settings(self) -> dict[str, Any]:
        return super().tokenizer_settings() | {"split_special_tokens": False}

    def _row(self, ids: list[int], markers: list[int]) -> Row:
        marked = np.flatnonzero(np.isin(ids, markers))
        # A text that is too long loses what is furthest from the markers.
        distances = np.abs(np.arange(len(ids))[:, None] - marked).min(1)
        kept = np.sort(distances.argsort(kind="stable")[: self.builder.room()])
        row = self.builder.frame([ids[index] for index in kept])
        row.is_cut = len(kept) < len(ids)
        return row


class TaskDistillation(Section):
    teacher: Pretrained
    """The model to learn the task from, as TinyBERT does. It is named as `model.pretrained` is."""
    teacher_epochs: Annotated[int, Field(ge=0)] = 3
    """The teacher is first fine-tuned on the task for so many epochs. 0 is for one that has been already."""
    layer_epochs: Annotated[int, Field(ge=0)] = 10
    """Epochs of learning the teacher's embeddings, states and attention, before `epochs` of its predictions."""
    layer_learning_rate: Annotated[float, Field(gt=0)] = 5e-5
    """The constant rate of those epochs."""
    augment: Annotated[int, Field(ge=0, le=100)] = 0
    """Copies of each example in which a masked model replaces 40% of the words. TinyBERT made 10 to 30."""
    augment_with: Annotated[Pretrained | None, How] = None
    """That masked model. By default, the teacher before its fine-tuning."""


class PairTask(TextToTextTask):
    """A task on one text or a pair, which can be learnt from a teacher."""

    symmetric: bool | None = None
    """Learns a pair in both orders, as a decoder does by default for similarity. With no `train`, adds their scores."""
    distillation: TaskDistillation | None = None
    """Learns from a teacher. The baseline is fine-tuned without it."""

    @property
    def both_orders(self) -> bool | None:
        return self.symmetric

    def conflicts(self) -> Iterator[tuple[str, str]]:
        yield from super().conflicts()
        if self.distillation and (self.frozen or not self.train):
            yield "distillation", "needs `train`, and a model that is not `frozen`"


class _ClassLabels(LabelTask, SupervisedTask):
    rates = metrics.OF_LABELS

    @property
    def has_named_labels(self) -> bool:
        return True

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup) -> Metrics:
        gold, predicted = gold_and_predicted(examples, predictions)
        if setup.many_labels:
            return metrics.of_label_sets(gold, predicted)
        # Generated text that is no label counts as a wrong label.
        wrong = [next((other for other in setup.labels if other != label), "") for label in gold]
        predicted = [mistake if label is None else label for label, mistake in zip(predicted, wrong, strict=True)]
        return metrics.of_labels(gold, predicted, setup.positive, self.negative)

    def describe(self, prediction: Prediction) -> str:
        if "probability" in prediction:
            return f"{prediction['prediction']} ({prediction['probability']:.1%})"
        return ", ".join(prediction["prediction"]) or "(none)"


class Classification(_ClassLabels, PairTask):
    """One label for a text or a pair, or any number of them where the label is a list."""

    model_class = ClassificationModel
    may_have_many_labels = True

    label_separator: Annotated[str | None, Field(min_length=1)] = None
    """What parts several labels in one cell, such as `,`. An empty cell then has none."""
    label_columns: Names = []
    """For several labels: a column for each, which holds 1 or 0."""

    def identity(self, prefix: str, *, without: Iterable[str] = ()) -> dict[str, Any]:
        unset = [name for name in ("label_separator", "label_columns") if not getattr(self, name)]
        return super().identity(prefix, without=[*without, *unset])

    def conflicts(self) -> Iterator[tuple[str, str]]:
        yield from super().conflicts()
        if self.label_columns and (self.label or self.label_separator):
            yield "label_columns", "cannot be set together with `label` or `label_separator`"

    def own_columns(self, layout: TaskFormat) -> dict[str, Any]:
        return super().own_columns(layout) | ({"labels": tuple(self.label_columns)} if self.label_columns else {})

    def example(self, record: TaskRow, layout: TaskFormat) -> Example:
        texts = texts_of(record, layout)
        if self.label_columns:
            return Example(texts, [name for name in self.label_columns if _is_ticked(record, name)])
        label = label_of(record, layout)
        if self.label_separator and not isinstance(label, list):
            # pandas writes a list into a cell as ['a', 'b'].
            parts = re.sub(r"^\s*\[(.*)\]\s*$", r"\1", str(label)).split(self.label_separator)
            label = [name for part in parts if (name := part.strip().strip("'\""))]
        return Example(texts, _names_of(label, record))

    def check_dataset(self, data: Dataset, key: str) -> None:
        super().check_dataset(data, key)
        if isinstance(next(iter(data.tests.values()))[0].label, list):
            for name in (name for name in ("positive", "negative", "distillation") if getattr(self, name)):
                raise InputError("is for examples that have one label each, and these have lists", f"{key}.{name}")
            if self.trains and not data.labels:
                raise InputError("no example has any label, so there is nothing to learn", f"{key}.train")

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup) -> Metrics:
        scores = super().measure(examples, predictions, setup)
        if setup.many_labels:
            scores["macro_f1"] = metrics.macro_f1_of_sets(*gold_and_predicted(examples, predictions))
        return scores

    def default_metrics(self, layout: TaskFormat, setup: Setup) -> tuple[str, ...]:
        return ("f1",) if setup.many_labels else ("accuracy",)

    def check_train(self, examples: Sequence[Example]) -> None:
        """With `columns`, a title or a header that has other names would pass for an example of a class of its own."""
        counts = Counter(name for example in examples for name in names_in(example))
        first = examples[0]
        once = [name for name, count in counts.items() if count == 1]
        if (
            self.columns
            and once
            and once == [one.label for one in examples[: len(once)]]
            and len(examples) > 5 * len(counts)
        ):
            remedy = "If it is a title or a header, leave out `columns` and use its names; if not, move the row down"
            raise first.location.error(f"only this first row has the label {first.label!r:.40}. {remedy}")


def _names_of(label: Any, record: TaskRow) -> str | list[str]:
    return [name_of(one, record) for one in label] if isinstance(label, list) else name_of(label, record)


def _is_ticked(record: TaskRow, column: str) -> bool:
    value = str(record[column]).strip().lower()
    if not re.fullmatch(r"[01]([.,]0*)?|true|false", value):
        raise record.location.error(f"'{column}' should be 1 or 0, not {value!r:.40}")
    return value[0] in "1t"


class NumberLabels(SupervisedTask):
    """A task whose labels are numbers, which its predictions should correlate with."""

    rates = ("pearson", "spearman")

    def example(self, record: TaskRow, layout: TaskFormat) -> Example:
        return Example(texts_of(record, layout), number_of(label_of(record, layout), record))

    def own_columns(self, layout: TaskFormat) -> dict[str, Any]:
        return ({"labels": (layout.score,)} if layout.score else {}) | super().own_columns(layout)

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup) -> Metrics:
        return metrics.of_numbers(*_numbers(examples, predictions))

    def resamplers(
        self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup
    ) -> list[bootstrap.Resampler]:
        return [bootstrap.correlations(*_numbers(examples, predictions))]

    def describe(self, prediction: Prediction) -> str:
        return f"{prediction['prediction']:.3f}"


def _numbers(examples: Sequence[Example], predictions: Sequence[Prediction]) -> tuple[list[float], list[float]]:
    gold, predicted = gold_and_predicted(examples, predictions)
    return gold, [-1.0 if number is None else number for number in predicted]


class Regression(NumberLabels, PairTask):
    """A number for a text or a pair."""

    model_class = RegressionModel
    is_similarity = True

    def default_metrics(self, layout: TaskFormat, setup: Setup) -> tuple[str, ...]:
        return self.rates

    def to_text(self, example: Example) -> str:
        return f"{round(example.label * 5) / 5:.1f}"

    def from_text(self, text: str) -> float | None:
        try:
            return float(text) if math.isfinite(float(text)) else None
        except ValueError:
            return None


class MultipleChoice(TextToTextTask):
    """The best of several options for a text."""

    model_class = MultipleChoiceModel

    options: Names = []
    """The columns with the options, or one column with a list of them."""

    def example(self, record: TaskRow, layout: TaskFormat) -> Example:
        return choice_example(record, layout, texts_of(record, layout))

    def input_columns(self, layout: TaskFormat) -> tuple[str, ...]:
        return (*layout.text, *(layout.options or ("options",)))

    def unlabelled(self, record: TaskRow, layout: TaskFormat) -> Example:
        return Example(texts_of(record, layout), options=options_of(record, layout))

    def own_columns(self, layout: TaskFormat) -> dict[str, Any]:
        return super().own_columns(layout) | {"options": tuple(self.options) or layout.options}

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup) -> Metrics:
        return {"accuracy": metrics.accuracy(*gold_and_predicted(examples, predictions))}

    def decisions(self, example: Example, prediction: Prediction, setup: Setup) -> list[Decision]:
        return choice_decisions(example, prediction)

    def resamplers(
        self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup
    ) -> list[bootstrap.Resampler]:
        return [of_accuracy(list(map(choice_decisions, examples, predictions)))]

    def to_text(self, example: Example) -> str:
        return example.options[example.label]

    def typed_example(self, texts: list[str]) -> Example:
        self.expect(len(texts) >= 3, "a text and then two options or more, each as an argument of its own")
        return Example(texts[:1], options=texts[1:])

    def annotate(self, example: Example, prediction: Prediction, setup: Setup) -> Prediction:
        return {} if prediction["prediction"] is None else {"option": example.options[prediction["prediction"]]}

    def describe(self, prediction: Prediction) -> str:
        return f"{prediction['option']} ({prediction['probability']:.1%})"


class Relation(_ClassLabels):
    """The relation of two mentions, or the types of one, with marker tokens round each (Zhang et al. 2019)."""

    model_class = RelationModel
    may_have_many_labels = True

    mentions: Annotated[Names, Field(max_length=2)] = []
    """One or two columns, each with a mention's words or its `[start, end]` in characters."""

    def example(self, record: TaskRow, layout: TaskFormat) -> Example:
        return replace(self.unlabelled(record, layout), label=_names_of(label_of(record, layout), record))

    def input_columns(self, layout: TaskFormat) -> tuple[str, ...]:
        return (*layout.text, *(layout.mentions or ("head", "tail")))

    def unlabelled(self, record: TaskRow, layout: TaskFormat) -> Example:
        (text,), spans = texts_of(record, layout, 1), []
        for column in self.input_columns(layout)[1:]:
            mention = record[column]
            if isinstance(mention, str) and mention not in text and (spelt := _SPAN.fullmatch(mention)):
                mention = [int(spelt[1]), int(spelt[2])]
            elif isinstance(mention, str):
                whole = [found.span() for found in re.finditer(rf"(?<!\w){re.escape(mention)}(?!\w)", text)]
                places = whole or [found.span() for found in re.finditer(re.escape(mention), text)]
                if len(places) != 1:
                    raise record.location.error(
                        f"{mention!r:.40} is in the text {len(places)} times: give its [start, end]"
                    )
                mention = list(places[0])
            is_span = isinstance(mention, list) and list(map(type, mention)) == [int, int]
            if not (is_span and 0 <= mention[0] < mention[1] <= len(text)):
                raise record.location.error(
                    f"'{column}' is {mention!r:.40}, which is no span of {len(text)} characters"
                )
            spans.append((mention[0], mention[1]))
        return Example([text], spans=spans)

    def own_columns(self, layout: TaskFormat) -> dict[str, Any]:
        return super().own_columns(layout) | {"mentions": tuple(self.mentions) or layout.mentions}

    def conflicts_with(self, architecture: Architecture) -> Iterator[tuple[str, str]]:
        yield from super().conflicts_with(architecture)
        if self.trains and architecture.fixed_vocabulary:
            yield "kind", f"needs marker tokens, and {architecture.fixed_vocabulary}"

    def default_metrics(self, layout: TaskFormat, setup: Setup) -> tuple[str, ...]:
        return ("f1",)

    def typed_example(self, texts: list[str]) -> Example:
        marked = list(_MENTION.finditer(texts[0]))
        self.expect(len(texts) == 1 and len(marked) in (1, 2), "one text, with [[two brackets]] round each mention")
        spans = [(found.start() - 4 * at, found.end() - 4 * (at + 1)) for at, found in enumerate(marked)]
        return Example([_MENTION.sub(r"\1", texts[0])], spans=spans)
