"""Dropout for CPUs, where torch draws its random numbers one at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_LEVELS = 1 << 16
_ATTENTION = "sdpa_with_cpu_dropout"


def dropout(values: Tensor, rate: float) -> Tensor:
    # Seeded from torch's generator, so that it replays when activations are computed again.
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(values.numel() // 4 + 1)
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    kept = bits.view(np.uint16)[: values.numel()] >= dropped
    scales = np.multiply(kept, np.float32(_LEVELS / (_LEVELS - dropped)), dtype=np.float32)
    return values * torch.from_numpy(scales).view(values.shape).to(values.dtype)


class _Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p else input


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    rate = options.get("dropout")
    if not rate:  # Only then does torch have a fused kernel for CPUs.
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if (groups := query.shape[1] // key.shape[1]) > 1:  # Several heads of queries share one of keys and values.
        key, value = (states.repeat_interleave(groups, dim=1) for states in (key, value))
    scores = (query * (options.get("scaling") or query.shape[-1] ** -0.5)) @ key.transpose(2, 3)
    if (position_bias := options.get("position_bias")) is not None:
        scores += position_bias
    if attention_mask is None and module.is_causal:
        attention_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attention_mask is not None:
        is_bias = attention_mask.is_floating_point()
        scores += attention_mask if is_bias else torch.where(attention_mask, 0, torch.finfo(scores.dtype).min)
    return (dropout(scores.softmax(-1), rate) @ value).transpose(1, 2).contiguous(), None


def speed_up_dropout(model: Any) -> None:
    """Changes how the random numbers are drawn, and nothing else that the model computes or saves."""
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = _Dropout
    if model.config._attn_implementation == "sdpa":
        AttentionInterface.register(_ATTENTION, _attention)
        AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
        model.config._attn_implementation = _ATTENTION
