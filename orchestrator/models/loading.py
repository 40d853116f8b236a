"""Finds a model's class, and loads an export, or a pretrained model in the store one tensor at a time."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import psutil
import torch
import transformers
from transformers.models.auto import modeling_auto

from orchestrator import registry
from orchestrator.config.model import ObjectiveConfig
from orchestrator.errors import DamagedError, InputError, OrchestratorError
from orchestrator.models.architectures import Architecture, is_untuned
from orchestrator.steps.step import recorded_files
from orchestrator.store.cache import FLOAT_BYTES, Entry, read_header
from orchestrator.store.folder import StoredFile, downloaded
from orchestrator.store.inputs import open_input

_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The first BERTs came from TensorFlow, and their files keep its names.
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}

MOST_PARAMETERS_TO_LOAD = 1_000_000_000

_REGISTERED: dict[str, Any] = {}
"""The registered classes that transformers lacks, by name."""


def register_model(auto_class: str) -> Callable[[Any], Any]:
    """Decorates a `PreTrainedModel`, so that components can name it and transformers' `auto_class` loads it."""

    def register(model: Any) -> Any:
        transformers.AutoConfig.register(model.config_class.model_type, model.config_class, exist_ok=True)
        getattr(transformers, auto_class).register(model.config_class, model, exist_ok=True)
        _REGISTERED[model.__name__] = model
        return model

    return register


def register_models() -> None:
    """Imports the model classes of the built-in, installed and loaded components. Call it before an Auto class."""
    for group in ("architecture", "objective"):
        for name in registry.names(group):
            registry.find(group, name)
    components: list[Any] = [Architecture, ObjectiveConfig]
    for component in components:
        components += component.__subclasses__()
        if module := getattr(component, "modeling", None):
            importlib.import_module(module)


def class_named(name: str) -> Any:
    register_models()
    return _REGISTERED.get(name) or getattr(transformers, name)


@dataclass(frozen=True)
class StoredModel:
    key: str
    """The setting that names it."""
    config: Mapping[str, Any]
    files: Mapping[str, StoredFile] = field(default_factory=dict)
    """`plan` has none, and needs none."""

    def has(self, name: str) -> bool:
        return name in self._entries

    def tensor(self, names: list[str], shape: torch.Size) -> torch.Tensor | None:
        """The first of `names` that the model has, in fp32."""
        name = next(filter(self.has, names), None)
        if name is None:
            return None
        file, (dtype, found, start, stop) = self._entries[name]
        if found != list(shape):
            raise InputError(f"its {name} has the shape {found}, and training needs {list(shape)}", self.key)
        if dtype not in _TYPES:
            raise InputError(f"its {name} is quantised to {dtype}, and cannot be trained", self.key)
        with open_input(file.url, wait=True) as stream:
            stream.seek(start)
            content = bytearray(stream.read(stop - start))
        if len(content) != stop - start:
            raise DamagedError(f"{file.url} ends in the middle of {name}")
        return torch.frombuffer(content, dtype=_TYPES[dtype]).view(shape).float()

    def load(self, auto_class: str, **options: Any) -> tuple[Any, list[str]]:
        """The whole model, and the names of the weights that its files lack."""
        register_models()
        with downloaded(self.files) as scratch:
            load = getattr(transformers, auto_class).from_pretrained
            model, report = load(scratch, output_loading_info=True, **options)
        return model, sorted(report["missing_keys"])

    @cached_property
    def _entries(self) -> dict[str, tuple[StoredFile, Entry]]:
        entries = {}
        for file in (file for name, file in self.files.items() if name.endswith(".safetensors")):
            file.verify()  # Its tensors have no checksums of their own.
            with open_input(file.url, wait=True) as stream:
                header = read_header(stream)
            for name, entry in header.items():
                for old, new in _OLD_NAMES.items():
                    name = name.replace(old, new)
                entries[name] = (file, entry)
        return entries


class ContinuedWeights:
    """A stored model's tensors by the names of `model`, which is a skeleton."""

    def __init__(self, stored: StoredModel, model: Any) -> None:
        self._stored, self._model, self._prefix = stored, model, f"{model.base_model_prefix}."
        # A tied tensor is stored under any one of its names, and a model saved without a head has no prefix.
        self._names: dict[int, list[str]] = {}
        for name, weight in model.named_parameters(remove_duplicate=False):
            self._names.setdefault(id(weight), []).extend((name, name.removeprefix(self._prefix)))

    def __call__(self, name: str) -> torch.Tensor | None:
        weight = self._model.get_parameter(name)
        names = self._names[id(weight)]
        if (found := self._stored.tensor(names, weight.shape)) is not None or name not in self._converted:
            return found
        if (shape := self._converted[name].shape) != weight.shape:
            message = f"its {name} has the shape {list(shape)}, and training needs {list(weight.shape)}"
            raise InputError(message, self._stored.key)
        return self._converted[name].float()

    @cached_property
    def _converted(self) -> dict[str, torch.Tensor]:
        """transformers renames or joins some types' tensors as it loads them, such as Mixtral's experts.

        Only a load of the whole model does that, so it is left for the weights that no file has by their name.
        """
        if not is_untuned(self._model):
            return {}
        is_masked = self._model.config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        with torch.random.fork_rng(devices=[]):
            model, missing = self._stored.load("AutoModelForMaskedLM" if is_masked else "AutoModelForCausalLM")
        return {name: weight for name, weight in model.state_dict().items() if name not in missing}

    def missing(self) -> list[str]:
        """The weights that the stored model lacks. Only heads and a class's `added_modules` may be among them."""
        missing = [names[0] for names in self._names.values() if not any(map(self._stored.has, names))]
        missing = [name for name in missing if name not in self._converted]
        optional = (".pooler.", *getattr(self._model, "added_modules", ()))
        for name in missing:
            if name.startswith(self._prefix) and not any(part in name for part in optional):
                raise InputError(f"has no {name}, which the model in its config.json needs", self._stored.key)
        return missing


def fits_in_memory(parameters: int) -> bool:
    """Whether one worker may load a model whole."""
    return parameters <= MOST_PARAMETERS_TO_LOAD and 2 * FLOAT_BYTES * parameters < psutil.virtual_memory().available


def load_export(folder: str) -> Any:
    """Refuses one that is damaged, or lacks a weight or has one too many, which transformers would only warn of."""
    for name, file in recorded_files(os.path.abspath(folder)).items():
        if name != "README.md":  # People edit the card of their copy before they publish it.
            file.verify()
    if not os.path.isfile(os.path.join(folder, "config.json")):
        raise InputError(f"{folder} is no export: it has no config.json. `checkpoints pull` fetches one from a store")
    register_models()
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = class_named(config.architectures[0]).from_pretrained(folder, output_loading_info=True)
    if faults := {kind: keys for kind, keys in report.items() if keys}:
        raise OrchestratorError(f"the export does not load whole: {faults}")
    return model
