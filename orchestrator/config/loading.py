"""From a file, what it extends and the overrides to a checked `Config`, and the shipped recipes."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.config import scaling, yaml_reader
from orchestrator.config.model import ModelConfig
from orchestrator.config.schema import Config, Origins, models_keeping_vocabulary
from orchestrator.config.section import deep_merge
from orchestrator.config.training import TrainConfig
from orchestrator.config.validation import ALTERNATIVES, Conflict, find_conflicts, unused_settings
from orchestrator.errors import InputError, OrchestratorError, did_you_mean, mistakes_in
from orchestrator.store.filesystem import absolute, is_local
from orchestrator.store.inputs import open_input

Overrides = Iterable[str] | Mapping[str, Any]

_PACKAGE = Path(__file__).resolve().parents[1]


def shipped_folder() -> Path:
    # A wheel has them inside the package, and a checkout beside it.
    return _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder().rglob("*.yaml"))}


def load(config: str | os.PathLike[str], overrides: Overrides | None = None) -> Config:
    """Reads and checks a config: a file, a URL or the name of a shipped one.

    `overrides` are `"train.steps=100"` strings, or a mapping such as `{"train.steps": 100}`.
    """
    name = os.fspath(config)
    layers = Layers(Origins())
    layers.add_file(name, base="", within=())
    if isinstance(overrides, Mapping):
        for key, value in overrides.items():
            layers.set(key, os.fspath(value) if isinstance(value, os.PathLike) else value, f"override {key}")
    else:
        for override in [overrides] if isinstance(overrides, str) else overrides or ():
            layers.add_override(override)
    layers.data.setdefault("name", Path(name.partition("?")[0]).stem.lstrip(".") or "run")
    return validate(layers)


class Layers:
    """The config so far, as each file and override is laid over it."""

    def __init__(self, origins: Origins) -> None:
        self.data: dict[str, Any] = {}
        self.origins = origins
        self.problems: list[str] = []

    def add_file(self, name: str, base: str, within: tuple[str, ...]) -> None:
        url = find_config(name, base, within)
        shown = os.path.relpath(url) if url.startswith(os.getcwd() + os.sep) else url
        self.origins.file = self.origins.file or shown
        document = yaml_reader.parse(read_config(url, shown), shown, base=url.rpartition("/")[0] or "/")
        if not isinstance(document.value, dict):
            found = "is empty" if document.value is None else "is no mapping"
            raise InputError(f"{shown}:1: {found}; a config has lines such as `corpus:`")
        if "base" in document.value and document.value.keys() & {"vary", "variants"}:
            raise InputError(f"{shown} is a study, not the config of one run: use `orchestrator sweep`")
        self.problems += [f"{shown}:{line}: {message}" for line, message in document.problems]
        parent = document.value.pop("extends", None)
        if parent is not None:
            try:
                if not isinstance(parent, str):
                    raise InputError("should be one path, or the name of a shipped config")
                self.add_file(parent, url.rpartition("/")[0] or "/", (*within, url))
            except InputError as error:
                raise InputError(f"{shown}:{document.lines.get('extends', 1)}: extends: {error}") from None
        self._merge(self.data, document.value, "")
        self.settle_vocabulary()
        self.origins.layer += 1
        self.origins.has_recipe |= Path(url).parent == shipped_folder() / "recipes"
        self.origins.places |= {key: f"{shown}:{line}" for key, line in document.lines.items()}

    def settle_vocabulary(self) -> None:
        """Decides `model.new_vocabulary` at the end of a layer, since a config that is saved has lost its layers."""
        model, tokenizer, layers = self.data.get("model"), self.data.get("tokenizer"), self.origins.layers
        if not isinstance(model, dict) or ("new_vocabulary" in model and "model.new_vocabulary" in layers):
            return
        written = [key for key, layer in layers.items() if layer == self.origins.layer]
        if not model.get("pretrained") or ("tokenizer" in written and not tokenizer):
            model.pop("new_vocabulary", None)
        elif tokenizer and any(key.startswith("tokenizer.") for key in written):
            model["new_vocabulary"] = True
        elif tokenizer:
            model.setdefault("new_vocabulary", False)

    def resolve_auto(self) -> None:
        """Puts a value in place of each `auto`, so that all that follows, the fingerprints too, sees only values."""
        wanted = [key for key in scaling.KEYS if _value_at(self.data, key) == scaling.AUTO]
        if not wanted:
            return
        self.data = _without(self.data, set(wanted), "")
        try:
            model = ModelConfig.model_validate(self.data.get("model", {}))
            train = TrainConfig.model_validate(self.data.get("train", {}))
        except ValidationError:  # It is reported with the rest.
            return
        for key, choice in scaling.choose(wanted, model, train).items():
            self._put(key, choice.value)
            self.origins.automatic[key] = choice

    def restore_auto(self) -> None:
        for key in self.origins.automatic:
            self._put(key, scaling.AUTO)
        self.origins.automatic = {}

    def _put(self, key: str, value: Any) -> None:
        """Unlike `set`, it leaves the key in the layer that it came from."""
        self.data = deep_merge(self.data, _nest(self.data, key.split("."), value))

    def add_override(self, override: str) -> None:
        key, equals, text = override.partition("=")
        place = f"override {override:.80}"
        if not equals or not all(key.split(".")):
            self.problems.append(f"{place}: should look like train.steps=100")
            return
        try:
            document = yaml_reader.parse(text, place, base="")
        except InputError as error:
            self.problems.append(str(error))
            return
        self.problems += [f"{place}: {message}" for _, message in document.problems]
        self.set(key, document.value, place)

    def set(self, key: str, value: Any, place: str) -> None:
        try:
            self._merge(self.data, _nest(self.data, key.split("."), value), "")
        except IndexError as error:
            self.problems.append(f"{place}: {error}")
            return
        self.origins.automatic = {
            other: choice for other, choice in self.origins.automatic.items() if other not in _keys_in(value, key)
        }
        places = self.origins.places
        for inner in [inner for inner in places if inner.startswith(f"{key}.") and not isinstance(value, dict)]:
            del places[inner]
        parts = key.split(".")
        for length in range(1, len(parts)):
            places.setdefault(".".join(parts[:length]), place)
        places.update(dict.fromkeys(_keys_in(value, key), place))

    def _merge(self, target: dict[str, Any], layer: Mapping[str, Any], prefix: str) -> None:
        alternatives = ALTERNATIVES.get(prefix, ())
        if any(layer.get(key) is not None for key in alternatives):
            for key in set(alternatives) - set(layer):
                target.pop(key, None)
        for key, value in layer.items():
            self.origins.layers[f"{prefix}.{key}".lstrip(".")] = self.origins.layer
            if value is None:
                target.pop(key, None)
            elif isinstance(value, Mapping):
                if not isinstance(target.get(key), dict):
                    target[key] = {}
                self._merge(target[key], value, f"{prefix}.{key}".lstrip("."))
            else:
                target[key] = value


def _keys_in(value: Any, key: str) -> Iterator[str]:
    yield key
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _keys_in(inner, f"{key}.{name}")


def _value_at(data: Any, key: str) -> Any:
    for part in key.split("."):
        data = data.get(part) if isinstance(data, dict) else None
    return data


def _nest(current: Any, parts: list[str], value: Any) -> Any:
    """The layer that sets one dotted key. Lists replace, so one that the key passes through is copied whole."""
    if not parts:
        return value
    head, *rest = parts
    if not isinstance(current, list):
        return {head: _nest(current.get(head) if isinstance(current, dict) else None, rest, value)}
    if not head.isdecimal() or int(head) >= len(current):
        raise IndexError(f"'{head}' is no entry of a list whose entries are numbered from 0 to {len(current) - 1}")
    entries, index = list(current), int(head)
    change = _nest(entries[index], rest, value)
    if rest and isinstance(entries[index], dict):
        holder = {"entry": copy.deepcopy(entries[index])}
        Layers(Origins())._merge(holder, {"entry": change}, "")
        change = holder["entry"]
    entries[index : index + 1] = [] if change is None else [change]
    return entries


def find_config(name: str, base: str, within: tuple[str, ...]) -> str:
    url, shipped = absolute(name, base), shipped_configs()
    is_own_file = is_local(url) and os.path.exists(url) and not os.path.isdir(url) and url not in within
    if name in shipped and not is_own_file:
        url = str(shipped[name])
    if url in within:
        raise InputError(f"{name} extends itself")
    if is_local(url) and not os.path.exists(url):
        neighbours = [path.name for path in Path(url).parent.glob("*.y*ml")]
        hint = did_you_mean(Path(name).name, [*shipped, *neighbours])
        raise InputError(f"{name}: is neither a file nor a shipped config; {hint}")
    return url


def read_config(url: str, shown: str) -> str:
    try:
        with open_input(url) as stream:
            data = stream.read(yaml_reader.MAX_BYTES + 1)
    except OrchestratorError:
        raise
    except Exception as error:  # Each fsspec back end raises its own client's errors.
        raise InputError(f"{shown}: cannot be read: {getattr(error, 'strerror', None) or repr(error)}") from None
    return yaml_reader.decode(data, shown)


def validate(layers: Layers, is_final: bool = True) -> Config:
    """A config that is not final, such as a study's base, may have settings that only its variants use."""
    config, wrong = None, []
    layers.settle_vocabulary()
    layers.resolve_auto()
    try:
        config = Config.model_validate(layers.data)
    except ValidationError as failure:
        wrong = [(_key_of(error["loc"], layers.data), error["msg"]) for error in failure.errors()]
        # Without the wrong keys the rest can still be checked, so that one round of corrections is enough.
        with suppress(ValidationError):
            config = Config.model_validate(_without(layers.data, {key for key, _ in wrong}, ""))
    if config:
        config._origins = layers.origins
    doubtful = [key for key, _ in wrong]
    unused = [
        Conflict(key, f"has no effect, since {reason}. Remove it", causes)
        for key, reason, causes in (unused_settings(config) if config and is_final else ())
        if not layers.origins.is_overruled(key, causes)
    ]
    for conflict in [*find_conflicts(config), *unused] if config else ():
        if not any(_related(key, other) for key in (conflict.key, *conflict.rests_on) for other in doubtful):
            wrong.append((conflict.key, conflict.message))
    problems = list(dict.fromkeys(layers.problems + [layers.origins.blame(key, message) for key, message in wrong]))
    if problems or config is None:
        raise mistakes_in("config", problems)
    return config


