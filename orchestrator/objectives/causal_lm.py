"""Next-token prediction on packed documents, with [SEP] between them."""

from __future__ import annotations

import numpy as np

from orchestrator.data.packing import Cut, Rows
from orchestrator.objectives.base import Batch, Objective


class CausalLM(Objective):
    """Causal language modelling, as in GPT."""

    family, pipeline, isolates_documents = "clm", "text-generation", True

    def cut(self, sequence_length: int) -> Cut:
        return Cut(sequence_length + 1, overlap=1)

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        shown, following = np.ascontiguousarray(rows.tokens[:, :-1]), rows.tokens[:, 1:]
        # Padding comes last, where causal attention never looks, so it needs no mask.
        labelled = np.arange(1, rows.tokens.shape[1]) < rows.lengths[:, None]
        batch = {"input_ids": shown, "labels": following[labelled]}
        if not labelled.all():
            batch["positions"] = np.flatnonzero(labelled)
        if self.isolate:
            batch["documents"] = np.cumsum(shown == self.vocabulary.sep, axis=1)  # [SEP] opens the next document.
        return batch
