"""Made-up examples, for timing a model and trying out a machine."""

from __future__ import annotations

import numpy as np

from orchestrator.data.packing import Rows
from orchestrator.data.sampling import mix
from orchestrator.objectives.base import Batch, Objective

_DOCUMENTS_IN_A_SEQUENCE = 2


def random_batch(objective: Objective, numbers: np.ndarray, length: int) -> Batch:
    """A row for each of the `numbers`, of tokens with Zipf's frequencies."""
    vocabulary, width = objective.vocabulary, objective.cut(length).width
    draws, ends = (mix(numbers[:, None], kind, np.arange(width)) / 2**64 for kind in range(2))
    first = len(vocabulary.special)
    tokens = first - 1 + ((vocabulary.size - first) ** draws).astype(np.int64)
    tokens[ends < _DOCUMENTS_IN_A_SEQUENCE / width] = vocabulary.sep
    return objective.batch(Rows(tokens, np.ones_like(tokens, bool), np.full(len(numbers), width), mix(numbers)))
