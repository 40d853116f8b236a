"""From the `model` section to a transformers config and a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import transformers
import xxhash
from torch import nn
from transformers.initialization import no_init_weights

from orchestrator.config.model import ModelConfig
from orchestrator.config.section import did_you_mean
from orchestrator.errors import InputError
from orchestrator.models.architectures import ARCHITECTURES, SIZES
from orchestrator.tokenization.special import Vocabulary

# Read by configs on their way in, without being fields.
_UNDECLARED_KEYS = {"modernbert": ["global_attn_every_n_layers", "global_rope_theta", "local_rope_theta"]}


def transformers_config(settings: ModelConfig, vocabulary: Vocabulary, sequence_length: int) -> Any:
    architecture = ARCHITECTURES[settings.architecture]
    config_class = getattr(transformers, architecture.model_class).config_class
    shape = (SIZES | architecture.sizes)[settings.size]
    aliases = config_class.attribute_map
    known = [field.name for field in dataclasses.fields(config_class)]
    known += [*aliases, *_UNDECLARED_KEYS.get(settings.architecture, ()), "attn_implementation"]
    for key in settings.config:
        if key not in known:
            raise InputError(f"is no key of {config_class.__name__}; {did_you_mean(key, known)}", f"model.config.{key}")
    ours = {
        "vocab_size": vocabulary.size,
        "pad_token_id": vocabulary.pad,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "num_attention_heads": shape.heads,
        "max_position_embeddings": max(architecture.positions, sequence_length),
        "architectures": [architecture.model_class],
        **architecture.settings(shape, vocabulary),
        **(dict.fromkeys(architecture.dropouts, settings.dropout) if settings.dropout is not None else {}),
    }
    try:
        config = config_class(
            **{aliases.get(key, key): value for key, value in [*ours.items(), *settings.config.items()]}
        )
        skeleton(config)
    except Exception as error:  # transformers reports a wrong value with any kind of error.
        raise InputError(f"transformers cannot build this model: {error}", "model.config") from None
    for key, least in {"max_position_embeddings": sequence_length, "vocab_size": vocabulary.size}.items():
        if getattr(config, key) < least:
            raise InputError(f"{key} is {getattr(config, key)}, and training needs {least}", "model.config")
    return config


def empty_model(config: Any) -> Any:
    """A model whose weights are allocated but not yet filled."""
    with no_init_weights():
        model = getattr(transformers, config.architectures[0])(config)
    model.tie_weights()
    return model


def skeleton(config: Any) -> Any:
    """A model with shapes and no memory."""
    with torch.device("meta"):
        return empty_model(config)


class InitialWeights:
    """transformers' own initialisation, one module at a time, so that no process ever holds a whole model.

    A tensor depends on the seed and its module's name alone: every rank and every ZeRO stage draws the same one.
    """

    def __init__(self, config: Any, seed: int) -> None:
        self._model, self._seed = skeleton(config), seed

    def __call__(self, name: str) -> torch.Tensor:
        path, _, attribute = name.rpartition(".")
        module = self._model.get_submodule(path)
        placeholder = module.get_parameter(attribute)
        weight = nn.Parameter(torch.full(placeholder.shape, torch.nan, dtype=torch.float32, device="cpu"))
        setattr(module, attribute, weight)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(xxhash.xxh3_64_intdigest(name.encode(), self._seed))
            # Outer modules overrule inner ones, as GPT-2 does to scale its residual layers.
            for holder in self._holders(path):
                self._model._init_weights(holder)
        setattr(module, attribute, placeholder)
        assert not weight.isnan().any(), f"transformers does not initialise {name}"
        return weight.detach()

    def _holders(self, path: str) -> Iterator[nn.Module]:
        while path:
            yield self._model.get_submodule(path)
            path = path.rpartition(".")[0]
        yield self._model
