"""The objectives by name. Adding one takes a module, an entry here and its name in `config/model.py`."""

from __future__ import annotations

from orchestrator.config.schema import Config
from orchestrator.objectives.base import Objective
from orchestrator.objectives.causal import NextToken
from orchestrator.objectives.masked import MaskedTokens
from orchestrator.tokenization.special import Vocabulary

OBJECTIVES: dict[str, type[Objective]] = {"mlm": MaskedTokens, "clm": NextToken}


def objective_of(config: Config, vocabulary: Vocabulary) -> Objective:
    return OBJECTIVES[config.objective_kind](config, vocabulary)
