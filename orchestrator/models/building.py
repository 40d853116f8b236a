"""Builds the model to train: its transformers config, its modules and its initial weights."""

from __future__ import annotations

import copy
import dataclasses
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import transformers
import xxhash
from safetensors.torch import save_file
from torch import nn
from transformers import Conv1D, PreTrainedModel
from transformers.initialization import no_init_weights

from orchestrator.config.model import ModelConfig
from orchestrator.config.schema import Config
from orchestrator.config.training import Phase, TrainConfig
from orchestrator.data.shards import token_counts
from orchestrator.errors import InputError, did_you_mean
from orchestrator.models.architectures import (
    Architecture,
    Keys,
    Shape,
    Untuned,
    architectures_by_type,
    is_untuned,
    of_model_type,
)
from orchestrator.models.forward import Learner, Predictor, has_segments
from orchestrator.models.loading import ContinuedWeights, StoredModel, class_named, load_export, register_models
from orchestrator.models.losses import summed_cross_entropy
from orchestrator.steps.step import Result
from orchestrator.tokenization.conversion import files_for_model, keeping_class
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
        """As it is at the end of training."""
        return self.config_after((self.config.train or TrainConfig()).phases)

    def config_after(self, phases: Sequence[Phase]) -> Any:
        config = self._first_config
        for theta in filter(None, (phase.rope_theta for phase in phases)):
            config = copy.deepcopy(config)
            parameters = getattr(config, "rope_parameters", None) or {}
            if "rope_theta" not in (parameters := parameters.get("full_attention", parameters)):
                raise InputError(f"has a rope_theta, and {config.model_type} has no rotary positions", "train.phases")
            parameters["rope_theta"] = theta
        return config

    @cached_property
    def _first_config(self) -> Any:
        start, train = self.models.get("pretrained"), self.config.train or TrainConfig()
        published, model_class = start.config if start else None, self.objective.model_class()
        config = transformers_config(self.config.model, self.vocabulary, self.longest_sequence, published, model_class)
        for key in self.architecture.chunk_lengths:
            for length in (train.sequence_length, *(phase.length_in(train) for phase in train.phases)):
                if length % getattr(config, key):
                    message = f"{length} is no multiple of model.config.{key}, which is {getattr(config, key)}"
                    raise InputError(message, "train.sequence_length")
        self.objective.configure(config)
        if self.config.model.output_bias != "zero" and not start and not output_bias_names(skeleton(config)):
            raise InputError(f"this {config.model_type} has no bias in its output layer", "model.output_bias")
        if isinstance(self.architecture, Untuned):
            if not hasattr(config, "num_attention_heads"):  # Mamba has none, and the estimate of memory asks.
                config.num_attention_heads = 1
            if not self.needs.get("tokens"):  # Once there are tokens, the checks before any work have passed.
                try_out(config, self.architecture, self.config.model, self.objective.isolate)
        return config

    def tokenizer_files(self) -> dict[str, bytes]:
        """As the model ships them."""
        config, tokenizer, moved = self.model_config, self.needs["tokenizer"], self.needs.get("embeddings")
        assert tokenizer
        longest = self.architecture.longest_input(config) or self.longest_sequence
        segments = has_segments(config) and (
            self.objective.reads_pairs or bool(moved and moved.summary.get("segments"))
        )
        files = {name: file.read() for name, file in tokenizer.files.items()}
        files = files_for_model(files, self.architecture.causal, longest, segments)
        return keeping_class(files, config.model_type) if isinstance(self.architecture, Untuned) else files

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
            inherited = {
                **self._output_bias(learner.model),
                **self.objective.inherited_weights(learner.model, note),
            }.get

        def initial(name: str) -> torch.Tensor:
            holder, _, inner = name.partition(".")
            found = inherited(inner) if holder == "model" else None
            return drawn(name) if found is None else found

        return initial

    def _output_bias(self, model: Any) -> dict[str, torch.Tensor]:
        """With it a new model starts at the unigram loss, and spends no steps on learning token frequencies."""
        if self.config.model.output_bias == "zero" or not (tokens := self.needs["tokens"]):
            return {}
        seen = torch.tensor(token_counts(tokens), dtype=torch.float64)
        counts = nn.functional.pad(seen, (0, model.config.vocab_size - len(seen)), value=1)
        return dict.fromkeys(output_bias_names(model), (counts / counts.mean()).log().float())


def set_rotary_positions(model: nn.Module, config: Any) -> None:
    """Gives a model the frequencies of another config."""
    for module in model.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            for name, frequencies in type(module)(config).named_buffers():
                module.get_buffer(name).copy_(frequencies)


def output_bias_names(model: Any) -> list[str]:
    bias = getattr(model.get_output_embeddings(), "bias", None)
    if bias is None or len(bias) != model.config.vocab_size:
        return []
    return [name for name, weight in model.named_parameters(remove_duplicate=False) if weight is bias]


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
    kind = published.get("model_type")
    try:
        return architectures_by_type().get(str(kind)) or of_model_type(kind)(kind=kind)
    except ValueError as error:
        raise InputError(f"cannot be trained: {error}", "model.pretrained") from None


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
            shape = architecture.shape_of(settings.size)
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
    if is_untuned(model):
        _hold_constants(model)
    return model


