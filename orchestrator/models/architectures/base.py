"""What an entry of the table says, and the sizes that all architectures share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.tokenization.text import Vocabulary

Keys = dict[str, Any]


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int


SIZES = {
    "tiny": Shape(2, 128, 2),
    "mini": Shape(4, 256, 4),
    "small": Shape(4, 512, 8),
    "base": Shape(12, 768, 12),
    "medium": Shape(24, 1024, 16),
    "large": Shape(24, 1024, 16),
    # ALBERT's.
    "xlarge": Shape(24, 2048, 32),
    "xxlarge": Shape(12, 4096, 64),
    # TinyBERT's.
    "14m": Shape(4, 312, 12),
    # GPT-2's largest.
    "1.5b": Shape(48, 1600, 25),
    # Brown et al. 2020, table 2.1. Its heads for 1.3B and its width for 13B do not divide, and are mended.
    "125m": Shape(12, 768, 12),
    "350m": Shape(24, 1024, 16),
    "760m": Shape(24, 1536, 16),
    "1.3b": Shape(24, 2048, 16),
    "2.7b": Shape(32, 2560, 32),
    "6.7b": Shape(32, 4096, 32),
    "13b": Shape(40, 5120, 40),
    "175b": Shape(96, 12288, 96),
    # Near T5's largest, which has shapes of its own for them.
    "3b": Shape(32, 2816, 22),
    "11b": Shape(36, 5120, 40),
    # Llama 2's.
    "7b": Shape(32, 4096, 32),
    "70b": Shape(80, 8192, 64),
}


class SentenceHead(NamedTuple):
    model_class: str
    module: str
    """It turns the pooler's output into two logits."""


@dataclass(frozen=True)
class Architecture:
    model_class: str
    model_type: str
    """Its name in a config.json."""
    dropouts: tuple[str, ...]
    """The config's keys for dropout rates."""
    positions: int | None
    """The published number of positions, which longer training sequences raise. None where they are relative."""
    head: tuple[str, ...]
    """The modules that turn a hidden state into logits, in order."""
    settings: Callable[[Shape, Vocabulary], Keys] = lambda shape, ids: {}
    """Keys for the transformers config, beyond the shape's and the vocabulary's size."""
    causal: bool = False
    sizes: Mapping[str, Shape] = field(default_factory=dict)
    """Where its published sizes differ from `SIZES`."""
    dependent: Callable[[Shape, int], Keys] = lambda shape, length: {}
    """Keys that must agree with the shape, as `model.config` has left it, and with the sequence length."""
    pointwise_from: str | None = None
    """A module of the last layer after which no position sees another, so that unpredicted ones can be dropped."""
    sentence_head: SentenceHead | None = None
    """transformers' own, where it has one."""
    counts_from_padding: bool = False
    """Whether positions start after the id of the padding token, as in fairseq."""
    shared_layers: str | None = None
    """The modules that serve several layers each."""
    chunk_lengths: tuple[str, ...] = ()
    """The config's keys for numbers that a training sequence's length must be a multiple of."""
    reversible: bool = False
    """Whether its backward pass works a layer's input out from its output, and so keeps no activations."""
    adapt: Callable[[Any], None] = lambda model: None
    """Makes a model fit for training, and changes nothing that is saved."""

    def first_position(self, config: Any) -> int:
        return config.pad_token_id + 1 if self.counts_from_padding else 0

    def longest_input(self, config: Any) -> int | None:
        return None if self.positions is None else config.max_position_embeddings - self.first_position(config)
