"""Builds the model to train: its transformers config, its modules and its initial weights."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import transformers
import xxhash
from torch import nn
from transformers import Conv1D, PreTrainedModel
from transformers.initialization import no_init_weights

from orchestrator.config.model import ModelConfig
from orchestrator.config.schema import Config
from orchestrator.config.training import TrainConfig
from orchestrator.data.shards import STATISTICS
from orchestrator.errors import InputError, did_you_mean
from orchestrator.models.architectures import SIZES, Architecture, Keys, Shape, architectures_by_type
from orchestrator.models.forward import Learner
from orchestrator.models.loading import ContinuedWeights, StoredModel, class_named, register_models
from orchestrator.steps.step import Result
from orchestrator.store.cache import view_tensors
from orchestrator.tokenization.text import Vocabulary

if TYPE_CHECKING:
    from orchestrator.objectives.base import Objective


@dataclasses.dataclass
class ModelSpec:
    """The model that an objective trains: its architecture, its transformers config and its initial weights."""

    objective: Objective
    config: Config
    architecture: Architecture
    vocabulary: Vocabulary
    models: Mapping[str, StoredModel]
    """The models from elsewhere that training reads, by the name of their step."""
    needs: Mapping[str, Result | None]
    """The results of the steps before training, by name. For `plan`, they may not exist yet."""

    @property
    def longest_sequence(self) -> int:
        return (self.config.train or TrainConfig()).longest_sequence

    @property
    def frozen_parameters(self) -> int:
        """Those of the objective's other models, such as a teacher, which every rank holds whole."""
        return sum(count_parameters(self.models[name].config) or 0 for name in self.objective.other_models())

    @cached_property
    def model_config(self) -> Any:
        start, train = self.models.get("pretrained"), self.config.train or TrainConfig()
        published, model_class = start.config if start else None, self.objective.model_class()
        config = transformers_config(self.config.model, self.vocabulary, self.longest_sequence, published, model_class)
        for key in self.architecture.chunk_lengths:
            for length in (train.sequence_length, *(phase.length_in(train) for phase in train.phases)):
                if length % getattr(config, key):
                    message = f"{length} is no multiple of model.config.{key}, which is {getattr(config, key)}"
                    raise InputError(message, "train.sequence_length")
        self.objective.configure(config)
        return config

    def learner(self) -> Learner:
        """The module to train. Its weights are allocated but not yet filled."""
        return Learner(empty_model(self.model_config), self.objective)

    def skeleton(self) -> Learner:
        """The learner, with shapes and no memory."""
        with torch.device("meta"):
            return self.learner()

    def initial_weights(self, note: Callable[[str], None]) -> Callable[[str], torch.Tensor]:
        """Gives the initial value of each of the learner's weights, by name."""
        learner = self.skeleton()
        drawn = InitialWeights(learner, self.config.seed)
        inherited: Callable[[str], torch.Tensor | None]
        if start := self.models.get("pretrained"):
            inherited = continued = ContinuedWeights(start, learner.model)
            if missing := continued.missing():
                note(f"{start.key} lacks {len(missing)} weights, which start at random: {', '.join(missing):.300}")
        else:
            inherited = {**self._output_bias(learner.model), **self.objective.inherited_weights(learner.model, note)}.get

        def initial(name: str) -> torch.Tensor:
            holder, _, inner = name.partition(".")
            found = inherited(inner) if holder == "model" else None
            return drawn(name) if found is None else found

        return initial

    def _output_bias(self, model: Any) -> dict[str, torch.Tensor]:
        """With it a new model starts at the unigram loss, and spends no steps on learning token frequencies."""
        if self.config.model.output_bias == "zero" or not (tokens := self.needs["tokens"]):
            return {}
        if (bias := getattr(model.get_output_embeddings(), "bias", None)) is None:
            raise InputError(f"{self.architecture.kind} has no bias in its output layer", "model.output_bias")
        seen = torch.tensor(view_tensors(tokens.files[STATISTICS].read())["counts"], dtype=torch.float64)
        counts = nn.functional.pad(seen, (0, len(bias) - len(seen))) + 1
        names = (name for name, weight in model.named_parameters(remove_duplicate=False) if weight is bias)
        return dict.fromkeys(names, (counts / counts.mean()).log().float())


class InitialWeights:
    """A tensor depends on the seed and its name alone: every rank and every ZeRO stage draws the same one."""

    def __init__(self, learner: Any, seed: int) -> None:
        """`learner` is a skeleton. What it holds beside its `.model` starts as that model's layers do."""
        self._learner, self._seed = learner, seed

    def __call__(self, name: str) -> torch.Tensor:
        path, _, attribute = name.rpartition(".")
        steps = path.split(".")
        holders = [self._learner.get_submodule(".".join(steps[: depth + 1])) for depth in range(len(steps))]
        owner = next((holder for holder in holders if isinstance(holder, PreTrainedModel)), self._learner.model)
        module = holders[-1]
        placeholder = module.get_parameter(attribute)
        weight = nn.Parameter(torch.full(placeholder.shape, torch.nan, dtype=torch.float32, device="cpu"))
        setattr(module, attribute, weight)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(
                xxhash.xxh3_64_intdigest(name.removeprefix("model.").encode(), self._seed)
            )
            # Outer modules overrule inner ones, as GPT-2 does to scale its residual layers.
            for holder in reversed(holders):
                owner._init_weights(holder)
            # GPT-1 and the Reformer leave these to their constructors.
            if weight.isnan().any() and (attribute == "bias" or isinstance(module, Conv1D)):
                nn.init.normal_(weight, std=0 if attribute == "bias" else owner.config.initializer_range)
        setattr(module, attribute, placeholder)
        assert not weight.isnan().any(), f"transformers does not initialise {name}"
        return weight.detach()


