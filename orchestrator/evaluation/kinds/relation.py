"""Relations and entity types, as ERNIE (Zhang et al. 2019) does them: marker tokens round each mention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from orchestrator.errors import InputError
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.encoding import Row
from orchestrator.evaluation.kinds.sequences import Classification
from orchestrator.evaluation.kinds.supervised import Call

_MARKERS = {1: ("[ENT]",), 2: ("[HD]", "[TL]")}


class Relation(Classification):
    markers = (*_MARKERS[1], *_MARKERS[2])
    usual_metrics = ("f1",)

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

    def tokenizer_settings(self) -> dict[str, Any]:
        return super().tokenizer_settings() | {"split_special_tokens": False}

    def _row(self, ids: list[int], markers: list[int]) -> Row:
        marked = np.flatnonzero(np.isin(ids, markers))
        # A text that is too long loses what is furthest from the markers.
        distances = np.abs(np.arange(len(ids))[:, None] - marked).min(1)
        kept = np.sort(distances.argsort(kind="stable")[: self.framer.room()])
        row = self.framer.frame([ids[index] for index in kept])
        row.is_cut = len(kept) < len(ids)
        return row
