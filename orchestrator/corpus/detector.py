"""Trains a detector for a language from a sample of its text, and lays it over the identifier that lacks it.

A detector is naive Bayes on words and letter n-grams, and decides only where the identifier gives one of the labels
that it gave the sample. The sources supply the neighbours to learn against, unlabelled, so self-training sorts them
out. What it sets apart must be foreign: another language has other words for the commonest things, while another genre
only adds some or lacks some.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from orchestrator.config.corpus import UNKNOWN
from orchestrator.corpus.document import UNIDENTIFIED, Label
from orchestrator.corpus.languages import Identifier, excerpt
from orchestrator.corpus.words import BREAK, case_folding, code_points, folded_words, shingles
from orchestrator.store.folder import Folder, StoredFile

_INDEX, _FORMAT = "detectors/languages.json", 1
PASSAGE_CHARACTERS = 600
_MOST_PER_LABEL = 1500
_BATCH_WORDS = 1500
_COMMONEST, _RARER, _LONGEST_FUNCTION_WORD = 40, 20, 4
_FOREIGN_SHARE = 0.08
_FEATURES, _ROUNDS, _SMOOTHING = 1 << 20, 3, 2
_OVERLAP = 10
"""A word and its n-grams say the same thing about this many times."""


def with_detectors(base: Identifier, learnt: Mapping[str, StoredFile]) -> Identifier:
    if _INDEX not in learnt:
        return base
    confused = json.loads(learnt[_INDEX].read())["confused_with"]
    models = {code: np.frombuffer(learnt[f"detectors/{code}.float32"].read(), "<f4") for code in confused}

    def guess(text: str, expected: Sequence[str]) -> list[Label]:
        guesses = base(text, [code for code in expected if code not in models])
        if not (candidates := [code for code, labels in confused.items() if guesses[0].language in labels]):
            return guesses
        example = _features(text)
        odds, code = max((float(models[code][example].sum(dtype=np.float64)), code) for code in candidates)
        score = float(0.5 + 0.5 * np.tanh(odds / _OVERLAP / 2))
        others = [label for label in guesses if label.language not in candidates]
        return [Label(code, round(score, 4)), *others] if score > 0.5 else others or [UNIDENTIFIED]

    return guess


def train_detectors(samples: Mapping[str, Sequence[str]], raw: Sequence[str], base: Identifier, output: Folder) -> None:
    """`samples` has passages of each language, and `raw` has documents of the sources."""
    by_label = defaultdict(list)
    for text in map(excerpt, raw):
        by_label[base(text, ())[0].language].append(text)
    confused = {}
    for code, passages in samples.items():
        confused[code] = sorted({code, UNKNOWN} | {base(text, ())[0].language for text in passages})
        foreign = [text for other in samples if other != code for text in samples[other]]
        # Words that are spelt backwards stand for the languages that the sources' sample has missed.
        foreign += [text[::-1] for text in passages[:20]]
        weights = _train(passages, foreign, [by_label[label][:_MOST_PER_LABEL] for label in confused[code]])
        output.write(f"detectors/{code}.float32", weights.astype("<f4").tobytes())
    output.write_json(_INDEX, {"format": _FORMAT, "confused_with": confused})


def _train(passages: Sequence[str], foreign: Sequence[str], groups: list[list[str]]) -> np.ndarray:
    own, words = _WordCounts.of([*map(_words, passages)]), [[*map(_words, group)] for group in groups]
    known = [[*map(_features, texts)] for texts in (foreign, passages)]
    examples = [[*map(_features, group)] for group in groups]
    verdicts = [_first_guess(group, own) for group in words]

    def count() -> np.ndarray:
        sides = [list(side) for side in known]
        for group, found in zip(examples, verdicts, strict=True):
            for example, is_own in zip(group, found.tolist(), strict=True):
                sides[is_own].append(example)
        return np.array([np.bincount(np.concatenate(side), minlength=_FEATURES) for side in sides])

    for _ in range(_ROUNDS):
        counts = count()
        totals = counts.sum(axis=1)
        for group, its_words, found in zip(examples, words, verdicts, strict=True):
            for row, example in enumerate(group):
                others = counts[:, example]
                others[int(found[row])] -= 1  # Or else a text would vouch for itself.
                found[row] = _weights(others, totals).sum() > 0
            if not own.differs_from(_WordCounts.of([*compress(its_words, ~found)])):
                found[:] = True
    counts = count()
    return _weights(counts, counts.sum(axis=1))


def _weights(counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Log odds. Each side is compared with what its size predicts, so a rare feature favours neither."""
    expected = np.outer(totals / totals.sum(), counts.sum(axis=0))
    foreign, own = np.log((counts + _SMOOTHING) / (expected + _SMOOTHING))
    return own - foreign


def _features(text: str) -> np.ndarray:
    text = excerpt(text)
    letters = case_folding(BREAK)[code_points(text)].astype(np.uint64)
    hashes = [shingles(folded_words(text, case_folding(BREAK))[0], 1), shingles(letters, 3), shingles(letters, 4)]
    return np.unique((np.concatenate(hashes) % np.uint64(_FEATURES)).astype(np.int32))


def _words(text: str) -> np.ndarray:
    """The short ones, which follow the language and not the subject."""
    hashes, starts, ends, _ = folded_words(text, case_folding(BREAK))
    return hashes[(ends - starts <= _LONGEST_FUNCTION_WORD) & (code_points(text)[starts] > ord("9"))]


class _WordCounts(NamedTuple):
    words: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, texts: Sequence[np.ndarray]) -> _WordCounts:
        words, counts = np.unique(np.concatenate([np.zeros(1, np.uint64), *texts]), return_counts=True)
        return cls(words, counts / counts.sum())

    def share_of(self, words: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.words, words).clip(max=len(self.words) - 1)
        return np.where(self.words[places] == words, self.shares[places], 0)

    def likelihood(self, words: np.ndarray) -> float:
        return float(np.log(self.share_of(words) + 1e-4).sum()) / max(len(words), 1)

    def differs_from(self, other: _WordCounts) -> bool:
        return min(self._lacking_in(other), other._lacking_in(self)) >= _FOREIGN_SHARE

    def _lacking_in(self, other: _WordCounts) -> float:
        """The share of its commonest words that are much rarer there."""
        top = np.argsort(-self.shares, kind="stable")[:_COMMONEST]
        shares = self.shares[top]
        return float(shares[_RARER * other.share_of(self.words[top]) < shares].sum() / shares.sum())


def _first_guess(texts: list[np.ndarray], own: _WordCounts) -> np.ndarray:
    """Ranks the texts by likeness to the sample, and finds in batches where its language ends."""
    background = _WordCounts.of(texts)
    order = np.argsort([background.likelihood(words) - own.likelihood(words) for words in texts], kind="stable")
    batch_of = np.zeros(len(texts), int)
    batch_of[order] = np.cumsum([0, *(len(texts[row]) for row in order)])[:-1] // _BATCH_WORDS
    batches = (_WordCounts.of([*compress(texts, batch_of == number)]) for number in range(batch_of.max(initial=0) + 1))
    return batch_of < np.argmax(np.cumsum([0, *(-1 if own.differs_from(batch) else 1 for batch in batches)]))
