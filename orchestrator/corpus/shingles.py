"""Hashes of runs of words, after a table has folded away the differences that should not count."""

from __future__ import annotations

import numpy as np
from numba import njit

from orchestrator.corpus.characters import ALONE, BREAK, SKIP
from orchestrator.corpus.words import HASH_FACTOR, HASH_START

_ZERO = ord("0")


@njit(cache=True)
def folded_words(text: np.ndarray, folding: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The hash, the start and the end of each word in an array of code points."""
    size = len(text)
    hashes, starts, ends = np.empty(size, np.uint64), np.empty(size, np.uint32), np.empty(size, np.uint32)
    count, previous = 0, np.int64(BREAK)
    for index in range(size):
        folded = np.int64(folding[text[index]])
        if folded == SKIP:
            continue
        if folded != BREAK:
            if previous == BREAK or (previous | folded) & ALONE:
                hashes[count], starts[count] = HASH_START, index
                count += 1
            # Where all digits fold to 0, a number of any length is one 0.
            if folded != _ZERO or previous != _ZERO or folding[_ZERO + 1] != _ZERO:
                hashes[count - 1] = (hashes[count - 1] ^ np.uint64(folded)) * HASH_FACTOR
            ends[count - 1] = index + 1
        previous = folded
    return hashes[:count], starts[:count], ends[:count]


@njit(cache=True)
def shingles(words: np.ndarray, n: int) -> np.ndarray:
    """One hash for each run of n words."""
    hashes = np.empty(max(len(words) - n + 1, 0), np.uint64)
    for start in range(len(hashes)):
        digest = HASH_START
        for index in range(start, start + n):
            digest = (digest ^ words[index]) * HASH_FACTOR
            digest ^= digest >> np.uint64(32)
        hashes[start] = digest
    return hashes


def are_among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each hash is in the sorted array `known`."""
    return (
        known.take(np.searchsorted(known, hashes), mode="clip") == hashes if len(known) else np.zeros(len(hashes), bool)
    )
