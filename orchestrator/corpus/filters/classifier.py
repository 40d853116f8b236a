"""The quality classifier: logistic regression on hashed words, trusted text against the raw sources.

The sources are both the negative examples and what is scored. So there are two models, each trained on half of the
texts, and a text is scored by the one that has not seen it.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from orchestrator.config.corpus import Files, Filter
from orchestrator.corpus.filters import Check, Share, at_least

if TYPE_CHECKING:
    from orchestrator.corpus.document import Document
    from orchestrator.corpus.filtering import Context


FOLDS = 2
CHARACTERS = 5000
THRESHOLDS = "classifiers/thresholds.json"
"""By classifier and `keep_share`, the lowest score that is kept."""
_FEATURES = 1 << 18
_UPDATES = 30_000
_LEARNING_RATE = 0.5

Features = tuple[np.ndarray, np.ndarray]


class QualityClassifier(Filter):
    """Keeps text that resembles a trusted corpus, as GPT-3's filter did (Brown et al. 2020, appendix A)."""

    trusted: Files
    """Good text: a finished corpus, or files that a `path` source reads."""
    text_field: Annotated[str, Field(min_length=1)] = "text"
    """The field or column of those files that holds the text."""
    keep_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """Keeps this share of the documents that reach it, those with the highest scores. It takes `pareto`'s place."""
    pareto: Annotated[float, Field(gt=0)] | None = 9
    """A document with score s is kept with chance (2 - s) to the power of minus this. `null` only stores the score."""
    min_score: Share | None = None
    """A plain threshold on the score."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        value = document.quality_score = score(document.text, context.once(_load, self))
        yield at_least("min_score", value, self.min_score)
        if self.keep_share:
            yield at_least("keep_share", value, context.once(_load_threshold, self))
        elif self.pareto:
            # Drawn from the text, so that a page gains nothing from having copies.
            uniform = (xxh3_64_intdigest(document.text.encode(), context.seed) + 1) / 2**64
            yield at_least("pareto", value, 2 - uniform ** (-1 / self.pareto))


def _load(settings: QualityClassifier, context: Context) -> np.ndarray:
    stored = context.learnt[model_name(settings, context)]
    return np.frombuffer(stored.read(), "<f4").reshape(FOLDS, -1)


def _load_threshold(settings: QualityClassifier, context: Context) -> float:
    return json.loads(context.learnt[THRESHOLDS].read())[model_name(settings, context)][str(settings.keep_share)]


def model_name(settings: QualityClassifier, context: Context) -> str:
    digests = [given.file.digest.split()[-1] for given in context.files(settings.trusted)]
    return f"classifiers/{xxh3_64_hexdigest(repr([digests, settings.text_field]).encode())}.float32"


def score(text: str, weights: np.ndarray) -> float:
    return float(f"{_probability(weights[_fold(text)], _features(text)):.6g}")


def train(raw: Sequence[str], trusted: Sequence[str]) -> np.ndarray:
    classes = [[(_fold(text), _features(text)) for text in texts] for texts in (raw, trusted)]
    unseen = ([[one for own, one in examples if own != fold] for examples in classes] for fold in range(FOLDS))
    return np.array([_fit(*examples) for examples in unseen])


def _fold(text: str) -> int:
    # By the first words only, since the examples are cut short.
    return xxh3_64_intdigest(text[:40].encode()) % FOLDS


def _features(text: str) -> Features:
    """Damped counts of unit length, so that a text's size does not decide. The last feature is the bias."""
    from orchestrator.corpus.words import SKIP, case_folding, folded_words, shingles

    hashes = shingles(folded_words(text[:CHARACTERS], case_folding(SKIP))[0], 1)
    indices, counts = np.unique((hashes % np.uint64(_FEATURES - 1)).astype(np.int32), return_counts=True)
    values = np.sqrt(counts / max(len(hashes), 1))
    return np.append(indices, np.int32(_FEATURES - 1)), np.append(values, 0.1).astype(np.float32)


def _probability(weights: np.ndarray, example: Features) -> float:
    return float(0.5 + 0.5 * np.tanh((weights[example[0]] * example[1]).sum(dtype=np.float64) / 2))


def _fit(*classes: list[Features]) -> np.ndarray:
    """AdaGrad, taking the two classes in turn so that they weigh the same."""
    weights, squares = np.zeros(_FEATURES), np.full(_FEATURES, 1e-4)
    for update in range(_UPDATES if all(classes) else 0):
        label = update % 2
        indices, values = example = classes[label][update // 2 % len(classes[label])]
        gradient = (_probability(weights, example) - label) * values
        squares[indices] += gradient**2
        weights[indices] -= _LEARNING_RATE * gradient / np.sqrt(squares[indices])
    return weights.astype("<f4")
