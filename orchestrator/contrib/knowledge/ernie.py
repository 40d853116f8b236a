"""ERNIE's objective: BERT's two losses, and telling which of a sequence's entities each mention stands for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from orchestrator.contrib.knowledge import KnowledgeObjective
from orchestrator.plugins import MaskedLM, mix

if TYPE_CHECKING:
    from torch import Tensor

    from orchestrator.plugins import Batch, Learner, Rows

_REPLACED_SHARE, _HIDDEN_SHARE = 0.05, 0.15
_FATE, _REPLACEMENT = 200, 201  # Apart from the numbers that masking and pairs take from the same keys.


class EntityPrediction(KnowledgeObjective, MaskedLM):
    """ERNIE's denoising entity auto-encoder (Zhang et al. 2019), beside BERT's losses."""

    def model_class(self) -> str:
        return "EntityBertForPreTraining"

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        batch = super().batch(rows, validation)
        if validation:  # The model then finds the mentions in the masked text, and no entity gives a token away.
            return batch
        entities, places = self.knowledge.mentions.longest(self.frame(rows)[0]), np.arange(batch["input_ids"].shape[1])
        fate = mix(rows.keys[:, None], _FATE, places) / 2**64
        others = 1 + (mix(rows.keys[:, None], _REPLACEMENT, places) % np.uint64(len(self.knowledge.entities))).astype(
            np.int64
        )
        shown = np.select([fate < _REPLACED_SHARE, fate < _REPLACED_SHARE + _HIDDEN_SHARE], [others, 0], entities)
        return batch | {"entity_ids": shown * (entities > 0), "entity_labels": entities}

    def label_counts(self, batch: Batch) -> dict[str, int]:
        return super().label_counts(batch) | {"entities": int(np.count_nonzero(batch["entity_labels"]))}

    def prepare(self, learner: Learner) -> None:
        from torch import nn

        super().prepare(learner)
        learner.entity_head = nn.Linear(learner.model.config.hidden_size, learner.model.config.entity_size)

    def loss(self, learner: Learner, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        import torch

        terms, output = self.loss_and_output(learner, batch)
        if (entities := batch.get("entity_labels")) is None:
            return terms
        is_linked = entities > 0
        same = entities[:, :, None] == entities[:, None, :]
        first = same.int().argmax(-1)
        # The candidates are the sequence's entities, each at its first mention.
        is_candidate = is_linked & (first == torch.arange(entities.shape[1], device=entities.device))
        vectors = learner.model.vectors(learner.model.knowledge.entities, entities)
        logits = (learner.entity_head(output.last_hidden_state) @ vectors.transpose(1, 2)).float()
        logits = logits.masked_fill(~is_candidate[:, None, :], -torch.inf)[is_linked]
        return terms | {"entities": torch.nn.functional.cross_entropy(logits, first[is_linked], reduction="sum")}
