"""Extractive question answering, as BERT does SQuAD: a start and an end in windows over the passage."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from orchestrator.config.training import Count
from orchestrator.errors import InputError
from orchestrator.evaluation import bootstrap, metrics
from orchestrator.evaluation.encoding import Row, windows
from orchestrator.evaluation.examples import Decision, Example, TaskFormat, TaskRow, answers_of, texts_of
from orchestrator.evaluation.metrics import Metrics
from orchestrator.evaluation.tasks.base import (
    Call,
    Features,
    Prediction,
    Setup,
    SupervisedModel,
    contexts_of,
    gold_and_predicted,
)
from orchestrator.evaluation.tasks.text_to_text import TextToTextTask

if TYPE_CHECKING:
    from torch import Tensor

    from orchestrator.evaluation.models import Head


_LONGEST_QUESTION = 64


class PassageWindow(NamedTuple):
    row: Row
    offsets: list[tuple[int, int]]
    """Of the passage's pieces in the row, in characters."""


class QuestionAnsweringModel(SupervisedModel):
    task: QuestionAnswering
    head: Head = "QuestionAnswering"
    outputs = ("start", "end")
    usual_length = usual_length_untrained = 384

    def windows(self, examples: Sequence[Example]) -> list[list[PassageWindow]]:
        room, encode, found = self.builder.room(2), lru_cache(64)(self.builder.pieces_with_offsets), []
        questions = self.builder.pieces([example.texts[0].strip() for example in examples])
        for example, whole in zip(examples, questions, strict=True):
            question, (pieces, offsets) = whole[: self._longest_question], encode(example.texts[1])
            parts = (
                slice(part.start, part.stop) for part in windows(len(pieces), room - len(question), self.task.stride)
            )
            found.append([PassageWindow(self.builder.frame(question, pieces[part]), offsets[part]) for part in parts])
        return found

    def calls(self, example: Example) -> list[Call]:
        question, row = example.texts[0].strip(), self.windows([example])[0][0].row
        is_whole = len(self.builder.pieces([question])[0]) <= self._longest_question
        return [Call(row, question, example.texts[1], "only_second")] * (is_whole and self.tokenizer.is_fast)

    @property
    def _longest_question(self) -> int:
        return min(_LONGEST_QUESTION, self.builder.room(2) // 2)

    def _null_position(self, row: Row) -> int:
        """The token that stands for "not in this window": one that sees it all, as a decoder's first does not."""
        return 0 if row.starts[0] and row.ids[0] == self.tokenizer.cls_token_id else len(row.ids) - 1

    def features(self, examples: Sequence[Example]) -> list[Features]:
        items = []
        for example, own in zip(examples, self.windows(examples), strict=True):
            start, end = example.spans[0] if example.spans else (0, 0)
            covered = [
                [at for at, piece in enumerate(offsets) if piece[1] > start and piece[0] < end] for _, offsets in own
            ]
            whole = max(map(len, covered))
            for (row, _), inside in zip(own, covered, strict=True):
                ends = [row.starts[1] + inside[0], row.starts[1] + inside[-1]] if 0 < whole == len(inside) else None
                items.append(Features([row], ends or [self._null_position(row)] * 2))
        return items

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        from torch.nn import functional

        logits = scores.masked_fill(batch["attention_mask"][..., None] == 0, -math.inf)
        return functional.cross_entropy(logits, batch["targets"].long(), reduction="sum") / 2

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        return self._apply_threshold(self._best_spans(examples))

    def validate(self, examples: Sequence[Example]) -> Metrics:
        spans = self._best_spans(examples)
        if self.setup.threshold is not None:
            gold, predicted = gold_and_predicted(examples, spans)
            rows = zip(gold, predicted, metrics.are_english(gold, contexts_of(examples)), strict=True)
            gains = [
                metrics.match_answer(answers, text, english)[1] - metrics.match_answer(answers, "", english)[1]
                for answers, text, english in rows
            ]
            self.setup.threshold = best_threshold([span["no_answer_odds"] for span in spans], gains)
        return self.measure(examples, self._apply_threshold(spans))

    def _apply_threshold(self, spans: list[Prediction]) -> list[Prediction]:
        limit = np.inf if self.setup.threshold is None else self.setup.threshold
        none = dict.fromkeys(("start", "end", "probability")) | {"prediction": ""}
        return [span | none if span["no_answer_odds"] > limit else span for span in spans]

    def _best_spans(self, examples: Sequence[Example]) -> list[Prediction]:
        passages, spans = self.windows(examples), []
        scored = self.score_groups([[window.row for window in own] for own in passages])
        for example, own, scores in zip(examples, passages, scored, strict=True):
            pairs = list(zip(own, scores, strict=True))
            null_score = min(float(logits[self._null_position(window.row)].sum()) for window, logits in pairs)
            found = [self._best_in(window, logits) for window, logits in pairs if window.offsets]
            score, start, end, share = max(found, key=lambda span: span[0], default=(null_score, 0, 0, 0.0))
            text = example.texts[1][start:end]
            start += len(text) - len(text.lstrip())
            place = {"start": start, "end": start + len(text.strip()), "probability": round(share, 6)}
            spans.append({"prediction": text.strip(), **place, "no_answer_odds": null_score - score})
        return spans

    def _best_in(self, window: PassageWindow, logits: np.ndarray) -> tuple[float, int, int, float]:
        """The span's score, its characters, and its probability among the window's spans and "no answer"."""
        starts, ends = logits[window.row.starts[1] :][: len(window.offsets)].T
        extent = np.arange(len(ends)) - np.arange(len(starts))[:, None]
        sums = np.where((extent >= 0) & (extent < self.task.max_answer_length), starts[:, None] + ends, -np.inf)
        first, last = divmod(int(sums.argmax()), len(ends))
        null_start, null_end = logits[self._null_position(window.row)]
        total = np.logaddexp.reduce([null_start, *starts]) + np.logaddexp.reduce([null_end, *ends])
        score = float(sums[first, last])
        return score, window.offsets[first][0], window.offsets[last][1], math.exp(min(score - total, 0))


def best_threshold(odds: list[float], gains: list[float]) -> float:
    """The no-answer threshold with the highest F1, half-way between two of the `odds`."""
    levels, which = np.unique(odds, return_inverse=True)
    totals = np.concatenate([[0], np.bincount(which, gains).cumsum()])
    between = np.concatenate([levels[:1] - 1, (levels[:-1] + levels[1:]) / 2, levels[-1:] + 1])
    return float(between[totals.argmax()])


class QuestionAnswering(TextToTextTask):
    """The span of a passage that answers a question, if there is one."""

    model_class = QuestionAnsweringModel
    rates = ("exact_match", "f1")

    stride: Annotated[int, Field(ge=0)] = 128
    """The tokens that a window shares with the one before, up to half of it."""
    max_answer_length: Count = 30
    """The most tokens in an answer."""

    def example(self, record: TaskRow, layout: TaskFormat) -> Example:
        (question, passage), answers, spans = texts_of(record, layout, 2), answers_of(record, layout), []
        if answers and record.find("is_impossible") is True:
            raise record.location.error("the question is marked as impossible, and has an answer too")
        for text, given in answers:
            start = passage.find(text) if given is None else _offset(given)
            if start < 0 or passage[start : start + len(text)] != text:
                there = f"is not at offset {given}, where the passage has {passage[max(start, 0) :][: len(text)]!r:.60}"
                raise record.location.error(
                    f"the answer {text!r:.60} {'is not in the passage' if given is None else there}"
                )
            spans.append((start, start + len(text)))
        return Example([question, passage], [text for text, _ in answers], spans=spans)

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup) -> Metrics:
        return metrics.of_answers(*gold_and_predicted(examples, predictions), contexts_of(examples))

    def decisions(self, example: Example, prediction: Prediction, setup: Setup) -> list[Decision]:
        """An answer that has any word right is no error to look at."""
        gold, found = (example.label or [None])[0], prediction["prediction"] or None
        is_near = metrics.match_answer(example.label, found or "")[1] > 0
        return [Decision(gold, gold if is_near else found, prediction.get("probability") or 0)]

    def resamplers(
        self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup
    ) -> list[bootstrap.Resampler]:
        each = metrics.of_each_answer(*gold_and_predicted(examples, predictions), contexts_of(examples))
        return [bootstrap.means(each)]

    def default_metrics(self, layout: TaskFormat, setup: Setup) -> tuple[str, ...]:
        return ("f1",)

    def split_group(self, example: Example) -> tuple[str, ...]:
        return (example.texts[1],)

    def may_abstain(self, key: str, splits: Mapping[str, list[Example]]) -> bool:
        """Whether questions may have no answer. The test sets say so only where no other split can."""
        lacking = {name: any(not one.label for one in part) for name, part in splits.items()}
        if taught := [lacking[name] for name in ("train", "dev") if name in splits]:
            return any(taught)
        if len(set(lacking.values())) > 1:
            raise InputError(
                "only some of these sets have questions with no answer: make them two tasks", f"{key}.test"
            )
        return any(lacking.values())

    def to_text(self, example: Example) -> str:
        return (example.label or [""])[0]

    def typed_example(self, texts: list[str]) -> Example:
        self.expect(len(texts) == 2, "a question and then a passage")
        return Example(texts)

    def describe(self, prediction: Prediction) -> str:
        return prediction["prediction"] or "(no answer)"


def _offset(given: Any) -> int:
    """-1 for what is none. A spreadsheet or pandas may have made 7 into 7.0."""
    whole = re.fullmatch(r"(\d{1,12})(\.0*)?", str(given))
    return int(whole[1]) if whole else -1
