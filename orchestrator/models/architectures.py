"""The architectures that `model.architecture` names. They are imported with the config, so torch is imported late."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from orchestrator import registry
from orchestrator.config.section import Component
from orchestrator.errors import did_you_mean

if TYPE_CHECKING:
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


class Architecture(Component):
    """How to build and run one of transformers' models. It has no fields: `model.config` holds its settings."""

    group = "architecture"
    model_class: ClassVar[str]
    """The name of a class of transformers, or of one that `register_model` was given."""
    model_type: ClassVar[str]
    """Its name in a config.json."""
    modeling: ClassVar[str | None] = None
    """The module that defines and registers the class, where transformers has none."""
    objective: ClassVar[str] = "mlm"
    """The default for `objective.kind`."""
    causal: ClassVar[bool] = False
    head: ClassVar[tuple[str, ...]] = ("lm_head",)
    """The modules that turn a hidden state into logits, in order. Nothing may follow the output layer in them.
    With none, the model's own forward pass runs.
    """
    has_output_bias: ClassVar[bool] = True
    """False where its output layer never has one, so that `model.output_bias` is refused with the config."""
    dropouts: ClassVar[tuple[str, ...]] = ("hidden_dropout_prob", "attention_probs_dropout_prob")
    """The config's keys for dropout rates."""
    positions: ClassVar[int | None] = 512
    """The published number of positions, which longer training sequences raise. None where they are relative."""
    counts_from_padding: ClassVar[bool] = False
    """Whether positions start after the id of the padding token, as in fairseq."""
    sizes: ClassVar[Mapping[str, Shape]] = {}
    """Where its published sizes differ from `SIZES`."""
    undeclared_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that its config class accepts without having a field for them."""
    pointwise_from: ClassVar[str | None] = None
    """A module of the last layer after which no position sees another, so that unpredicted ones can be dropped."""
    sentence_head: ClassVar[SentenceHead | None] = None
    """transformers' own, where it has one."""
    shared_layers: ClassVar[str | None] = None
    """The modules that serve several layers each."""
    chunk_lengths: ClassVar[tuple[str, ...]] = ()
    """The config's keys for numbers that the sequence length must be a multiple of."""
    reversible: ClassVar[bool] = False
    """Whether its backward pass recomputes a layer's input from its output, and so keeps no activations."""
    isolates_documents: ClassVar[bool] = True
    """Whether it takes the attention masks and position ids that `train.isolate_documents` needs."""
    unpads: ClassVar[bool] = False
    """Whether a batch may be one row without padding: it takes position ids, and only attention mixes tokens."""
    compiles: ClassVar[bool] = True
    """Whether each of its layers compiles into one graph, so that `train.compile: auto` gains by it."""
    gathers_by_layer: ClassVar[bool] = False
    """Whether ZeRO 3 may gather a layer as a whole, which compiling needs for one graph. The layer must run once in a
    pass, and return a tensor or a tuple that nothing changes in place. Otherwise its gradient can be lost in silence.
    """
    highest_zero_stage: ClassVar[tuple[int, str]] = (3, "")
    """With the reason, if it is below 3."""
    has_limits: ClassVar[bool] = False
    """Whether it can refuse a config that has no `model.config`. It is then built once before any work starts."""
    only_frozen: ClassVar[str | None] = None
    """Why it cannot be fine-tuned, if it cannot."""
    fixed_vocabulary: ClassVar[str | None] = None
    """Why a task cannot add tokens to it, if it cannot."""

    def shape_of(self, size: str) -> Shape:
        return {**SIZES, **self.sizes}[size]

    def defaults(self, shape: Shape, ids: Vocabulary) -> Keys:
        """Keys for the transformers config, beyond the shape and the vocabulary size."""
        return {}

    def derived(self, shape: Shape, length: int) -> Keys:
        """Keys that must agree with the shape, as `model.config` has left it, and with the sequence length."""
        return {}

    def adapt(self, model: Any) -> None:
        """Prepares a model for training, and changes nothing that is saved."""

    def first_position(self, pad_token_id: int) -> int:
        return pad_token_id + 1 if self.counts_from_padding else 0

    def longest_input(self, config: Any) -> int | None:
        if self.positions is None:
            return None
        return config.max_position_embeddings - self.first_position(config.pad_token_id)


