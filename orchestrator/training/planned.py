"""The objective and the model that a config stands for, also before the steps that they rest on are built."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.models.stored import StoredModel
from orchestrator.objectives.base import Objective
from orchestrator.objectives.table import objective_of
from orchestrator.pretrained.steps import config_of
from orchestrator.steps.result import Result
from orchestrator.tokenization.special import Vocabulary
from orchestrator.training.steps import models_named


def planned_objective(config: Config, finished: Mapping[str, Result | None]) -> Objective:
    """`finished` has the results that exist, by the name of their step."""
    models = {}
    for name, (source, key) in models_named(config).items():
        result = finished.get(name)
        published = result.summary["config"] if result else config_of(source, config.store, key)
        models[name] = StoredModel(key, published, result.files if result else {})
    if tokenizer := finished.get("tokenizer"):
        return objective_of(config, Vocabulary(**tokenizer.summary["vocabulary"]), models, finished)
    settings = config.tokenizer or TokenizerConfig()
    sizes = [model.config.get("vocab_size") for model in models.values()]
    if settings.pretrained:
        sizes.insert(0, config_of(settings.pretrained, config.store, "tokenizer.pretrained").get("vocab_size"))
    size = next(filter(None, sizes), settings.vocab_size)
    return objective_of(config, Vocabulary(size, sentinels=settings.sentinels), models, finished)


def planned_model(config: Config) -> Any:
    """The transformers config."""
    return planned_objective(config, {}).model_config
