"""XLNet: some tokens are predicted in a random order, each from all others that come before it in that order.

XLNet carries its memory from one step to the next, which ties a row to the same row of the step before. Here an
example brings the text before it along, and the memory is computed from that without a gradient. So it is never
stale, and a checkpoint needs no state for it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.data.packing import Cut, Rows
from orchestrator.data.sampling import mix
from orchestrator.models.building import matrix_weights
from orchestrator.models.forward import summed_cross_entropy
from orchestrator.objectives.base import Batch
from orchestrator.objectives.masked_lm import MaskedLM

_ORDER = 200  # Apart from the numbers that masking takes from the same keys.
_CONTEXT, _PADDING = 0, 1 << 40


class Permutation(MaskedLM):
    def cut(self, sequence_length: int) -> Cut:
        memory = round(self.settings.memory_share * sequence_length)
        return Cut(memory + sequence_length - 2, overlap=memory)

    def learner(self, model: Any) -> nn.Module:
        return TwoStreamLoss(model)

    def active_weights(self, learner: Any) -> float:
        further_passes = self.predicted_share + self.settings.memory_share / 3
        return super().active_weights(learner) + further_passes * matrix_weights(learner.model.base_model)

    def reference_objective(self) -> Permutation:
        return self

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        memory = self._memory_of(rows.tokens.shape[1])
        text = Rows(rows.tokens[:, memory:], rows.word_starts[:, memory:], (rows.lengths - memory).clip(0), rows.keys)
        tokens, word_starts, present = self._frame(text)
        is_target = self._choose(tokens, word_starts, rows.keys)

        # A [SEP] takes part in the order without being predicted. [CLS] is context, so every target has some.
        draws = 1 + (mix(rows.keys[:, None], _ORDER, np.arange(tokens.shape[1])) >> np.uint64(32)).astype(np.int64)
        ranks = np.where(is_target | (tokens == self.vocabulary.sep), draws, _CONTEXT)
        counts = is_target.sum(1, keepdims=True)
        is_filled = np.arange(max(1, counts.max())) < counts
        targets = np.zeros(is_filled.shape, np.int64)
        targets[is_filled] = np.nonzero(is_target)[1]
        batch = {
            "input_ids": tokens,
            "ranks": np.where(present, ranks, _PADDING),
            "targets": targets,
            "positions": np.flatnonzero(is_filled),
            "labels": tokens[is_target],
        }
        return batch | {"memory_ids": rows.tokens[:, :memory].copy()} if memory else batch

    def _memory_of(self, width: int) -> int:
        """The inverse of `cut`."""
        guess = round((width + 2) / (1 + self.settings.memory_share))
        return next(cut.overlap for length in (guess, guess - 1, guess + 1) if (cut := self.cut(length)).width == width)


def blocked(ranks: Tensor) -> Tensor:
    """Whether a position, the second index, may not see another, the third. The content stream adds the diagonal."""
    return (ranks[:, None, :] != _CONTEXT) & (
        (ranks[:, None, :] >= ranks[:, :, None]) | (ranks[:, None, :] == _PADDING)
    )


class TwoStreamLoss(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # Its positions are computed in fp32 and pass through this, and with two streams nothing else casts them.
        model.transformer.dropout.register_forward_hook(lambda layer, given, output: output.to(model.dtype))

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if "labels" not in batch:
            return {"logits": self.model(**batch).logits.flatten(0, 1)}
        return {"tokens": summed_cross_entropy(self.logits(batch), batch["labels"])}

    def logits(self, batch: Mapping[str, Tensor]) -> Tensor:
        ids, backbone, memory = batch["input_ids"], self.model.transformer, None
        if (earlier := batch.get("memory_ids")) is not None:
            with torch.no_grad():
                memory = backbone(input_ids=earlier, token_type_ids=torch.zeros_like(earlier), use_mems=True).mems
        queries = backbone(
            input_ids=ids,
            token_type_ids=torch.zeros_like(ids),
            mems=memory,
            perm_mask=blocked(batch["ranks"]).to(backbone.dtype),
            target_mapping=nn.functional.one_hot(batch["targets"], ids.shape[1]).to(backbone.dtype),
            use_mems=False,
        ).last_hidden_state
        return self.model.lm_loss(queries.flatten(0, 1)[batch["positions"]])
