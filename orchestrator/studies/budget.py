"""Gives every arm as many tokens or FLOPs as the first."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.config.study import derive
from orchestrator.errors import InputError
from orchestrator.studies.study import Variant
from orchestrator.training.steps import settings_of
from orchestrator.training.timeline import Timeline

BUDGET_KEYS = ("train.steps", "train.tokens", "train.epochs")


def equalise(variants: list[Variant], budget: str) -> list[Variant]:
    first, *others = variants
    if not (settings_of(first.config).steps or settings_of(first.config).tokens):
        if budget == "tokens" and all(_epoch(other.config) == _epoch(first.config) for other in others):
            return variants
        raise InputError("counts in epochs, which differ between these arms: set train.steps or train.tokens", "base")
    spend = _flops if budget == "flops" else _tokens
    allowed, equal = spend(first.config), [first]
    for variant in others:
        if (spent := spend(variant.config)) != allowed:
            tokens = max(1, round(_tokens(variant.config) * allowed / spent))
            variant = replace(variant, config=derive(variant.config, {"train.tokens": tokens}, {}))
        equal.append(variant)
    return equal


def _epoch(config: Config) -> Any:
    """All that decides how many tokens an epoch has."""
    train, data = settings_of(config), config.model_dump(include={"corpus", "tokenizer", "tokens", "data_seed"})
    return data, config.model.pretrained, config.objective.format, train.language_exponent


def _tokens(config: Config) -> int:
    timeline = Timeline.of(settings_of(config), 0)
    return timeline.tokens_after(timeline.steps)


def _flops(config: Config) -> float:
    from orchestrator.pipeline.planning import blaming
    from orchestrator.training.sizing import size_up

    with blaming(config):
        return size_up(config, {})["flops"]
