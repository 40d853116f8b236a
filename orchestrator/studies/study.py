"""A study with its arms worked out, each with the same budget of tokens or FLOPs."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from orchestrator.config.schema import Config, train_settings
from orchestrator.errors import InputError
from orchestrator.steps.step import check_format
from orchestrator.studies.config import derive
from orchestrator.training.schedule import Schedule

_FORMAT = 1
_LONGEST_NAME = 150


@dataclass(frozen=True)
class Variant:
    levels: dict[str, str]
    """The level of each factor."""
    config: Config

    @property
    def label(self) -> str:
        return ", ".join(self.levels.values())


@dataclass(frozen=True)
class Protocol:
    """How the arms are compared."""

    factors: dict[str, list[str]]
    """The levels of each factor. The others are compared with the first."""
    varied_keys: list[str]
    seeds: list[int]
    question: str | None
    budget: str
    confidence: float
    curve: str | None
    metric: str | None
    loss: str | None
    """`held_out_loss`, `bits_per_byte`, or None where only task scores compare."""
    scores_apart: bool
    """The arms' own validations are not one and the same, so each export is scored on the study's text."""
    shares_tokenizer: bool
    """Arms with another corpus take the first arm's tokenizer."""
    warnings: list[str]


@dataclass(frozen=True)
class Study:
    name: str
    protocol: Protocol
    variants: list[Variant]
    """The first is the reference."""
    held_out: Config | None
    """Builds the corpus that arms are scored on, where the study names one."""

    @property
    def store(self) -> str:
        return self.variants[0].config.store

    @property
    def address(self) -> str:
        return f"{self.store.rstrip('/')}/studies/{self.name}"

    @property
    def configs(self) -> list[Config]:
        """One for each variant, and that of the held-out text."""
        return [*(variant.config for variant in self.variants), *filter(None, [self.held_out])]

    def arm(self, variant: Variant, seed: int) -> Config:
        return variant.config.model_copy(update={"seed": seed, "name": f"{variant.config.name}-seed{seed}"})

    def to_dict(self, resolve: Callable[[Config], dict[str, Any]]) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "name": self.name,
            "protocol": vars(self.protocol),
            "variants": [{"levels": variant.levels, "config": resolve(variant.config)} for variant in self.variants],
            "held_out": self.held_out and resolve(self.held_out),
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Study:
        check_format("the study", data.get("format"), _FORMAT)
        variants = [Variant(entry["levels"], Config.model_validate(entry["config"])) for entry in data["variants"]]
        held_out = data["held_out"] and Config.model_validate(data["held_out"])
        return cls(data["name"], Protocol(**data["protocol"]), variants, held_out)


def run_name(study: str, labels: Sequence[str]) -> str:
    """Labels that a folder's name cannot hold as they are get a hash, so that no two arms meet."""
    exact = "-".join([study, *labels])
    plain = re.sub(r"[^\w.+=-]+", "_", exact).encode()[:_LONGEST_NAME].decode(errors="ignore")
    is_ambiguous = plain != exact or (len(labels) > 1 and any("-" in label for label in labels))
    return f"{plain}-{xxhash.xxh32_hexdigest(repr(list(labels)).encode())}" if is_ambiguous else plain


BUDGET_KEYS = ("train.steps", "train.tokens", "train.epochs")


def equalise(variants: list[Variant], budget: str) -> list[Variant]:
    first, *others = variants
    if not (train_settings(first.config).steps or train_settings(first.config).tokens):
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
    train, data = train_settings(config), config.model_dump(include={"corpus", "tokenizer", "tokens", "data_seed"})
    return data, config.model.pretrained, config.objective.format, train.language_exponent


def _tokens(config: Config) -> int:
    schedule = Schedule.of(train_settings(config), 0)
    return schedule.tokens_after(schedule.steps)


def _flops(config: Config) -> float:
    from orchestrator.pipeline.planning import blaming
    from orchestrator.training.estimates import size_up

    with blaming(config):
        return size_up(config, {})["flops"]
