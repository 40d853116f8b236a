"""The objectives by name. Adding one takes a module, an entry here, and its name in `config/objective.py`."""

from __future__ import annotations

from orchestrator.config.compatibility import OBJECTIVES_OF, architecture_conflicts
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.objectives.base import Models, Needs, Objective, architecture_of
from orchestrator.objectives.both_ways import BothWays
from orchestrator.objectives.causal_lm import CausalLM
from orchestrator.objectives.distillation import Distillation, LayerDistillation
from orchestrator.objectives.entities import Entities
from orchestrator.objectives.masked_lm import MaskedLM
from orchestrator.objectives.permutation import Permutation
from orchestrator.objectives.reasoning import Reasoning
from orchestrator.objectives.replaced_tokens import ReplacedTokens
from orchestrator.objectives.span_corruption import SpanCorruption
from orchestrator.tokenization.text import Vocabulary

OBJECTIVES: dict[str, type[Objective]] = {
    "mlm": MaskedLM,
    "clm": CausalLM,
    "replaced_tokens": ReplacedTokens,
    "distillation": Distillation,
    "layer_distillation": LayerDistillation,
    "span_corruption": SpanCorruption,
    "permutation": Permutation,
    "both_ways": BothWays,
    "entities": Entities,
    "reasoning": Reasoning,
}


def objective_of(
    config: Config, vocabulary: Vocabulary, models: Models | None = None, needs: Needs | None = None
) -> Objective:
    architecture = architecture_of(config, models or {})
    for key, message, _ in architecture_conflicts(config, architecture):
        raise InputError(message, key)
    kind = OBJECTIVES[config.objective.kind or OBJECTIVES_OF[architecture][0]]
    return kind(config, vocabulary, models or {}, needs or {})
