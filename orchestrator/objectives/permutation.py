"""XLNet: some tokens are predicted in a random order, each from all others that come before it in that order.

XLNet carries its memory from one step to the next, which ties a row to the same row of the step before. Here an
example brings the text before it along, and the memory is computed from that without a gradient. So it is never
stale, and a checkpoint needs no state for it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from orchestrator.data.packing import Cut, Rows, frame
from orchestrator.data.sampling import mix
from orchestrator.models.architectures import matrix_weights
from orchestrator.objectives.base import Batch
from orchestrator.objectives.masked_lm import TokenSelection

if TYPE_CHECKING:
    from torch import Tensor

    from orchestrator.models.forward import Learner

_ORDER = 200  # Apart from the numbers that masking takes from the same keys.
_CONTEXT, _PADDING = 0, 1 << 40


class PermutationLM(TokenSelection):
    """XLNet's permutation language modelling (Yang et al. 2019)."""

    family = "permutation"

    memory_share: Annotated[float, Field(ge=0, le=4)] = 0.75
    """How much of the text before a sequence it remembers, as a share of its length."""

    def cut(self, sequence_length: int) -> Cut:
        memory = round(self.memory_share * sequence_length)
        return Cut(memory + sequence_length - 2, overlap=memory)

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        memory = self._memory_of(rows.tokens.shape[1])
        text = Rows(rows.tokens[:, memory:], rows.word_starts[:, memory:], (rows.lengths - memory).clip(0), rows.keys)
        tokens, word_starts, present = frame(text, self.vocabulary)
        is_target = self.select(tokens, word_starts, rows.keys)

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
        guess = round((width + 2) / (1 + self.memory_share))
        return next(cut.overlap for length in (guess, guess - 1, guess + 1) if (cut := self.cut(length)).width == width)

    def logits(self, learner: Learner, batch: Mapping[str, Tensor]) -> Tensor:
        import torch

        if "ranks" not in batch:
            return learner.model(**batch).logits.flatten(0, 1)
        ids, backbone, memory = batch["input_ids"], learner.model.transformer, None
        if (earlier := batch.get("memory_ids")) is not None:
            with torch.no_grad():
                memory = backbone(input_ids=earlier, token_type_ids=torch.zeros_like(earlier), use_mems=True).mems
        queries = backbone(
            input_ids=ids,
            token_type_ids=torch.zeros_like(ids),
            mems=memory,
            perm_mask=blocked(batch["ranks"]).to(backbone.dtype),
            target_mapping=torch.nn.functional.one_hot(batch["targets"], ids.shape[1]).to(backbone.dtype),
            use_mems=False,
        ).last_hidden_state
        return learner.model.lm_loss(queries.flatten(0, 1)[batch["positions"]])

    def active_weights(self, learner: Learner) -> float:
        further_passes = self.predicted_share + self.memory_share / 3
        return super().active_weights(learner) + further_passes * matrix_weights(learner.model.base_model)


def blocked(ranks: Tensor) -> Tensor:
    """Whether a position, the second index, may not see another, the third. The content stream adds the diagonal."""
    return (ranks[:, None, :] != _CONTEXT) & (
        (ranks[:, None, :] >= ranks[:, :, None]) | (ranks[:, None, :] == _PADDING)
    )
