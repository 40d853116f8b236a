"""Cross-entropy in the logits' own memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class _CrossEntropyInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        work = logits.detach().float()
        work -= work.amax(1, keepdim=True)
        chosen = work.gather(1, labels[:, None])
        sums = work.exp_().sum(1, keepdim=True)
        context.saved = (work, sums, labels, logits.dtype)
        return (sums.log() - chosen).sum()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor, None]:
        (work, sums, labels, dtype), context.saved = context.saved, None
        work *= scale / sums
        work[torch.arange(len(labels), device=labels.device), labels] -= scale
        return work.to(dtype), None


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Overwrites `logits`. They are a step's largest tensor, and torch's own loss makes three more of that size."""
    return _CrossEntropyInPlace.apply(logits, labels)
