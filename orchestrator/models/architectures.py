"""The table of architectures. Adding one takes an entry here and its name in `config/model.py`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.tokenization.special import Vocabulary


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int


SIZES = {
    "tiny": Shape(2, 128, 2),
    "mini": Shape(4, 256, 4),
    "small": Shape(4, 512, 8),
    "base": Shape(12, 768, 12),
    "large": Shape(24, 1024, 16),
    # Brown et al. 2020, table 2.1. Its heads for 1.3B and its width for 13B do not divide, and are mended.
    "350m": Shape(24, 1024, 16),
    "760m": Shape(24, 1536, 16),
    "1.3b": Shape(24, 2048, 16),
    "2.7b": Shape(32, 2560, 32),
    "6.7b": Shape(32, 4096, 32),
    "13b": Shape(40, 5120, 40),
    "175b": Shape(96, 12288, 96),
}


@dataclass(frozen=True)
class Architecture:
    model_class: str
    settings: Callable[[Shape, Vocabulary], dict[str, Any]]
    """Keys for the transformers config, beyond the shape's and the vocabulary's size."""
    dropouts: tuple[str, ...]
    """The config's keys for dropout rates."""
    positions: int
    """The published number of positions. Longer training sequences raise it."""
    head: tuple[str, ...]
    """The modules that turn a hidden state into logits, in order."""
    causal: bool = False
    sizes: dict[str, Shape] = field(default_factory=dict)
    """Where its published sizes differ from `SIZES`."""
    pointwise_from: str | None = None
    """A module of the last layer after which no position sees another, so that unpredicted ones can be dropped."""


def _modernbert(shape: Shape, ids: Vocabulary) -> dict[str, Any]:
    # The published base and large are deep and narrow. Other sizes get BERT's parameter count in their gated layers.
    inner = {(22, 768): 1152, (28, 1024): 2624}.get(shape[:2], 64 * round(shape.width * 8 / 3 / 64))
    specials = {"bos_token_id": ids.cls, "cls_token_id": ids.cls, "eos_token_id": ids.sep, "sep_token_id": ids.sep}
    return {"intermediate_size": inner, **specials}


ARCHITECTURES = {
    "bert": Architecture(
        model_class="BertForMaskedLM",
        settings=lambda shape, ids: {"intermediate_size": 4 * shape.width},
        dropouts=("hidden_dropout_prob", "attention_probs_dropout_prob"),
        positions=512,
        head=("cls",),
        pointwise_from="bert.encoder.layer.{last}.attention.output",
    ),
    "modernbert": Architecture(
        model_class="ModernBertForMaskedLM",
        settings=_modernbert,
        dropouts=("attention_dropout", "embedding_dropout", "mlp_dropout"),
        positions=8192,
        head=("head", "decoder"),
        sizes={"base": Shape(22, 768, 12), "large": Shape(28, 1024, 16)},
    ),
    "gpt2": Architecture(
        model_class="GPT2LMHeadModel",
        # The same function as GPT-2's `gelu_new`, in one kernel where that takes eight.
        settings=lambda shape, ids: {
            "bos_token_id": ids.sep,
            "eos_token_id": ids.sep,
            "activation_function": "gelu_pytorch_tanh",
        },
        dropouts=("resid_pdrop", "embd_pdrop", "attn_pdrop"),
        positions=1024,
        head=("lm_head",),
        causal=True,
        sizes={"large": Shape(36, 1280, 20)},
    ),
}
