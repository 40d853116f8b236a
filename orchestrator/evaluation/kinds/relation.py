"""Relations and entity types, as ERNIE (Zhang et al. 2019) does them: marker tokens round each mention."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from orchestrator.errors import InputError
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.framing import Row
from orchestrator.evaluation.kinds.sequences import Classification

_MARKERS = {1: ("[ENT]",), 2: ("[HD]", "[TL]")}


class Relation(Classification):
    markers = (*_MARKERS[1], *_MARKERS[2])
    usual_metrics = ("f1",)

    def rows(self, examples: Sequence[Example]) -> list[list[Row]]:
        known = self.tokenizer.get_vocab()
        if missing := [marker for marker in _MARKERS[len(examples[0].spans)] if marker not in known]:
            raise InputError(f"the model has no marker token {missing[0]}: give the task a `train` file")
        return [[self._row(one, [known[marker] for marker in _MARKERS[len(one.spans)]])] for one in examples]

    def _row(self, example: Example, markers: list[int]) -> Row:
        (text,), cuts = example.texts, []
        for (start, end), marker in zip(example.spans, markers, strict=True):
            # The space before a word belongs to its first piece. Where two mentions touch, one closes first.
            cuts += [(start - (text[start - 1 : start] == " "), 1, marker), (end, 0, marker)]
        cuts.sort()
        edges = [0, *(place for place, _, _ in cuts), len(text)]
        ids, *parts = self.framer.pieces([text[start:end] for start, end in pairwise(edges)])
        marked = []
        for (_, _, marker), part in zip(cuts, parts, strict=True):
            marked.append(len(ids))
            ids += [marker, *part]
        # A text that is too long loses what is furthest from the markers.
        distances = np.abs(np.arange(len(ids))[:, None] - marked).min(1)
        kept = np.sort(distances.argsort(kind="stable")[: self.framer.room()])
        row = self.framer.frame([ids[index] for index in kept])
        row.is_cut = len(kept) < len(ids)
        return row