def _related(key: str, doubtful: str) -> bool:
    """Whether a finding about `key` may be only the echo of a mistake at `doubtful`, or of a misspelling beside it."""
    misspelt = did_you_mean(doubtful.rpartition(".")[2], [key.rpartition(".")[2]]).startswith("did")
    beside = key.rpartition(".")[0] == doubtful.rpartition(".")[0]
    return f"{key}.".startswith(f"{doubtful}.") or doubtful.startswith(f"{key}.") or (beside and misspelt)


def _key_of(location: tuple[int | str, ...], data: Any) -> str:
    """The dotted key of an error, without the names of union members that pydantic puts in between."""
    parts = []
    for position, part in enumerate(location):
        after = location[position + 1 : position + 2]
        is_tag = bool(after) and isinstance(data, dict) and not isinstance(data.get(part), dict | list)
        if isinstance(data, list) and isinstance(part, int) and part < len(data):
            data = data[part]
        elif isinstance(data, dict) and not is_tag and (part in data or not after):
            data = data.get(part)
        else:
            continue
        parts.append(str(part))
    return ".".join(parts)


def _without(data: Any, keys: set[str], prefix: str) -> Any:
    if not isinstance(data, dict):
        return data
    return {
        name: _without(value, keys, f"{prefix}{name}.")
        for name, value in data.items()
        if prefix + name not in keys
        and not (isinstance(value, list) and any(key.startswith(f"{prefix}{name}.") for key in keys))
    }


