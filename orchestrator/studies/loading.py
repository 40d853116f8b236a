"""From a study file to its variants."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from orchestrator.config.study import StudyConfig, StudyFile, derive, read_study
from orchestrator.errors import InputError
from orchestrator.store.filesystem import without_secrets
from orchestrator.studies.budget import BUDGET_KEYS, equalise
from orchestrator.studies.fairness import choose_evaluation
from orchestrator.studies.study import Protocol, Study, Variant, run_name

MOST_RUNS = 1000
_NOT_FACTORS = {"seed": "list those in `seeds`", "name": "the study names its runs", "store": "arms share one store"}

Factors = dict[str, dict[str, dict[str, Any]]]
"""By factor and level, the dotted keys to set."""


def load_study(name: str, overrides: Iterable[str] | None = None) -> Study:
    file = read_study(name, overrides)
    try:
        return _expand(file)
    except InputError as error:
        raise InputError(file.origins.blame(error.key, str(error)) if error.key else str(error)) from None


def _expand(file: StudyFile) -> Study:
    settings, factors = file.settings, _factors(file.settings)
    keys = sorted({key for levels in factors.values() for changes in levels.values() for key in _dotted(changes)})
    for key in set(keys) & set(_NOT_FACTORS):
        raise InputError(f"cannot change `{key}`: {_NOT_FACTORS[key]}", "vary" if settings.vary else "variants")
    variants = [_variant(file, factors, levels) for levels in _combinations(settings, factors)]
    if any(not (variant.config.train and variant.config.corpus) for variant in variants):
        raise InputError("needs `corpus` and `train` sections, since a study compares pretrainings", "base")
    for key in sorted(set(file.overridden) & set(keys)):
        raise InputError(f"sets {key} in each arm, so the override of that key would have no effect", "vary")
    warnings = []
    if set(keys) & set(BUDGET_KEYS):
        warnings.append("the budget is itself varied, so arms do not get the same one")
    else:
        variants = equalise(variants, settings.budget)
    held_out = None
    if settings.held_out:
        corpus = {"sources": settings.model_dump(exclude_unset=True)["held_out"], "filters": [], "dedup": []}
        config = {"name": f"{settings.name}-held-out", "store": file.base.store, "corpus": corpus}
        held_out = type(file.base).model_validate(config)
    protocol = Protocol(
        factors={factor: list(levels) for factor, levels in factors.items()},
        varied_keys=keys,
        warnings=warnings,
        **settings.model_dump(include={"seeds", "question", "budget", "confidence", "curve"}),
        **choose_evaluation([variant.config for variant in variants], settings)._asdict(),
    )
    return Study(str(settings.name), protocol, variants, held_out)


def _factors(settings: StudyConfig) -> Factors:
    given = settings.vary | ({"variant": settings.variants} if settings.variants else {})
    factors: Factors = {}
    for name, levels in given.items():
        if isinstance(levels, dict):
            factors[name] = {label: changes or {} for label, changes in levels.items()}
        else:
            factors[name] = {_label(value): {name: value} for value in levels}
            if len(factors[name]) < len(levels):
                raise InputError("has values that differ only in a secret: give them names", f"vary.{name}")
    return factors


def _label(value: Any) -> str:
    return without_secrets(str(value if isinstance(value, str) else getattr(value, "text", None) or json.dumps(value)))


def _dotted(changes: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in changes.items():
        yield from _dotted(value, f"{prefix}{key}.") if value and isinstance(value, dict) else [prefix + key]


def _combinations(settings: StudyConfig, factors: Factors) -> list[dict[str, str]]:
    sizes, is_grid = [len(levels) for levels in factors.values()], settings.design == "grid"
    runs = len(settings.seeds) * (math.prod(sizes) if is_grid else 1 + sum(sizes) - len(sizes))
    if runs > MOST_RUNS:
        message = f"makes {runs:,} runs, and a study may have {MOST_RUNS:,}. Try `design: one_at_a_time`"
        raise InputError(message, "vary")
    if is_grid:
        return [dict(zip(factors, labels, strict=True)) for labels in itertools.product(*factors.values())]
    first = {factor: next(iter(levels)) for factor, levels in factors.items()}
    return [first, *(first | {factor: label} for factor, levels in factors.items() for label in list(levels)[1:])]


def _variant(file: StudyFile, factors: Factors, levels: dict[str, str]) -> Variant:
    changes: dict[str, Any] = {"name": run_name(file.settings.name, list(levels.values()))}
    places = {}
    for factor, label in levels.items():
        holder = f"vary.{factor}" if factor in file.settings.vary else "variants"
        for key, value in factors[factor][label].items():
            if key in changes:
                raise InputError(f"sets {key}, as another factor does", holder)
            changes[key], places[key] = value, file.origins.places.get(holder, file.origins.file)
    return Variant(levels, derive(file.base, changes, places))
