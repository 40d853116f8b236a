"""Keeps a document with a chance that rises with its score, as GPT-3's filter did (Brown et al. 2020, appendix A)."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_64_intdigest

from orchestrator.config.corpus import QualityClassifier
from orchestrator.corpus.classifier import FOLDS, model_name, score
from orchestrator.corpus.document import Check, Document, at_least
from orchestrator.corpus.filtering import Context


def apply(document: Document, settings: QualityClassifier, context: Context) -> Iterator[Check]:
    value = document.quality_score = round(score(document.text, context.once(_load, settings)), 4)
    yield at_least("min_score", value, settings.min_score)
    if settings.pareto:
        # Drawn from the text, so that a page gains nothing from having copies.
        uniform = (xxh3_64_intdigest(document.text.encode(), context.seed) + 1) / 2**64
        yield at_least("pareto", value, 2 - uniform ** (-1 / settings.pareto))


def _load(settings: QualityClassifier, context: Context) -> np.ndarray:
    stored = context.classifiers[model_name(settings, context)]
    return np.frombuffer(stored.read(), "<f4").reshape(FOLDS, -1)