_SECTIONS = ("corpus", "tokenizer", "tokens", "knowledge", "model", "objective", "train")


def recipes() -> dict[str, Config]:
    return {name: load(path) for name, path in shipped_configs().items() if path.parent.name == "recipes"}


def choices_of(config: Config) -> dict[str, Any]:
    """The settings that shape the model, by dotted key."""
    choices: dict[str, Any] = {
        "model.pretrained": config.model.pretrained,
        "objective.teacher": config.objective.other_models().get("teacher"),
    }
    for name in _SECTIONS:
        if section := getattr(config, name):
            choices |= section.identity(name, without=["sources"])
    if models_keeping_vocabulary(config):  # The tokenizer comes with one of them.
        choices = {key: value for key, value in choices.items() if not key.startswith("tokenizer.")}
    if config.corpus:
        for key in ("filters", "dedup"):
            choices[f"corpus.{key}"] = [entry.name for entry in getattr(config.corpus, key)]
    return choices | {"objective.kind": config.objective_kind}


def differences(first: Config, second: Config) -> dict[str, tuple[Any, Any]]:
    pair = choices_of(first), choices_of(second)
    found = {}
    for key in {*pair[0], *pair[1]}:
        if pair[0].get(key) != pair[1].get(key):
            found[key] = (pair[0].get(key), pair[1].get(key))
    return dict(sorted(found.items(), key=lambda entry: (_SECTIONS.index(entry[0].partition(".")[0]), entry[0])))
