"""ELECTRA: a small generator fills in masked tokens, and the model learns to tell which tokens it replaced."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from orchestrator.data.packing import Rows
from orchestrator.data.sampling import mix
from orchestrator.models.architectures import matrix_weights
from orchestrator.objectives.base import Batch, is_text, text_tokens
from orchestrator.objectives.masked_lm import MaskingObjective

if TYPE_CHECKING:
    from torch import Tensor

    from orchestrator.models.forward import Learner

_HEAD_WIDTH = 64
_SAMPLE = 200  # Apart from the numbers that masking and pairs take from the same keys.


class ReplacedTokenDetection(MaskingObjective):
    """ELECTRA's replaced token detection (Clark et al. 2020)."""

    family = "replaced_tokens"
    default_weights = {"tokens": 1.0, "replaced": 50.0}

    generator_share: Annotated[float, Field(gt=0, le=1)] = 1 / 3
    """The generator's width as a share of the model's, rounded to heads of 64."""

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        batch = super().batch(rows, validation)
        if not validation:
            # From the row's own bits, so that the samples do not depend on how a batch is split over ranks.
            row, place = np.divmod(batch["positions"], batch["input_ids"].shape[1])
            batch["draws"] = (mix(rows.keys[row], _SAMPLE, place) / 2**64).astype(np.float32)
        return batch

    def label_counts(self, batch: Batch) -> dict[str, int]:
        return super().label_counts(batch) | {"replaced": text_tokens(batch)}

    def prepare(self, learner: Learner) -> None:
        from orchestrator.models.building import empty_model
        from orchestrator.models.forward import Predictor

        model = learner.model
        config = copy.deepcopy(model.config)
        config.num_attention_heads = max(1, round(config.hidden_size * self.generator_share / _HEAD_WIDTH))
        config.hidden_size = min(_HEAD_WIDTH * config.num_attention_heads, config.hidden_size)
        config.intermediate_size, config.architectures = 4 * config.hidden_size, ["ElectraForMaskedLM"]
        generator = empty_model(config)
        generator.electra.embeddings = model.electra.embeddings
        generator.generator_lm_head.weight = model.electra.embeddings.word_embeddings.weight
        learner.generator = predictor = Predictor(generator, learner.architecture)
        predictor.head = ("generator_predictions", "generator_lm_head")

    def loss(self, learner: Learner, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        import torch

        inputs = dict(batch)
        labels, draws = inputs.pop("labels"), inputs.pop("draws", None)
        hidden, _ = learner.generator.encode(**inputs)
        if draws is None:  # Validation, which scores the generator.
            return {"tokens": learner.generator.head_loss(hidden, labels)}

        def draw(logits: Tensor, rows: slice) -> None:
            samples[rows] = sample(logits, draws[rows])

        shown, positions, samples = inputs.pop("input_ids"), inputs.pop("positions"), torch.empty_like(labels)
        generated = learner.generator.head_loss(hidden, labels, draw)
        corrupted = shown.flatten().index_copy(0, positions, samples).view_as(shown)
        # A sample that happens to be the original counts as original.
        is_replaced = torch.zeros(shown.numel(), device=shown.device)
        is_replaced[positions] = (samples != labels).float()
        detected = learner.predict(inputs | {"input_ids": corrupted}).float()
        losses = torch.nn.functional.binary_cross_entropy_with_logits(detected, is_replaced, reduction="none")
        return {"tokens": generated, "replaced": (losses * is_text(batch).flatten()).sum()}

    def active_weights(self, learner: Learner) -> float:
        generator = learner.generator.model
        head = self.predicted_share * generator.generator_lm_head.weight.numel()
        return matrix_weights(learner.model) + matrix_weights(generator) + head


def sample(logits: Tensor, draws: Tensor) -> Tensor:
    """The id at which each row's cumulative probability passes its draw, which is uniform from 0 to 1."""
    import torch

    cumulative = logits.detach().float().softmax(-1).cumsum_(-1)
    chosen = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
    return chosen[:, 0].clamp_(max=logits.shape[1] - 1)
