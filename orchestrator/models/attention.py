"""Attention within documents and windows, in memory that is linear in the length, and fast dropout for CPUs.

Padding, documents, windows and causality all leave a token one unbroken span of tokens to see. So a mask starts as each
token's first and last visible place, and takes the form that suits the kernel.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from orchestrator.models.architectures import is_untuned

LONGEST_DENSE = 1024
"""Up to this length, a value for each pair of tokens costs little."""
_QUERIES_AT_ONCE, _FLEX_BLOCK, _LEVELS = 512, 128, 1 << 16
MOST_ERROR = 0.02
"""bf16 has about 0.004, and a key that is wrongly seen or missed gives far more."""
_NAME = "sdpa_over_spans"

logger = logging.getLogger(__name__)


def use_own_attention(model: Any, device: torch.device) -> None:
    """Changes the kernels and how a CPU draws random numbers, and nothing else that the model computes or saves."""
    for module in model.modules() if device.type == "cpu" else ():
        if type(module) is nn.Dropout:
            module.__class__ = _Dropout
    # An untuned model may ask its attention for more than ours does, or go by the name of the implementation.
    if model.config._attn_implementation == "sdpa" and not is_untuned(model):
        AttentionInterface.register(_NAME, _attention)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.config._attn_implementation = _NAME


class Unpadded(NamedTuple):
    """The layers take a batch's tokens as one row without padding. Only attention sees them in their own rows."""

    present: Tensor
    """The tokens' places in the flattened batch."""
    ranks: Tensor
    """For each place of the batch, its token's in the one row. Padding repeats the token before it."""

    def joined(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1).index_select(0, self.present)[None]

    def in_rows(self, values: Tensor) -> Tensor:
        return values.squeeze(0).index_select(0, self.ranks.flatten()).unflatten(0, self.ranks.shape)


def takes_spans(model: Any) -> bool:
    return model.config._attn_implementation == _NAME


@cache
def has_flex(device: torch.device, head_width: int, dtype: torch.dtype) -> bool:
    """Its kernel is generated for each card and shape, so it must first agree with plain attention."""
    if device.type != "cuda":  # On a CPU it has no backward pass.
        return False
    try:
        with torch._dynamo.config.patch(suppress_errors=False):  # Or torch's unfused reference would pass for it.
            error = error_of(as_block_mask, device, head_width, dtype)
        if error < MOST_ERROR:
            return True
        fault = f"is off by {error:.2g}"
    except Exception as failure:  # It does not compile for every card and width.
        fault = f"fails with {failure!r:.200}"
    logger.warning("FlexAttention %s, so attention takes a slower kernel", fault)
    return False


def error_of(form: Callable[[Tensor], Any], device: torch.device, head_width: int, dtype: torch.dtype) -> float:
    """The largest relative error, in output and gradients, of attention under a mask that `form` makes of spans."""
    generator, module = torch.Generator().manual_seed(0), nn.Module()
    module.is_causal = False  # type: ignore[assignment]
    *inputs, upstream = torch.randn(4, 2, 2, 640, head_width, generator=generator).to(device, dtype)
    documents = torch.arange(640, device=device) // torch.tensor([[50], [400]], device=device)
    spans = narrowed(document_spans(documents), 300, 20)
    with torch.enable_grad():
        ours, plain = ([one.to(kind, copy=True).requires_grad_() for one in inputs] for kind in (dtype, torch.float64))
        found = _attention(module, ours[0], ours[1], ours[2], form(spans))[0].transpose(1, 2)
        expected = (plain[0] @ plain[1].mT / head_width**0.5 + as_bias(spans, torch.float64)).softmax(-1) @ plain[2]
        results = [
            [output.detach(), *torch.autograd.grad(output, given, upstream.to(output.dtype))]
            for output, given in ((found, ours), (expected, plain))
        ]
    return torch.stack([(one - other).norm() / other.norm() for one, other in zip(*results, strict=True)]).max().item()


def document_spans(documents: Tensor) -> Tensor:
    """For each token, the first and the last place of its run of equal `documents`."""
    places = torch.arange(documents.shape[1], device=documents.device, dtype=torch.int32)
    first = torch.where(documents != documents.roll(1, 1), places, 0).cummax(1).values
    last = torch.where(documents != documents.roll(-1, 1), places, len(places) - 1).flip(1).cummin(1).values.flip(1)
    return torch.stack([first, last], -1)


def narrowed(spans: Tensor, before: int, after: int) -> Tensor:
    """To at most so many tokens on either side."""
    places = torch.arange(spans.shape[1], device=spans.device, dtype=spans.dtype)
    return torch.stack([spans[..., 0].maximum(places - before), spans[..., 1].minimum(places + after)], -1)


def as_bias(spans: Tensor, dtype: torch.dtype, keys: range | None = None) -> Tensor:
    """What is added to the scores, for every attention that transformers has."""
    keys = keys or range(spans.shape[1])
    places = torch.arange(keys.start, keys.stop, device=spans.device)
    is_hidden = (places < spans[:, None, :, :1]) | (places > spans[:, None, :, 1:])
    return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, torch.finfo(dtype).min)


