"""ELECTRA: a small generator fills in masked tokens, and the model learns to tell which tokens it replaced."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.data.packing import Rows
from orchestrator.data.sampling import mix
from orchestrator.models.architectures.base import Architecture
from orchestrator.models.building import empty_model, matrix_weights
from orchestrator.models.forward import Predictor, summed_cross_entropy
from orchestrator.objectives.base import Batch, is_text, text_tokens
from orchestrator.objectives.masked_lm import MaskedLM

_HEAD_WIDTH = 64
_SAMPLE = 200  # Apart from the numbers that masking and pairs take from the same keys.


class ReplacedTokens(MaskedLM):
    def learner(self, model: Any) -> nn.Module:
        return DetectionLoss(model, self.architecture, self.settings.generator_share, self.weights)

    def active_weights(self, learner: Any) -> float:
        generator = learner.generator.model
        head = self.predicted_share * generator.generator_lm_head.weight.numel()
        return matrix_weights(learner.model) + matrix_weights(generator) + head

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        batch = super().batch(rows, validation)
        if not validation:
            # From the row's own bits, so that the samples do not depend on how a batch is split over ranks.
            row, place = np.divmod(batch["positions"], batch["input_ids"].shape[1])
            batch["draws"] = (mix(rows.keys[row], _SAMPLE, place) / 2**64).astype(np.float32)
        return batch

    def label_counts(self, batch: Batch) -> dict[str, int]:
        return super().label_counts(batch) | {"replaced": text_tokens(batch)}


class DetectionLoss(Predictor):
    def __init__(self, model: Any, architecture: Architecture, share: float, weights: Mapping[str, float]) -> None:
        super().__init__(model, architecture)
        self._weights = weights
        config = copy.deepcopy(model.config)
        config.num_attention_heads = max(1, round(config.hidden_size * share / _HEAD_WIDTH))
        config.hidden_size = min(_HEAD_WIDTH * config.num_attention_heads, config.hidden_size)
        config.intermediate_size, config.architectures = 4 * config.hidden_size, ["ElectraForMaskedLM"]
        generator = empty_model(config)
        generator.electra.embeddings = model.electra.embeddings
        generator.generator_lm_head.weight = model.electra.embeddings.word_embeddings.weight
        self.generator = Predictor(
            generator, replace(architecture, head=("generator_predictions", "generator_lm_head"))
        )

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:  # type: ignore[override]
        inputs = dict(batch)
        labels, draws = inputs.pop("labels", None), inputs.pop("draws", None)
        if labels is None:
            return {"logits": super().forward(**inputs)}
        logits = self.generator(**inputs)
        if draws is None:  # Validation, which scores the generator.
            return {"tokens": summed_cross_entropy(logits, labels)}

        shown, positions = inputs.pop("input_ids"), inputs.pop("positions")
        samples = sample(logits, draws)
        corrupted = shown.flatten().index_copy(0, positions, samples).view_as(shown)
        # A sample that happens to be the original counts as original.
        is_replaced = torch.zeros(shown.numel(), device=shown.device).index_copy(
            0, positions, (samples != labels).float()
        )
        losses = nn.functional.binary_cross_entropy_with_logits(
            super().forward(corrupted, **inputs).float(), is_replaced, reduction="none"
        )
        return {
            "tokens": self._weights["tokens"] * summed_cross_entropy(logits, labels),
            "replaced": self._weights["replaced"] * (losses * is_text(batch).flatten()).sum(),
        }


@torch.no_grad()
def sample(logits: Tensor, draws: Tensor) -> Tensor:
    """The id at which each row's cumulative probability passes its draw, which is uniform from 0 to 1."""
    cumulative = logits.float().softmax(-1).cumsum_(-1)
    chosen = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
    return chosen[:, 0].clamp_(max=logits.shape[1] - 1)
