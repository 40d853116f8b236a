"""Keeps a model that has diverged from being scored as if it were sound."""

from __future__ import annotations

import torch
from torch import Tensor

from orchestrator.errors import InputError

_MOST_GROWTH = 3
_RECOVERED_BELOW = 0.1


def require_finite(scores: Tensor) -> None:
    """NaN would pass for the first label. A score of minus infinity only rules an answer out."""
    if not (scores < torch.inf).all():
        raise InputError(
            "the model's scores are not finite, so its training has diverged. Lower that training's `learning_rate`"
        )


class LossWatch:
    """Sums the task's loss beside that of all-zero scores, which is a blind guess on the very same batches."""

    def __init__(self, lessons: int, batch_size: int) -> None:
        self._lessons, self._first_batch, self._seen = lessons, min(batch_size, lessons), 0
        self._sums: dict[int, Tensor] = {}
        """By epoch. Epoch 0 is the first batch, before any step."""

    def add(self, loss: Tensor, blind_loss: Tensor, lessons: int) -> None:
        both = torch.stack([loss.detach(), blind_loss]).double()
        both = torch.where(both.isfinite().all(), both, 0)  # The loop skips such a step, and counts it.
        for epoch in [self._seen // self._lessons + 1, *[0] * (self._seen < self._first_batch)]:
            self._sums[epoch] = self._sums.get(epoch, 0) + both
        self._seen += lessons

    def check(self, kept_epoch: int) -> None:
        """After a blow-up the loss often falls back to a blind guess's, with all that the model knew gone."""
        first, *ratios = (float(self._sums[at][0] / (self._sums[at][1] + 1e-30)) for at in range(kept_epoch + 1))
        if (worst := max(ratios)) > _MOST_GROWTH * max(first, 1) and ratios[-1] >= _RECOVERED_BELOW:
            raise InputError(
                f"the fine-tuning diverged: in epoch {ratios.index(worst) + 1} its loss was {worst:.3g} times that of "
                "a blind guess. Lower the task's `learning_rate`"
            )