def as_block_mask(spans: Tensor) -> BlockMask:
    """For FlexAttention, which skips the blocks that are hidden and masks only those that are partly so."""
    rows, length, _ = spans.shape
    first, last = (ends.contiguous() for ends in spans.unbind(-1))
    whole = torch.cat([spans, spans[:, -1:].expand(-1, -length % _FLEX_BLOCK, -1)], 1).view(rows, 1, -1, _FLEX_BLOCK, 2)
    least, most = whole.aminmax(dim=3)
    starts = torch.arange(0, length, _FLEX_BLOCK, device=spans.device)
    stops = starts + _FLEX_BLOCK - 1
    is_full = (starts >= most[..., :1]) & (stops <= least[..., 1:])
    is_partial = (stops >= least[..., :1]) & (starts <= most[..., 1:]) & ~is_full

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        return blocks.sum(-1, dtype=torch.int32), blocks.int().argsort(dim=-1, descending=True, stable=True).int()

    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[row, query]) & (key <= last[row, query])

    blocks = (*listed(is_partial), *listed(is_full))
    mask = BlockMask.from_kv_blocks(*blocks, BLOCK_SIZE=_FLEX_BLOCK, mask_mod=is_visible, seq_lengths=(length, length))
    mask.ndim = 4  # type: ignore[attr-defined]  # GPT-2 asks.
    return mask


@cache
def _compiled_flex() -> Any:
    return torch.compile(flex_attention)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """The mask is one of transformers', a block mask, spans, or empty for none."""
    if unpadded := options.pop("unpadded", None):
        query, key, value = (unpadded.in_rows(states.transpose(1, 2)).transpose(1, 2) for states in (query, key, value))
        return unpadded.joined(_attention(module, query, key, value, attention_mask, **options)[0]), None
    if isinstance(attention_mask, BlockMask):
        flex = flex_attention if torch.compiler.is_compiling() else _compiled_flex()
        grouped = query.shape[1] != key.shape[1]
        output = flex(query, key, value, block_mask=attention_mask, scale=options.get("scaling"), enable_gqa=grouped)
        return output.transpose(1, 2).contiguous(), None
    if attention_mask is not None and not attention_mask.numel():
        attention_mask = None
    if attention_mask is not None and attention_mask.dtype == torch.int32:
        return _in_blocks(module, query, key, value, attention_mask[:, 0], options), None
    return _dense(module, query, key, value, attention_mask, options), None


def _in_blocks(module: Any, query: Tensor, key: Tensor, value: Tensor, spans: Tensor, options: Any) -> Tensor:
    """A few queries at a time. Their mask and scores are computed again in the backward pass, and so never kept."""

    def attend(queries: Tensor, keys: Tensor, values: Tensor, own_spans: Tensor, places: range) -> Tensor:
        return _dense(module, queries, keys, values, as_bias(own_spans, queries.dtype, places), options)

    length, outputs = query.shape[2], []
    reach = options.get("sliding_window") or length
    for start in range(0, length, _QUERIES_AT_ONCE):
        stop = min(start + _QUERIES_AT_ONCE, length)
        places = range(max(0, start - reach), stop if module.is_causal else min(length, stop + reach))
        near = (states[:, :, places.start : places.stop] for states in (key, value))
        block = (query[:, :, start:stop], *near, spans[:, start:stop], places)
        outputs.append(checkpoint(attend, *block, use_reentrant=False))
    return torch.cat(outputs, 1)


def _dense(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Any) -> Tensor:
    rate = options.get("dropout")
    # torch's fused kernel for CPUs has no dropout, and in bf16 its backward pass takes 2 to 4 times as long as this.
    is_slow = query.dtype == torch.bfloat16 and query.requires_grad and key.shape[2] <= LONGEST_DENSE
    if query.device.type != "cpu" or not (rate or is_slow):
        return sdpa_attention_forward(module, query, key, value, mask, **options)[0]
    if (groups := query.shape[1] // key.shape[1]) > 1:  # Several heads of queries share one of keys and values.
        key, value = (states.repeat_interleave(groups, dim=1) for states in (key, value))
    scores = (query * (options.get("scaling") or query.shape[-1] ** -0.5)) @ key.transpose(2, 3)
    if (position_bias := options.get("position_bias")) is not None:
        scores += position_bias
    if mask is None and module.is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores += mask if mask.is_floating_point() else torch.where(mask, 0, torch.finfo(scores.dtype).min)
    weights = scores.softmax(-1)
    return ((dropout(weights, rate) if rate else weights) @ value).transpose(1, 2).contiguous()


def dropout(values: Tensor, rate: float) -> Tensor:
    if torch.compiler.is_compiling():
        return nn.functional.dropout(values, rate)
    # Seeded from torch's generator, so that it replays when activations are computed again.
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(values.numel() // 4 + 1)
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    kept = bits.view(np.uint16)[: values.numel()] >= dropped
    scales = np.multiply(kept, np.float32(_LEVELS / (_LEVELS - dropped)), dtype=np.float32)
    return values * torch.from_numpy(scales).view(values.shape).to(values.dtype)


class _Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p else input
