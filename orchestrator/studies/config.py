"""A study file: a base config, and the ways in which its arms differ."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field, ValidationError

from orchestrator.config import yaml_reader
from orchestrator.config.corpus import SourceEntry
from orchestrator.config.loading import Layers, _key_of, find_config, read_config, validate
from orchestrator.config.schema import Config, Origins, Seed, _check_name
from orchestrator.config.section import Section
from orchestrator.errors import InputError


def _check_base(base: Any) -> Any:
    if not isinstance(base, str | dict):
        raise ValueError("should be a path, the name of a shipped config, or a config written out")
    return base


def _check_variants(variants: Any) -> Any:
    if variants is None:
        return None
    if not isinstance(variants, dict) or len(variants) < 2:
        raise ValueError("should have two or more named sets of changes, such as {plain: {}, wide: {model.size: mini}}")
    for name, changes in variants.items():
        if not isinstance(changes, dict | None):
            raise ValueError(f"'{name}' should be a mapping of dotted keys to values, not {changes!r:.60}")
    return variants


def _check_levels(levels: Any) -> Any:
    if isinstance(levels, dict):
        return _check_variants(levels)
    if not isinstance(levels, list) or len(levels) < 2:
        raise ValueError("should list two or more values, such as [static, dynamic]")
    if any(value in levels[:index] for index, value in enumerate(levels)):
        raise ValueError("lists a value twice")
    return levels


def _check_seeds(seeds: list[int]) -> list[int]:
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError("should list different seeds, such as [0, 1, 2]")
    return seeds


class StudyConfig(Section):
    name: Annotated[str, AfterValidator(_check_name)]
    """The study is kept at `<store>/studies/<name>`. By default, the name of the file."""
    question: str | None = None
    """What the study is to find out. The report shows it."""
    base: Annotated[Any, AfterValidator(_check_base)]
    """The config that every arm starts from: a path, a shipped name, or a config written out, which may `extend`."""
    vary: dict[str, Annotated[Any, AfterValidator(_check_levels)]] = {}
    """The factors: a dotted key with a list of values, or any name with named sets of changes."""
    variants: Annotated[Any, AfterValidator(_check_variants)] = None
    """Named sets of changes, as one more factor."""
    design: Literal["grid", "one_at_a_time"] = "grid"
    """Every combination, or each factor's levels while the others keep their first."""
    seeds: Annotated[list[Seed], AfterValidator(_check_seeds)] = [0, 1, 2]
    """Each variant is trained once with each."""
    budget: Literal["tokens", "flops"] = "tokens"
    """What every arm gets as much of as the first."""
    tokenizers: Literal["shared", "own"] = "shared"
    """Where only their corpora differ, arms take the first arm's tokenizer, or each learn their own."""
    held_out: list[SourceEntry] = []
    """The text to compare arms on. By default, the first arm's validation documents."""
    metric: str | None = None
    """What the conclusion rests on, as `task.metric`. By default the held-out loss, or else the first task's score."""
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    """How often an interval covers the true effect."""
    curve: Literal["corpus_bytes", "parameters", "tokens"] | None = None
    """Fits a power law of the metric against this."""


class StudyFile(NamedTuple):
    settings: StudyConfig
    base: Config
    origins: Origins
    overridden: list[str]
    """The keys of the base that the command line has set."""


def is_study(name: str) -> bool:
    value = _parse(name)[0].value
    return isinstance(value, dict) and bool({"vary", "variants"} & set(value))


def read_study(name: str, overrides: Iterable[str] | None = None) -> StudyFile:
    """An override of one of the study's own keys changes the study, and any other its base."""
    document, shown, folder = _parse(name)
    if not is_study(name):
        raise InputError(
            f"{shown}:1: is no study, since it has no `vary` or `variants`. A config is for `orchestrator run`"
        )
    own = Layers(Origins(shown, {key: f"{shown}:{line}" for key, line in document.lines.items()}))
    own.data = {"name": Path(name.partition("?")[0]).stem} | document.value
    own.problems = [f"{shown}:{line}: {message}" for line, message in document.problems]
    of_base = []
    for override in overrides or ():
        if (key := override.partition("=")[0]) in StudyConfig.model_fields:
            own.data.pop(key, None)
            own.add_override(override)
        else:
            of_base.append(override)
    try:
        settings = StudyConfig.model_validate({key: value for key, value in own.data.items() if value is not None})
        if not settings.vary and not settings.variants:
            own.problems.append(own.origins.blame("vary", "is required, unless there are `variants`"))
    except ValidationError as failure:
        own.problems += [own.origins.blame(_key_of(error["loc"], own.data), error["msg"]) for error in failure.errors()]
    if own.problems:
        heading = [f"the study has {len(own.problems)} mistakes:"] if len(own.problems) > 1 else []
        raise InputError("\n  ".join(heading + own.problems))
    base = _load_base(settings.base, of_base, own.origins, (f"{folder}/{Path(shown).name}",))
    return StudyFile(settings, base, own.origins, [override.partition("=")[0] for override in of_base])


def derive(config: Config, changes: Mapping[str, Any], places: Mapping[str, str]) -> Config:
    """`config` with dotted keys set, at `places`. A `*` in a key stands for every entry of `corpus.sources`."""
    layers = Layers(copy.deepcopy(config._origins))
    layers.origins.layer += 1
    layers.data = config.model_dump(exclude_unset=True) | {"store": config.store}
    count = len(config.corpus.sources) if config.corpus else 0
    for key, value in changes.items():
        for each in [key.replace("*", str(index), 1) for index in range(count)] if ".*." in key else [key]:
            layers.set(each, value, places.get(key, layers.origins.file))
    return validate(layers)


def _parse(name: str) -> tuple[yaml_reader.Document, str, str]:
    url = find_config(name, "", ())
    shown, folder = os.path.relpath(url) if url.startswith(os.getcwd() + os.sep) else url, url.rpartition("/")[0] or "/"
    return yaml_reader.parse(read_config(url, shown), shown, base=folder), shown, folder


def _load_base(base: Any, overrides: list[str], origins: Origins, within: tuple[str, ...]) -> Config:
    layers, written = Layers(Origins()), dict(base) if isinstance(base, dict) else {"extends": base}
    if parent := written.pop("extends", None):
        try:
            layers.add_file(str(parent), getattr(parent, "base", ""), within)
        except InputError as error:
            raise InputError(origins.blame("base", str(error))) from None
    layers.origins.file = layers.origins.file or origins.file
    for key, value in written.items():
        layers.set(key, value, origins.places.get(f"base.{key}", origins.file))
    layers.origins.layer += 1
    for override in overrides:
        layers.add_override(override)
    return validate(layers, is_final=False)
