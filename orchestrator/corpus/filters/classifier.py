"""The quality classifier: logistic regression on hashed words, trusted text against the raw sources.

The sources are both the negative examples and what is scored. So there are two models, each trained on half of the
texts, and a text is scored by the one that has not seen it.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Annotated, TypeVar

import numpy as np
from pydantic import Field
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from orchestrator.config.corpus import Files, Filter
from orchestrator.corpus.filters import Check, Share, at_least
from orchestrator.corpus.inputs import Input, read_documents
from orchestrator.corpus.sources.records import Drop, Options
from orchestrator.errors import InputError
from orchestrator.store.folder import Folder

if TYPE_CHECKING:
    from orchestrator.corpus.document import Document, ShardSlice
    from orchestrator.corpus.filtering import Context


FOLDS = 2
_FEATURES = 1 << 18
_EXAMPLES = 10_000
_FEWEST_EXAMPLES = 20
_FILES = 16
_RECORDS_OF_A_FILE = 100_000
_CHARACTERS = 5000
_UPDATES = 30_000
_LEARNING_RATE = 0.5

Item = TypeVar("Item")
Features = tuple[np.ndarray, np.ndarray]


class QualityClassifier(Filter):
    """Keeps text that resembles a trusted corpus, as GPT-3's filter did (Brown et al. 2020, appendix A)."""

    trusted: Files
    """Good text: a finished corpus, or files that a `path` source reads."""
    text_field: Annotated[str, Field(min_length=1)] = "text"
    """The field or column of those files that holds the text."""
    pareto: Annotated[float, Field(gt=0)] | None = 9
    """A document with score s is kept with chance (2 - s) to the power of minus this. `null` only stores the score."""
    min_score: Share | None = None
    """A plain threshold on the score."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        value = document.quality_score = round(score(document.text, context.once(_load, self)), 4)
        yield at_least("min_score", value, self.min_score)
        if self.pareto:
            # Drawn from the text, so that a page gains nothing from having copies.
            uniform = (xxh3_64_intdigest(document.text.encode(), context.seed) + 1) / 2**64
            yield at_least("pareto", value, 2 - uniform ** (-1 / self.pareto))


def _load(settings: QualityClassifier, context: Context) -> np.ndarray:
    stored = context.classifiers[model_name(settings, context)]
    return np.frombuffer(stored.read(), "<f4").reshape(FOLDS, -1)


def model_name(settings: QualityClassifier, context: Context) -> str:
    digests = [given.file.digest.split()[-1] for given in context.files(settings.trusted)]
    return f"classifiers/{xxh3_64_hexdigest(repr([digests, settings.text_field]).encode())}.float32"


def score(text: str, weights: np.ndarray) -> float:
    return _probability(weights[_fold(text)], _features(text))


@dataclass
class ClassifierTraining:
    context: Context
    pieces: list[ShardSlice]
    extractor: str

    def __call__(self, settings: QualityClassifier, output: Folder) -> None:
        files = self.context.files(settings.trusted)
        trusted = self._sample(self._trusted(files, settings))
        raw = self._sample(self._raw())
        for texts, what in ((trusted, "the trusted text"), (raw, "the sources, in the wanted languages")):
            if len(texts) < _FEWEST_EXAMPLES:
                message = f"the classifier needs {_FEWEST_EXAMPLES} documents, and found {len(texts)} in {what}"
                raise InputError(message, files[0].key)
        models = [
            _fit(*([_features(text) for text in texts if _fold(text) != fold] for texts in (raw, trusted)))
            for fold in range(FOLDS)
        ]
        output.write(model_name(settings, self.context), np.array(models, "<f4").tobytes())

    def _trusted(self, files: list[Input], settings: QualityClassifier) -> Iterator[str]:
        for given in _spread(files):
            records = read_documents(given, Options(text_field=settings.text_field), self.extractor)
            failure, is_empty = None, True
            for place, outcome in islice(records, _RECORDS_OF_A_FILE):
                if not isinstance(outcome, Drop):
                    is_empty = False
                    yield outcome.text
                elif outcome.cause:
                    failure = failure or f"{place}: {outcome.cause}"
            if failure and is_empty:
                raise given.error(failure)

    def _raw(self) -> Iterator[str]:
        for piece in _spread(self.pieces):
            for text in piece.read(["text"])["text"].to_pylist():
                # Or else it would learn to tell languages apart.
                if not self.context.languages or self.context.wants(self.context.identify(text).language):
                    yield text

    def _sample(self, texts: Iterable[str]) -> list[str]:
        seed = self.context.seed + 1
        starts = (text[:_CHARACTERS] for text in texts)
        return heapq.nsmallest(_EXAMPLES, starts, key=lambda text: xxh3_64_intdigest(text.encode(), seed))


def _spread(items: Sequence[Item]) -> Sequence[Item]:
    return items[:: -(-len(items) // _FILES)]


def _fold(text: str) -> int:
    # By the first words only, since the examples are cut short and filters may have edited the rest.
    return xxh3_64_intdigest(text[:40].encode()) % FOLDS


def _features(text: str) -> Features:
    """Damped counts of unit length, so that a text's size does not decide. The last feature is the bias."""
    from orchestrator.corpus.words import SKIP, case_folding, code_points, folded_words, shingles

    words = shingles(folded_words(code_points(text[:_CHARACTERS]), case_folding(SKIP))[0], 1)
    indices, counts = np.unique((words % np.uint64(_FEATURES - 1)).astype(np.int32), return_counts=True)
    values = np.sqrt(counts / max(len(words), 1))
    return np.append(indices, np.int32(_FEATURES - 1)), np.append(values, 0.1).astype(np.float32)


def _probability(weights: np.ndarray, features: Features) -> float:
    return float(0.5 + 0.5 * np.tanh((weights[features[0]] * features[1]).sum(dtype=np.float64) / 2))


def _fit(*classes: list[Features]) -> np.ndarray:
    """AdaGrad, taking the two classes in turn so that they weigh the same."""
    weights, squares = np.zeros(_FEATURES), np.full(_FEATURES, 1e-4)
    for update in range(_UPDATES if all(classes) else 0):
        label = update % 2
        indices, values = features = classes[label][update // 2 % len(classes[label])]
        gradient = (_probability(weights, features) - label) * values
        squares[indices] += gradient**2
        weights[indices] -= _LEARNING_RATE * gradient / np.sqrt(squares[indices])
    return weights