def _hold_constants(model: nn.Module) -> None:
    """Checkpoints hold only weights that learn, so saved constants, such as a router's bias, become such weights.

    They get no gradient. Matrices are left out, since they would decay.
    """
    for name, value in model.state_dict(keep_vars=True).items():
        if not value.requires_grad and value.is_floating_point() and value.dim() < 2:
            path, _, attribute = name.rpartition(".")
            weight = nn.Parameter(value.data)
            weight.register_hook(lambda gradient: None if gradient is None else torch.zeros_like(gradient))
            setattr(model.get_submodule(path), attribute, weight)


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


_MOST_PARAMETERS_TO_TRY, _MOST_LAYERS_TO_TRY, _TRIED_LENGTH, _TRIED_IDS = 30_000_000, 8, 8, range(100, 300)


def try_out(config: Any, architecture: Architecture, settings: ModelConfig, isolate: bool) -> None:
    """Takes an untuned model through all that training and the export will, and raises InputError if it cannot be.

    A narrow model of its type stands in for a large one. If only that one breaks, the user's own may still work.
    """
    model, key = skeleton(config), "model.pretrained" if settings.pretrained else "model.architecture"
    learnt = {name for name, weight in model.named_parameters(remove_duplicate=False) if weight.requires_grad}
    stands_in, fault = model.num_parameters() > _MOST_PARAMETERS_TO_TRY, None
    if others := sorted(model.state_dict().keys() - learnt):
        fault = f"checkpoints hold only the weights that learn, and its {others[0]} does not"
    elif not hasattr(model.get_input_embeddings(), "embedding_dim"):
        fault = "it has no table of tokens"
    else:
        try:
            with BUILDING, torch.random.fork_rng(devices=[]), torch.device("cpu"):
                tried = _stand_in(config, architecture) if stands_in else copy.deepcopy(config)
                fault = _fault_of(tried, architecture, isolate)
        except Exception as error:  # Each model fails in its own way.
            if not (stands_in and (settings.pretrained or settings.config)):
                cause = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
                fault = f"it fails in this shape, which model.config can change, with {cause}"
    if fault == _MIXES_DOCUMENTS:
        raise InputError(f"is not possible for {architecture.kind}, since {fault}", "train.isolate_documents")
    if fault:
        raise InputError(f"{architecture.kind} cannot be trained, since {fault}", key)


def _stand_in(config: Any, architecture: Architecture) -> Any:
    layers = min(config.num_hidden_layers, _MOST_LAYERS_TO_TRY)  # Some types have attention only in every few.
    tiny = ModelConfig(architecture=architecture.model_type, size="tiny", config={"num_hidden_layers": layers})
    narrow = transformers_config(tiny, Vocabulary(_TRIED_IDS.stop), _TRIED_LENGTH)
    if skeleton(narrow).num_parameters() > 10 * _MOST_PARAMETERS_TO_TRY:
        raise ValueError("model.size does not decide its size")
    return narrow


_MIXES_DOCUMENTS = "its tokens see other documents whatever the attention mask says"


def _fault_of(config: Any, architecture: Architecture, isolate: bool) -> str | None:
    model = empty_model(config).eval()
    initial = InitialWeights(nn.ModuleDict({"model": skeleton(config)}), seed=0)
    for name, weight in model.named_parameters("model"):
        weight.data = initial(name)
    ids = torch.tensor([_TRIED_IDS[:_TRIED_LENGTH]]) % config.vocab_size
    predictor, half = Predictor(model, architecture), _TRIED_LENGTH // 2
    first, second = torch.arange(_TRIED_LENGTH).split(half)
    logits = predictor(ids, first)

    def differ(one: torch.Tensor, other: torch.Tensor) -> bool:
        return not (one - other).norm() <= 1e-5 * other.norm()

    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        save_file({name: weight.data for name, weight in model.named_parameters()}, f"{folder}/model.safetensors")
        transformers.logging.disable_progress_bar()
        exported = load_export(folder)
    if differ(logits, exported(input_ids=ids).logits[0, first]):
        return "transformers computes other logits from its saved weights"
    if architecture.causal and differ(predictor(ids[:, first].repeat(1, 2), first), logits):
        return "its tokens see those that follow them"
    if not architecture.causal and getattr(config, "is_decoder", False):
        return "its masked head needs `is_decoder: false`"
    if isolate:
        try:
            apart = predictor(ids, second, documents=(torch.arange(_TRIED_LENGTH) >= half).long()[None])
        except Exception:  # It takes no such mask, or no positions.
            apart = torch.tensor(torch.nan)
        if differ(apart, predictor(ids[:, second])):
            return _MIXES_DOCUMENTS
    padding = None if architecture.causal else torch.arange(_TRIED_LENGTH)[None] < _TRIED_LENGTH - 1
    summed_cross_entropy(predictor.train()(ids, first, attention_mask=padding), ids[0, first]).backward()
    return None
