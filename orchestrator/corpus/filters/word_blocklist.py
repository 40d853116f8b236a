"""Drops text that holds a listed word or phrase, in any case. A part of a longer word does not count."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from orchestrator.config.corpus import Blocklist
from orchestrator.corpus.document import Check, Document
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.inputs import read_entries
from orchestrator.corpus.words import BREAK, are_among, case_folding, code_points, folded_words, shingles


def apply(document: Document, settings: Blocklist, context: Context) -> Iterator[Check]:
    words, starts, ends, _ = folded_words(code_points(document.text), case_folding(BREAK))
    for length, phrases in context.once(_load, settings).items():
        for start in np.flatnonzero(are_among(shingles(words, length), phrases)):
            yield Check("listed", False, document.text[starts[start] : ends[start + length - 1]])


def _load(settings: Blocklist, context: Context) -> dict[int, np.ndarray]:
    """The hashes of the phrases, by their number of words."""
    phrases = defaultdict(list)
    for entry in read_entries(context.files(settings.lists)):
        words = folded_words(code_points(entry), case_folding(BREAK))[0]
        if len(words):
            phrases[len(words)].append(shingles(words, len(words)))
    return {length: np.unique(np.concatenate(phrases[length])) for length in sorted(phrases)}
