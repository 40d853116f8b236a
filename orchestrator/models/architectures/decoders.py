"""The GPTs and their relatives, in which a token sees only those before it."""

from __future__ import annotations

from typing import Any

from orchestrator.models.architectures.base import Architecture, Keys, Shape
from orchestrator.tokenization.text import Vocabulary

# The same function as GPT-2's `gelu_new`, in one kernel where that takes eight.
_GELU = {"activation_function": "gelu_pytorch_tanh"}
_DROPOUTS = ("resid_pdrop", "embd_pdrop", "attn_pdrop")


def _ends(shape: Shape, ids: Vocabulary) -> Keys:
    return {"bos_token_id": ids.sep, "eos_token_id": ids.sep}


def _alternating(shape: Shape, length: int) -> Keys:
    return {"attention_types": [[["global", "local"], shape.layers // 2], [["global"], shape.layers % 2]]}


def _llama(shape: Shape, length: int) -> Keys:
    if shape == (80, 8192, 64):  # The one published size with grouped queries, and wider layers to make up for them.
        return {"intermediate_size": 28672, "num_key_value_heads": 8}
    multiple = 256 if shape.width >= 1024 else 32
    return {"intermediate_size": multiple * -(-shape.width * 8 // (3 * multiple))}


def _mask_in_own_precision(model: Any) -> None:
    """GPT-1's causal mask is a buffer of floats, which DeepSpeed leaves in fp32 when it casts the weights."""
    for block in model.base_model.h:
        block.attn.register_forward_pre_hook(lambda layer, given: setattr(layer, "bias", layer.bias.to(given[0].dtype)))


DECODERS = {
    "gpt1": Architecture(
        model_class="OpenAIGPTLMHeadModel",
        model_type="openai-gpt",
        settings=_ends,
        dropouts=_DROPOUTS,
        positions=512,
        head=("lm_head",),
        causal=True,
        adapt=_mask_in_own_precision,
    ),
    "gpt2": Architecture(
        model_class="GPT2LMHeadModel",
        model_type="gpt2",
        settings=lambda shape, ids: _ends(shape, ids) | _GELU,
        dropouts=_DROPOUTS,
        positions=1024,
        head=("lm_head",),
        causal=True,
        sizes={"large": Shape(36, 1280, 20), "xlarge": Shape(48, 1600, 25)},
    ),
    "gpt3": Architecture(
        model_class="GPTNeoForCausalLM",
        model_type="gpt_neo",
        settings=lambda shape, ids: _ends(shape, ids) | _GELU,
        dependent=_alternating,
        dropouts=("resid_dropout", "embed_dropout", "attention_dropout"),
        positions=2048,
        head=("lm_head",),
        causal=True,
    ),
    "llama": Architecture(
        model_class="LlamaForCausalLM",
        model_type="llama",
        # The padding token's embedding never learns, and a pretrained tokenizer may pad with its end of text.
        settings=lambda shape, ids: {
            "rms_norm_eps": 1e-5,
            "pad_token_id": None if ids.pad == ids.sep else ids.pad,
            **_ends(shape, ids),
        },
        dependent=_llama,
        dropouts=("attention_dropout",),
        positions=4096,
        head=("lm_head",),
        causal=True,
    ),
}
