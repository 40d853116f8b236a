"""The shipped recipes, and the choices in which they differ."""

from __future__ import annotations

from typing import Any

from orchestrator.config.loading import load, shipped_configs
from orchestrator.config.schema import Config

_SECTIONS = ("corpus", "tokenizer", "tokens", "knowledge", "model", "objective", "train")


def recipes() -> dict[str, Config]:
    return {name: load(path) for name, path in shipped_configs().items() if path.parent.name == "recipes"}


def choices_of(config: Config) -> dict[str, Any]:
    """The settings that shape the model, by dotted key."""
    choices: dict[str, Any] = {
        "model.pretrained": config.model.pretrained,
        "objective.teacher": config.objective.teacher,
    }
    for name in _SECTIONS:
        if section := getattr(config, name):
            choices |= section.identity(name, without=["sources"])
    if config.model.pretrained or config.objective.teacher:  # Its tokenizer comes with it.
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
            found[key] = (_value(first, pair[0], key), _value(second, pair[1], key))
    return dict(sorted(found.items(), key=lambda entry: (_SECTIONS.index(entry[0].partition(".")[0]), entry[0])))


def _value(config: Config, choices: dict[str, Any], key: str) -> Any:
    """A newer setting is left out of the choices while it has its default, which is then what to show."""
    section, _, name = key.partition(".")
    if key in choices or not any(other.startswith(f"{section}.") for other in choices):
        return choices.get(key)
    value = getattr(getattr(config, section), name, None)
    is_brought = section == "model" and config.model.pretrained
    return value if isinstance(value, str | int | float) and not is_brought else None