def architectures_by_type() -> dict[str, Architecture]:
    """Those that have a class, by the `model_type` of a config.json. Ours win over installed ones of the same type."""
    found: dict[str, Architecture] = {}
    for name in registry.names("architecture"):
        architecture = registry.find("architecture", name)(kind=name)
        found.setdefault(architecture.model_type, architecture)
    return found


def is_untuned(model: Any) -> bool:
    """Whether it is one of transformers' own models that no architecture's class describes."""
    described = {architecture.model_type for architecture in registry.components("architecture").values()}
    return type(model).__module__.startswith("transformers.") and model.config.model_type not in described


def token_ids(ids: Vocabulary, causal: bool) -> Keys:
    """Every key by which a transformers config names a special token."""
    first = ids.sep if causal else ids.cls
    roles = {"pad": ids.pad, "unk": ids.unk, "mask": ids.mask, "bos": first, "eos": ids.sep}
    keys = {f"{role}_{ending}": number for role, number in roles.items() for ending in ("token_id", "index")}
    return keys | {"cls_token_id": ids.cls, "sep_token_id": ids.sep, "decoder_start_token_id": ids.pad}


def vocabulary_keys(config: Any) -> list[str]:
    """The keys that hold the vocabulary's size. Gemma 4 has a second table of tokens, for its layers."""
    others = [
        key for key, value in vars(config).items() if key.startswith("vocab_size_") and value == config.vocab_size
    ]
    return ["vocab_size", *others]


def matrix_weights(module: Any) -> int:
    """The weights that are multiplied with, and not looked up."""
    tables = {id(inner.weight) for inner in module.modules() if hasattr(inner, "num_embeddings")}
    return sum(weight.numel() for weight in module.parameters() if weight.dim() > 1 and id(weight) not in tables)


_AFTER_ATTENTION = "encoder.layer.{last}.attention.output"
_GELU = "gelu_pytorch_tanh"  # The same function as `gelu_new`, in one kernel where that takes eight.


def _encoder_ends(ids: Vocabulary) -> Keys:
    return {"bos_token_id": ids.cls, "eos_token_id": ids.sep}


class Bert(Architecture):
    """BERT (Devlin et al. 2019)."""

    model_class, model_type = "BertForMaskedLM", "bert"
    gathers_by_layer = unpads = True
    head = ("cls.predictions",)
    pointwise_from = _AFTER_ATTENTION
    sentence_head = SentenceHead("BertForPreTraining", "cls.seq_relationship")

    def defaults(self, shape: Shape, ids: Vocabulary) -> Keys:
        return {"intermediate_size": 4 * shape.width}


class Roberta(Architecture):
    """RoBERTa (Liu et al. 2019): BERT with no segment embeddings."""

    model_class, model_type = "RobertaForMaskedLM", "roberta"
    gathers_by_layer = unpads = True
    positions, counts_from_padding = 514, True
    pointwise_from = _AFTER_ATTENTION

    def defaults(self, shape: Shape, ids: Vocabulary) -> Keys:
        # As in the released models, which differ from the class's defaults.
        return {"type_vocab_size": 1, "layer_norm_eps": 1e-5, **_encoder_ends(ids)}

    def derived(self, shape: Shape, length: int) -> Keys:
        return {"intermediate_size": 4 * shape.width}


class Camembert(Roberta):
    """RoBERTa, under CamemBERT's classes."""

    model_class, model_type = "CamembertForMaskedLM", "camembert"


