"""Activation checkpointing, also for the older models that transformers does not offer it for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel


def models_in(module: nn.Module) -> Iterator[Any]:
    """The outermost transformers models."""
    for child in module.children():
        yield from [child] if isinstance(child, PreTrainedModel) else models_in(child)


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else layers_of(child)


def recompute_activations(model: Any) -> None:
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return
    for layer in layers_of(model):
        layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    keywords.pop("cache", None)  # FlauBERT fills one even in training, and would fill it twice.
    return checkpoint(forward, *arguments, use_reentrant=False, **keywords)
