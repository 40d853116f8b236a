"""Architectures that come with an objective or a way of training of their own."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from orchestrator.models.architectures.base import Architecture, Keys, Shape
from orchestrator.models.architectures.encoders import AFTER_ATTENTION, DROPOUTS
from orchestrator.tokenization.text import Vocabulary

_LONGEST_CHUNK, _SHORTEST_CHUNK, _MOST_BUCKETS = 64, 8, 128


def _electra(shape: Shape, length: int) -> Keys:
    return {
        "intermediate_size": 4 * shape.width,
        "embedding_size": shape.width if shape.width > 256 else min(shape.width, 128),
    }


def _t5(shape: Shape, length: int) -> Keys:
    # The two largest keep their width, and grow in their heads and their feed-forward layers.
    head, inner = {(24, 1024, 32): (128, 16384), (24, 1024, 128): (128, 65536)}.get(
        shape, (shape.width // shape.heads, 4 * shape.width)
    )
    return {"d_kv": head, "d_ff": inner}


def _xlnet(shape: Shape, ids: Vocabulary) -> Keys:
    # Our tokenizers put [CLS] first, and XLNet's own last.
    return {"bos_token_id": ids.cls, "eos_token_id": ids.sep, "summary_type": "first", "mem_len": None}


def _reformer(shape: Shape, length: int) -> Keys:
    """A sequence is at least four chunks where it can be, since within one chunk attention is not hashed at all."""
    chunk = min(_LONGEST_CHUNK, max(_SHORTEST_CHUNK, math.gcd(length // 4, _LONGEST_CHUNK)))
    bits = max(2 * length // chunk, 2).bit_length() - 1
    return {
        "attn_layers": ["lsh" if layer % 2 else "local" for layer in range(shape.layers)],
        "attention_head_size": shape.width // shape.heads,
        "feed_forward_size": 4 * shape.width,
        "local_attn_chunk_length": chunk,
        "lsh_attn_chunk_length": chunk,
        "num_buckets": 2**bits if 2**bits <= _MOST_BUCKETS else [2 ** (bits // 2), 2 ** (bits - bits // 2)],
    }


def _elmo(shape: Shape, length: int) -> Keys:
    filters = [max(1, shape.width // share) for share in (32, 32, 16, 8, 4, 2, 1)]
    return {"cell_size": 4 * shape.width, "filters": filters}


def _seed_reversible_layers(model: Any) -> None:
    """transformers seeds each of them from the system's entropy, so that no run could be repeated or resumed alike."""

    def seed(layer: Any, name: str) -> None:
        setattr(layer, name, int(torch.randint(1 << 62, ())))
        torch.manual_seed(getattr(layer, name))

    for layer in model.base_model.encoder.layers:
        layer._init_attention_seed = partial(seed, layer, "attention_seed")
        layer._init_feed_forward_seed = partial(seed, layer, "feed_forward_seed")


OTHERS = {
    "electra": Architecture(
        model_class="ElectraForPreTraining",
        model_type="electra",
        dependent=_electra,
        dropouts=DROPOUTS,
        positions=512,
        head=("discriminator_predictions",),
        sizes={"small": Shape(12, 256, 4)},
        pointwise_from=AFTER_ATTENTION,
    ),
    "distilbert": Architecture(
        model_class="DistilBertForMaskedLM",
        model_type="distilbert",
        dependent=lambda shape, length: {"hidden_dim": 4 * shape.width},
        dropouts=("dropout", "attention_dropout"),
        positions=512,
        head=("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"),
        sizes={"base": Shape(6, 768, 12), "large": Shape(12, 1024, 16)},
    ),
    "t5": Architecture(
        model_class="T5ForConditionalGeneration",
        model_type="t5",
        settings=lambda shape, ids: {"eos_token_id": ids.sep, "decoder_start_token_id": ids.pad},
        dependent=_t5,
        dropouts=("dropout_rate",),
        positions=None,
        head=("lm_head",),
        sizes={"small": Shape(6, 512, 8), "3b": Shape(24, 1024, 32), "11b": Shape(24, 1024, 128)},
    ),
    "xlnet": Architecture(
        model_class="XLNetLMHeadModel",
        model_type="xlnet",
        settings=_xlnet,
        dependent=lambda shape, length: {"d_inner": 4 * shape.width},
        dropouts=("dropout",),
        positions=None,
        head=("lm_loss",),
    ),
    "elmo": Architecture(
        model_class="ElmoModel",
        model_type="elmo",
        dependent=_elmo,
        dropouts=("dropout",),
        positions=None,
        head=(),
        sizes={"base": Shape(2, 1024, 1), "large": Shape(2, 2048, 1)},
    ),
    "reformer": Architecture(
        model_class="ReformerModelWithLMHead",
        model_type="reformer",
        # Axial positions fit one length of sequence only.
        settings=lambda shape, ids: {
            "is_decoder": True,
            "axial_pos_embds": False,
            "bos_token_id": ids.sep,
            "eos_token_id": ids.sep,
        },
        dependent=_reformer,
        dropouts=("hidden_dropout_prob", "local_attention_probs_dropout_prob", "lsh_attention_probs_dropout_prob"),
        positions=512,
        head=("lm_head",),
        causal=True,
        sizes={"base": Shape(12, 1024, 8)},
        chunk_lengths=("local_attn_chunk_length", "lsh_attn_chunk_length"),
        reversible=True,
        adapt=_seed_reversible_layers,
    ),
}