BUILDING = threading.RLock()
"""transformers swaps torch's initialisers for the whole process while it builds a model. Two threads that overlap, as
a sweep's do, would put back each other's, and every later model would start from uninitialised memory.
"""

_SHAPE_KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads")
# What a published config says of its file, or of a task that it was tuned for.
_NOT_INHERITED = ("_name_or_path", "dtype", "torch_dtype", "transformers_version", "model_type", "id2label", "label2id")


def architecture_of(settings: ModelConfig, published: Mapping[str, Any] | None) -> Architecture:
    """`published` is the config.json of `model.pretrained`."""
    if not published:
        return settings.chosen_architecture
    known = architectures_by_type()
    if (kind := published.get("model_type")) not in known:
        names = ", ".join(known)
        raise InputError(f"is a '{kind}' model, and those that can be trained are {names}", "model.pretrained")
    return known[kind]


def transformers_config(
    settings: ModelConfig,
    vocabulary: Vocabulary,
    sequence_length: int,
    published: Mapping[str, Any] | None = None,
    model_class: str | None = None,
) -> Any:
    """`published` is the config.json of `model.pretrained`, and `model_class` stands in for the architecture's."""
    architecture = architecture_of(settings, published)
    config_class = class_named(model_class or architecture.model_class).config_class
    aliases = config_class.attribute_map
    known = [field.name for field in dataclasses.fields(config_class)]
    known += [*_SHAPE_KEYS, *aliases, *architecture.undeclared_keys, "attn_implementation"]
    for key in settings.config:
        if key not in known:
            raise InputError(f"is no key of {config_class.__name__}; {did_you_mean(key, known)}", f"model.config.{key}")
    given = {aliases.get(key, key): value for key, value in settings.config.items()}
    try:
        if published:
            ours = {key: value for key, value in published.items() if key not in _NOT_INHERITED}
        else:
            shape = {**SIZES, **architecture.sizes}[settings.size]
            ours = _from_scratch(architecture, shape, vocabulary, sequence_length)
            final: list[Any] = [given.get(aliases.get(key, key), ours[key]) for key in _SHAPE_KEYS]
            ours |= architecture.derived(Shape(*final), sequence_length)
        ours["architectures"] = [model_class or architecture.model_class]
        if settings.dropout is not None:
            ours |= dict.fromkeys(architecture.dropouts, settings.dropout)
        config = config_class(**{aliases.get(key, key): value for key, value in ours.items()} | given)
        skeleton(config)
    except Exception as error:  # transformers reports a wrong value with any kind of error.
        raise InputError(f"transformers cannot build this model: {error}", "model.config") from None
    _check_room(config, architecture, vocabulary, sequence_length, "model.pretrained" if published else "model.config")
    return config


def _from_scratch(architecture: Architecture, shape: Shape, ids: Vocabulary, sequence_length: int) -> Keys:
    keys: Keys = {"vocab_size": ids.size, "pad_token_id": ids.pad, **dict(zip(_SHAPE_KEYS, shape, strict=True))}
    if architecture.positions:
        unused = architecture.first_position(ids.pad)
        keys["max_position_embeddings"] = max(architecture.positions, unused + sequence_length)
    return keys | architecture.defaults(shape, ids)


def _check_room(config: Any, architecture: Architecture, ids: Vocabulary, sequence_length: int, key: str) -> None:
    if (longest := architecture.longest_input(config)) is not None and longest < sequence_length:
        raise InputError(f"the model has {longest} positions, and training needs {sequence_length}", key)
    if config.vocab_size < ids.size:
        raise InputError(f"vocab_size is {config.vocab_size}, and training needs {ids.size}", key)


def empty_model(config: Any) -> Any:
    """A model whose weights are allocated but not yet filled."""
    with BUILDING, no_init_weights():
        model = class_named(config.architectures[0])(config)
    model.tie_weights()
    return model


def skeleton(config: Any) -> Any:
    """A model with shapes and no memory."""
    with torch.device("meta"):
        return empty_model(config)


def count_parameters(published: Mapping[str, Any]) -> int | None:
    """Of any transformers model, with the head that its config.json names. None for one that transformers lacks."""
    register_models()
    if published.get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    config = transformers.CONFIG_MAPPING[published["model_type"]].from_dict(dict(published))
    if config.architectures and hasattr(transformers, config.architectures[0]):
        return skeleton(config).num_parameters()
    with BUILDING, torch.device("meta"):
        return transformers.AutoModel.from_config(config).num_parameters()
