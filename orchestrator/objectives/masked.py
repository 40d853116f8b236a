"""Masked language modelling on `[CLS] text [SEP]`, where the text is packed documents with [SEP] between them."""

from __future__ import annotations

import numpy as np

from orchestrator.objectives import masking
from orchestrator.objectives.base import Batch, Objective
from orchestrator.objectives.packing import Cut, Rows


class MaskedTokens(Objective):
    @property
    def predicted_share(self) -> float:
        return self.settings.mask_rate

    def cut(self, sequence_length: int) -> Cut:
        return Cut(sequence_length - 2)

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        ids, margins = self.vocabulary, ((0, 0), (1, 1))
        tokens = np.pad(rows.tokens, margins)
        present = np.arange(tokens.shape[1]) < rows.lengths[:, None] + 2
        tokens[:, 0] = ids.cls
        tokens[np.arange(len(tokens)), rows.lengths + 1] = ids.sep
        tokens[~present] = ids.pad

        unit_starts = np.pad(rows.word_starts, margins) if self.settings.unit == "word" else np.ones_like(present)
        chosen = masking.choose(~np.isin(tokens, ids.special), unit_starts, rows.keys, self.settings.mask_rate)
        shown = masking.hide(tokens, chosen, rows.keys, ids)
        # A token that was left as it is can be copied, which would flatter the validation loss.
        positions = np.flatnonzero(shown == ids.mask if validation else chosen)

        batch = {"input_ids": shown, "positions": positions, "labels": tokens.ravel()[positions]}
        if self.isolate:
            ends = tokens == ids.sep
            batch["documents"] = np.cumsum(ends, axis=1) - ends
        elif not present.all():
            batch["attention_mask"] = present
        return batch
