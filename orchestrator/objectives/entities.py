"""ERNIE's objective: BERT's two losses, and telling which of a sequence's entities each mention stands for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.data.packing import Rows
from orchestrator.data.sampling import mix
from orchestrator.models.architectures.base import Architecture
from orchestrator.objectives.base import Batch
from orchestrator.objectives.knowing import KnowingObjective
from orchestrator.objectives.masked_lm import MaskedLM, SentenceLoss

_REPLACED_SHARE, _HIDDEN_SHARE = 0.05, 0.15
_FATE, _REPLACEMENT = 200, 201  # Apart from the numbers that masking and pairs take from the same keys.


class Entities(KnowingObjective, MaskedLM):
    model_class = "EntityBertForPreTraining"

    def learner(self, model: Any) -> nn.Module:
        # The entities need every position up to the last layer's end.
        return EntityLoss(self.knowing(model), replace(self.architecture, pointwise_from=None))

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        batch = super().batch(rows, validation)
        if validation:  # The model then finds the mentions in the masked text, and no entity gives a token away.
            return batch
        entities, places = self.knowledge.mentions.longest(self._frame(rows)[0]), np.arange(batch["input_ids"].shape[1])
        fate = mix(rows.keys[:, None], _FATE, places) / 2**64
        others = 1 + (mix(rows.keys[:, None], _REPLACEMENT, places) % np.uint64(len(self.knowledge.entities))).astype(
            np.int64
        )
        shown = np.select([fate < _REPLACED_SHARE, fate < _REPLACED_SHARE + _HIDDEN_SHARE], [others, 0], entities)
        return batch | {"entity_ids": shown * (entities > 0), "entity_labels": entities}

    def label_counts(self, batch: Batch) -> dict[str, int]:
        return super().label_counts(batch) | {"entities": int(np.count_nonzero(batch["entity_labels"]))}


class EntityLoss(SentenceLoss):
    def __init__(self, model: Any, architecture: Architecture) -> None:
        super().__init__(model, architecture)
        self.entity_head = nn.Linear(model.config.hidden_size, model.config.entity_size)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:  # type: ignore[override]
        inputs = dict(batch)
        if (entities := inputs.pop("entity_labels", None)) is None:
            return super().forward(inputs)
        terms, output = self.losses(inputs)
        is_linked = entities > 0
        same = entities[:, :, None] == entities[:, None, :]
        first = same.int().argmax(-1)
        # The candidates are the sequence's entities, each at its first mention.
        is_candidate = is_linked & (first == torch.arange(entities.shape[1], device=entities.device))
        vectors = self.model.vectors(self.model.knowledge.entities, entities)
        logits = (self.entity_head(output.last_hidden_state) @ vectors.transpose(1, 2)).float()
        logits = logits.masked_fill(~is_candidate[:, None, :], -torch.inf)[is_linked]
        return terms | {"entities": nn.functional.cross_entropy(logits, first[is_linked], reduction="sum")}
