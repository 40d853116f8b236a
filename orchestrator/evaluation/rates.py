"""The learning rates of a fine-tuning."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from orchestrator.config.evaluate import TaskConfig
from orchestrator.evaluation.loading import style_of

_HIGHEST = 1e-3
_LAYER_NUMBER = re.compile(r"(?:^|\.)(\d+)\.")


def peak_rate(task: TaskConfig, config: Any) -> float:
    """BERT's or GPT-1's rate at their width. Narrower models need more: ELECTRA takes 3e-4 at 256 and 1e-4 at 768."""
    at_base_width = 6.25e-5 if style_of(config) == "causal" else 3e-5
    usual = _HIGHEST if task.frozen else min(at_base_width * (768 / config.hidden_size) ** 1.5, _HIGHEST)
    return task.learning_rate or usual


def layer_shares(model: Any, decay: float) -> Callable[[Tensor], float]:
    """ELECTRA's rule: `decay ** (L + 2 - depth)`, with the embeddings at depth 0, block i at i, the head at L + 2."""
    base = model.base_model
    numbers = {name: int(found[1]) + 1 for name, _ in base.named_parameters() if (found := _LAYER_NUMBER.search(name))}
    top = max(numbers.values(), default=0) + 2
    tables = {id(module.weight) for module in base.modules() if isinstance(module, nn.Embedding)}
    depths = {
        id(weight): numbers.get(name, 0 if id(weight) in tables or "emb" in name else top)
        for name, weight in base.named_parameters()
    }
    return lambda weight: decay ** (top - depths.get(id(weight), top))
