"""The objectives by name. Adding one takes a module, an entry here, and its name in `config/objective.py`."""

from __future__ import annotations

from orchestrator.config.compatibility import OBJECTIVES_OF, architecture_conflicts
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.objectives.base import Models, Objective, architecture_of
from orchestrator.objectives.causal import NextToken
from orchestrator.objectives.masked import MaskedTokens
from orchestrator.tokenization.special import Vocabulary

OBJECTIVES: dict[str, type[Objective]] = {"mlm": MaskedTokens, "clm": NextToken}


def kind_of(config: Config, models: Models) -> str:
    return config.objective.kind or OBJECTIVES_OF[architecture_of(config, models)][0]


def objective_of(config: Config, vocabulary: Vocabulary, models: Models | None = None) -> Objective:
    models = models or {}
    for key, message, _ in architecture_conflicts(config, architecture_of(config, models)):
        raise InputError(message, key)
    return OBJECTIVES[kind_of(config, models)](config, vocabulary, models)
