"""Extractive question answering, as BERT does SQuAD: a start and an end in windows over the passage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from orchestrator.evaluation import metrics
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.encoding import Row, windows
from orchestrator.evaluation.kinds.base import Prediction, contexts_of, sides
from orchestrator.evaluation.kinds.supervised import Call, Lesson, Supervised
from orchestrator.evaluation.models import Head

_LONGEST_QUESTION = 64


class Window(NamedTuple):
    row: Row
    offsets: list[tuple[int, int]]
    """Of the passage's pieces in the row, in characters."""


class QuestionAnswering(Supervised):
    head: Head = "QuestionAnswering"
    outputs = ("start", "end")
    usual_metrics = ("f1",)
    usual_length = usual_length_untrained = 384

    def windows(self, examples: Sequence[Example]) -> list[list[Window]]:
        room, encode, found = self.framer.room(2), lru_cache(64)(self.framer.pieces_with_offsets), []
        for example, whole in zip(
            examples, self.framer.pieces([one.texts[0].strip() for one in examples]), strict=True
        ):
            question, (pieces, offsets) = whole[: self._longest_question], encode(example.texts[1])
            parts = (
                slice(part.start, part.stop) for part in windows(len(pieces), room - len(question), self.task.stride)
            )
            found.append([Window(self.framer.frame(question, pieces[part]), offsets[part]) for part in parts])
        return found

    def calls(self, example: Example) -> list[Call]:
        question, row = example.texts[0].strip(), self.windows([example])[0][0].row
        is_whole = len(self.framer.pieces([question])[0]) <= self._longest_question
        return [Call(row, question, example.texts[1], "only_second")] * (is_whole and self.tokenizer.is_fast)

    @property
    def _longest_question(self) -> int:
        return min(_LONGEST_QUESTION, self.framer.room(2) // 2)

    def _nowhere(self, row: Row) -> int:
        """The token that stands for "not in this window": one that sees it all, as a decoder's first does not."""
        return 0 if row.starts[0] and row.ids[0] == self.tokenizer.cls_token_id else len(row.ids) - 1

    def lessons(self, examples: Sequence[Example]) -> list[Lesson]:
        lessons = []
        for example, own in zip(examples, self.windows(examples), strict=True):
            start, end = example.spans[0] if example.spans else (0, 0)
            covered = [
                [at for at, piece in enumerate(offsets) if piece[1] > start and piece[0] < end] for _, offsets in own
            ]
            whole = max(map(len, covered))
            for (row, _), inside in zip(own, covered, strict=True):
                ends = [row.starts[1] + inside[0], row.starts[1] + inside[-1]] if 0 < whole == len(inside) else None
                lessons.append(Lesson([row], ends or [self._nowhere(row)] * 2))
        return lessons

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        logits = scores.masked_fill(batch["attention_mask"][..., None] == 0, -torch.inf)
        return functional.cross_entropy(logits, batch["targets"].long(), reduction="sum") / 2

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        return self._apply_threshold(self._best_spans(examples))

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> metrics.Metrics:
        return metrics.of_answers(*sides(examples, predictions), contexts_of(examples))

    def develop(self, examples: Sequence[Example]) -> metrics.Metrics:
        spans = self._best_spans(examples)
        if self.setup.threshold is not None:
            right, given = sides(examples, spans)
            gains = [
                metrics.match_answer(answers, text, english)[1] - metrics.match_answer(answers, "", english)[1]
                for answers, text, english in zip(
                    right, given, metrics.are_english(right, contexts_of(examples)), strict=True
                )
            ]
            self.setup.threshold = best_threshold([span["no_answer_odds"] for span in spans], gains)
        return self.measure(examples, self._apply_threshold(spans))

    def _apply_threshold(self, spans: list[Prediction]) -> list[Prediction]:
        limit = np.inf if self.setup.threshold is None else self.setup.threshold
        return [span | {"prediction": "", "start": None} if span["no_answer_odds"] > limit else span for span in spans]

    def _best_spans(self, examples: Sequence[Example]) -> list[Prediction]:
        passages, spans = self.windows(examples), []
        scored = self.score_groups([[window.row for window in own] for own in passages])
        for example, own, scores in zip(examples, passages, scored, strict=True):
            pairs = list(zip(own, scores, strict=True))
            nowhere = min(float(logits[self._nowhere(window.row)].sum()) for window, logits in pairs)
            found = [self._best_in(window, logits) for window, logits in pairs if window.offsets]
            score, start, end = max(found, key=lambda span: span[0], default=(nowhere, 0, 0))
            text = example.texts[1][start:end]
            start += len(text) - len(text.lstrip())
            spans.append({"prediction": text.strip(), "start": start, "no_answer_odds": nowhere - score})
        return spans

    def _best_in(self, window: Window, logits: np.ndarray) -> tuple[float, int, int]:
        starts, ends = logits[window.row.starts[1] :][: len(window.offsets)].T
        extent = np.arange(len(ends)) - np.arange(len(starts))[:, None]
        sums = np.where((extent >= 0) & (extent < self.task.max_answer_length), starts[:, None] + ends, -np.inf)
        first, last = divmod(int(sums.argmax()), len(ends))
        return float(sums[first, last]), window.offsets[first][0], window.offsets[last][1]


def best_threshold(odds: list[float], gains: list[float]) -> float:
    """Answering where the odds of no answer are at most this gains the most. It lies half-way between two of them."""
    levels, which = np.unique(odds, return_inverse=True)
    totals = np.concatenate([[0], np.bincount(which, gains).cumsum()])
    between = np.concatenate([levels[:1] - 1, (levels[:-1] + levels[1:]) / 2, levels[-1:] + 1])
    return float(between[totals.argmax()])