class XlmRoberta(Roberta):
    """RoBERTa, under XLM-R's classes."""

    model_class, model_type = "XLMRobertaForMaskedLM", "xlm-roberta"


class Albert(Architecture):
    """ALBERT (Lan et al. 2020): shared layers and factorised embeddings."""

    model_class, model_type = "AlbertForMaskedLM", "albert"
    head = ("predictions",)
    dropouts = (*Architecture.dropouts, "classifier_dropout_prob")
    sentence_head = SentenceHead("AlbertForPreTraining", "sop_classifier")
    shared_layers = "encoder.albert_layer_groups"

    def defaults(self, shape: Shape, ids: Vocabulary) -> Keys:
        return {"hidden_act": _GELU, **_encoder_ends(ids)}

    def derived(self, shape: Shape, length: int) -> Keys:
        return {"intermediate_size": 4 * shape.width}


class Flaubert(Architecture):
    """FlauBERT (Le et al. 2020), on XLM's layers."""

    model_class, model_type = "FlaubertWithLMHeadModel", "flaubert"
    head = ("pred_layer.proj",)
    dropouts = ("dropout", "attention_dropout")
    sizes = {"small": Shape(6, 512, 8)}
    isolates_documents = False

    def defaults(self, shape: Shape, ids: Vocabulary) -> Keys:
        specials = {"unk_index": ids.unk, "mask_index": ids.mask, "mask_token_id": ids.mask, **_encoder_ends(ids)}
        return {"embed_init_std": shape.width**-0.5, **specials}


class ModernBert(Architecture):
    """ModernBERT (Warner et al. 2024): rotary positions, gated layers, and local attention in most layers."""

    model_class, model_type = "ModernBertForMaskedLM", "modernbert"
    gathers_by_layer = unpads = True
    head = ("head", "decoder")
    dropouts = ("attention_dropout", "embedding_dropout", "mlp_dropout")
    positions = 8192
    sizes = {"base": Shape(22, 768, 12), "large": Shape(28, 1024, 16)}
    undeclared_keys = ("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta")

    def defaults(self, shape: Shape, ids: Vocabulary) -> Keys:
        # The published base and large are deep and narrow. Other sizes get BERT's parameter count in gated layers.
        inner = {(22, 768): 1152, (28, 1024): 2624}.get(shape[:2], 64 * round(shape.width * 8 / 3 / 64))
        return {"intermediate_size": inner, "cls_token_id": ids.cls, "sep_token_id": ids.sep, **_encoder_ends(ids)}


class DistilBert(Architecture):
    """DistilBERT (Sanh et al. 2019): BERT with half the layers, and no pooler or segment embeddings."""

    model_class, model_type = "DistilBertForMaskedLM", "distilbert"
    gathers_by_layer = unpads = True
    head = ("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector")
    dropouts = ("dropout", "attention_dropout")
    sizes = {"base": Shape(6, 768, 12), "large": Shape(12, 1024, 16)}

    def derived(self, shape: Shape, length: int) -> Keys:
        return {"hidden_dim": 4 * shape.width}


class Electra(Architecture):
    """ELECTRA's discriminator (Clark et al. 2020)."""

    model_class, model_type = "ElectraForPreTraining", "electra"
    gathers_by_layer = True
    objective = "replaced_tokens"
    head, has_output_bias = ("discriminator_predictions",), False
    sizes = {"small": Shape(12, 256, 4)}
    pointwise_from = _AFTER_ATTENTION

    def derived(self, shape: Shape, length: int) -> Keys:
        embedding_size = shape.width if shape.width > 256 else min(shape.width, 128)
        return {"intermediate_size": 4 * shape.width, "embedding_size": embedding_size}


class Decoder(Architecture):
    """The base of the architectures in which a token sees only those before it."""

    objective, causal, has_output_bias = "clm", True, False
    dropouts: ClassVar[tuple[str, ...]] = ("resid_pdrop", "embd_pdrop", "attn_pdrop")

    def defaults(self, shape: Shape, ids: Vocabulary) -> Keys:
        return {"bos_token_id": ids.sep, "eos_token_id": ids.sep}


class Gpt1(Decoder):
    """GPT (Radford et al. 2018)."""

    model_class, model_type = "OpenAIGPTLMHeadModel", "openai-gpt"
    isolates_documents = False

    def adapt(self, model: Any) -> None:
        """Its causal mask is a buffer of floats, which DeepSpeed leaves in fp32 when it casts the weights."""

        def cast(backbone: Any, given: Any) -> None:
            for block in backbone.h:
                block.attn.bias = block.attn.bias.to(backbone.dtype)

        model.base_model.register_forward_pre_hook(cast)


class Gpt2(Decoder):
    """GPT-2 (Radford et al. 2019)."""

    model_class, model_type = "GPT2LMHeadModel", "gpt2"
    gathers_by_layer = True
    positions = 1024
    sizes = {"large": Shape(36, 1280, 20), "xlarge": Shape(48, 1600, 25)}

    def defaults(self, shape: Shape, ids: Vocabulary) -> Keys:
        return super().defaults(shape, ids) | {"activation_function": _GELU}


class Gpt3(Gpt2):
    """GPT-3 (Brown et al. 2020), as GPT-Neo: dense and banded attention in turn."""

    model_class, model_type = "GPTNeoForCausalLM", "gpt_neo"
    dropouts = ("resid_dropout", "embed_dropout", "attention_dropout")
    positions = 2048
    sizes = {}

    def derived(self, shape: Shape, length: int) -> Keys:
        return {"attention_types": [[["global", "local"], shape.layers // 2], [["global"], shape.layers % 2]]}


class Llama(Decoder):
    """Llama 2 (Touvron et al. 2023)."""

    model_class, model_type = "LlamaForCausalLM", "llama"
    gathers_by_layer = True
    dropouts = ("attention_dropout",)
    positions = 4096

    def defaults(self, shape: Shape, ids: Vocabulary) -> Keys:
        # The padding token's embedding never learns, and a pretrained tokenizer may pad with its end of text.
        padding = None if ids.pad == ids.sep else ids.pad
        return super().defaults(shape, ids) | {"rms_norm_eps": 1e-5, "pad_token_id": padding}

    def derived(self, shape: Shape, length: int) -> Keys:
        if shape == (80, 8192, 64):  # The one published size with grouped queries, and wider layers to make up for it.
            return {"intermediate_size": 28672, "num_key_value_heads": 8}
        multiple = 256 if shape.width >= 1024 else 32
        return {"intermediate_size": multiple * -(-shape.width * 8 // (3 * multiple))}


_LONGEST_CHUNK, _SHORTEST_CHUNK, _MOST_BUCKETS = 64, 8, 128


class Reformer(Decoder):
    """The Reformer (Kitaev et al. 2020): local and hashed attention in turn, in reversible layers."""

    model_class, model_type = "ReformerModelWithLMHead", "reformer"
    dropouts = ("hidden_dropout_prob", "local_attention_probs_dropout_prob", "lsh_attention_probs_dropout_prob")
    sizes = {"base": Shape(12, 1024, 8)}
    chunk_lengths = ("local_attn_chunk_length", "lsh_attn_chunk_length")
    reversible, has_limits, isolates_documents, compiles = True, True, False, False
    has_output_bias = True
    highest_zero_stage = (0, "its reversible layers run a backward pass of their own, inside the one that ZeRO follows")
    only_frozen = "a Reformer trains only on sequences of its one full length"

    def defaults(self, shape: Shape, ids: Vocabulary) -> Keys:
        # Axial positions fit one sequence length only.
        return super().defaults(shape, ids) | {"is_decoder": True, "axial_pos_embds": False}

    def derived(self, shape: Shape, length: int) -> Keys:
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

    def adapt(self, model: Any) -> None:
        """transformers seeds each layer from the system's entropy, so that no run could be repeated or resumed."""
        import torch

        def seed(layer: Any, name: str) -> None:
            setattr(layer, name, int(torch.randint(1 << 62, ())))
            torch.manual_seed(getattr(layer, name))

        for layer in model.base_model.encoder.layers:
            layer._init_attention_seed = partial(seed, layer, "attention_seed")
            layer._init_feed_forward_seed = partial(seed, layer, "feed_forward_seed")


class T5(Architecture):
    """T5's encoder and decoder (Raffel et al. 2020)."""

    model_class, model_type = "T5ForConditionalGeneration", "t5"
    gathers_by_layer = True
    objective = "span_corruption"
    dropouts = ("dropout_rate",)
    positions = None
    sizes = {"small": Shape(6, 512, 8), "3b": Shape(24, 1024, 32), "11b": Shape(24, 1024, 128)}
    has_limits, isolates_documents, has_output_bias = True, False, False

    def defaults(self, shape: Shape, ids: Vocabulary) -> Keys:
        return {"eos_token_id": ids.sep, "decoder_start_token_id": ids.pad}

    def derived(self, shape: Shape, length: int) -> Keys:
        # The two largest keep their width, and grow in their heads and their feed-forward layers.
        largest = {(24, 1024, 32): (128, 16384), (24, 1024, 128): (128, 65536)}
        head, inner = largest.get(shape, (shape.width // shape.heads, 4 * shape.width))
        return {"d_kv": head, "d_ff": inner}


class XLNet(Architecture):
    """XLNet (Yang et al. 2019): Transformer-XL with two-stream attention."""

    model_class, model_type = "XLNetLMHeadModel", "xlnet"
    gathers_by_layer = True
    objective = "permutation"
    head = ("lm_loss",)
    dropouts = ("dropout",)
    positions = None
    isolates_documents = False

    def defaults(self, shape: Shape, ids: Vocabulary) -> Keys:
        # Our tokenizers put [CLS] first, and XLNet's own last.
        return {**_encoder_ends(ids), "summary_type": "first", "mem_len": None}

    def derived(self, shape: Shape, length: int) -> Keys:
        return {"d_inner": 4 * shape.width}

    def adapt(self, model: Any) -> None:
        """Its positions are computed in fp32 and pass through dropout, and with two streams nothing else casts them."""
        model.transformer.dropout.register_forward_hook(lambda layer, given, output: output.to(model.dtype))


_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "d_head", "kv_channels", "query_pre_attn_scalar")
_KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads")
_WIDTHS = re.compile(
    r"(\w*embedding_size|embedding_dim|word_embed_proj_dim|\w*intermediate_size\w*|ffn_\w*(dim|size)|d_ff|d_inner|dff)"
)


class Untuned(Architecture):
    """One of transformers' model types that has no class here. All that is known of it comes from its config class."""

    head, has_limits, compiles = (), True, False
    usual: ClassVar[Any]
    """Its transformers config with every default."""

    def defaults(self, shape: Shape, ids: Vocabulary) -> Keys:
        keys = self._among_its_keys(token_ids(ids, self.causal) | {"is_decoder": self.causal})
        keys |= dict.fromkeys(vocabulary_keys(self.usual), ids.size)
        # The padding token's embedding never learns, and a pretrained tokenizer may pad with its end of text.
        return keys | ({"pad_token_id": None} if self.causal and ids.pad == ids.sep else {})

    def derived(self, shape: Shape, length: int) -> Keys:
        """Every head has keys and values of its own, and the other widths keep their proportion to the model's."""
        usual, head = self.usual, shape.width // shape.heads
        keys: Keys = dict.fromkeys(_KEY_VALUE_HEADS, shape.heads) | dict.fromkeys(_HEAD_WIDTHS, head)
        for field in dataclasses.fields(usual):
            value = vars(usual).get(field.name)
            if _WIDTHS.fullmatch(field.name) and isinstance(field.default, int) and isinstance(value, int):
                scaled = shape.width * value / usual.hidden_size
                keys[field.name] = shape.width if scaled == shape.width else 32 * math.ceil(scaled / 32)
        if rotated := getattr(usual, "rotary_dim", None):
            keys["rotary_dim"] = 2 * math.ceil(head * rotated * usual.num_attention_heads / usual.hidden_size / 2)
        return self._among_its_keys(keys)

    def first_position(self, pad_token_id: int) -> int:
        skipped = _padding_of_positions(self.model_class, pad_token_id)
        return 0 if skipped is None else skipped + 1

    def _among_its_keys(self, keys: Keys) -> Keys:
        own = {field.name for field in dataclasses.fields(self.usual)}
        return {key: value for key, value in keys.items() if self.usual.attribute_map.get(key, key) in own}


@cache
def _padding_of_positions(model_class: str, pad_token_id: int | None) -> int | None:
    """No config says whether positions start after the padding token's id, but their table does."""
    from orchestrator.models.building import skeleton
    from orchestrator.models.loading import class_named

    config = class_named(model_class).config_class()
    if pad_token_id is None or "ForMaskedLM" not in model_class:
        return None
    config.update({"architectures": [model_class], "pad_token_id": pad_token_id, "vocab_size": pad_token_id + 8})
    config.max_position_embeddings = pad_token_id + 8
    table = getattr(getattr(skeleton(config).base_model, "embeddings", None), "position_embeddings", None)
    return getattr(table, "padding_idx", None)


def of_model_type(name: object) -> type[Architecture]:
    """The class for one of transformers' model types. Raises ValueError for one that cannot be trained."""
    if isinstance(name, str) and (tuned := architectures_by_type().get(name)):
        return type(tuned)
    return _untuned(name if isinstance(name, str) else "")


@cache
def _untuned(model_type: str) -> type[Architecture]:
    from transformers import CONFIG_MAPPING
    from transformers.models.auto import modeling_auto

    masked, causal = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if model_type not in CONFIG_MAPPING:
        hint = did_you_mean(model_type, [*registry.names("architecture"), *masked, *causal])
        hint = hint if hint.startswith("did") else did_you_mean(model_type, registry.names("architecture"))
        raise ValueError(f"{model_type!r:.60} is not known, here or as a model type of transformers; {hint}")
    if model_type not in masked and model_type not in causal:
        raise ValueError(f"'{model_type}' has neither a masked nor a causal language-model head in transformers")
    try:
        usual = CONFIG_MAPPING[model_type]()
    except Exception as error:  # Each config class fails in its own way.
        raise ValueError(f"transformers has no default config for '{model_type}': {error!s:.200}") from None
    if usual.is_encoder_decoder:
        raise ValueError(f"'{model_type}' is an encoder-decoder, and of those only t5 can be trained")
    if (text := usual.get_text_config()) is not usual:
        raise ValueError(f"'{model_type}' is made of several models; its text model is '{text.model_type}'")
    values = {field.name: vars(usual).get(field.name) for field in dataclasses.fields(usual)}
    positions, is_causal = getattr(usual, "max_position_embeddings", None), model_type not in masked
    facts = {
        "model_type": model_type,
        "model_class": (causal if is_causal else masked)[model_type],
        "objective": "clm" if is_causal else "mlm",
        "causal": is_causal,
        "dropouts": tuple(
            key for key in values if re.search("dropout|pdrop", key) and type(values[key]) in (int, float)
        ),
        "positions": positions if positions and positions > 0 else None,
        "usual": usual,
    }
    annotations = dict.fromkeys(facts, ClassVar[Any])
    return type(model_type, (Untuned,), {"__module__": __name__, "__annotations__": annotations, **facts})
