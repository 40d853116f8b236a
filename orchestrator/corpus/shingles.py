"""Hashes of runs of words, after a table has folded away the differences that should not count."""

from __future__ import annotations

import numpy as np
from numba import njit

from orchestrator.corpus.characters import ALONE, BREAK, SKIP
from orchestrator.corpus.words import HASH_FACTOR, HASH_START

_SECOND_FACTOR = np.uint64(0xD6E8FEB86659FD93)


@njit(cache=True)
def folded_words(text: np.ndarray, folding: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each word in an array of code points: its hash, its start, its end, and a second, independent hash."""
    size = len(text)
    hashes, checks = np.empty(size, np.uint64), np.empty(size, np.uint64)
    starts, ends = np.empty(size, np.uint32), np.empty(size, np.uint32)
    count, previous, digest, check = 0, np.int64(BREAK), HASH_START, HASH_START
    for index in range(size):
        folded = np.int64(folding[text[index]])
        if folded == SKIP:
            continue
        if folded != BREAK:
            if previous == BREAK or (previous | folded) & ALONE:
                digest, check, starts[count] = HASH_START, HASH_START, index
                count += 1
            digest = (digest ^ np.uint64(folded)) * HASH_FACTOR
            check = (check + np.uint64(folded)) * _SECOND_FACTOR
            check ^= check >> np.uint64(32)
            hashes[count - 1], checks[count - 1], ends[count - 1] = digest, check, index + 1
        previous = folded
    return hashes[:count], starts[:count], ends[:count], checks[:count]


@njit(inline="always")
def mix(digest: np.uint64, value: np.uint64) -> np.uint64:
    digest = (digest ^ value) * HASH_FACTOR
    return digest ^ (digest >> np.uint64(32))


@njit(inline="always")
def shingle(words: np.ndarray, start: int, n: int) -> np.uint64:
    digest = HASH_START
    for index in range(start, start + n):
        digest = mix(digest, words[index])
    return digest


@njit(cache=True)
def shingles(words: np.ndarray, n: int) -> np.ndarray:
    """One hash for each run of n words."""
    hashes = np.empty(max(len(words) - n + 1, 0), np.uint64)
    for start in range(len(hashes)):
        hashes[start] = shingle(words, start, n)
    return hashes


def are_among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each hash is in the sorted array `known`."""
    return (
        known.take(np.searchsorted(known, hashes), mode="clip") == hashes if len(known) else np.zeros(len(hashes), bool)
    )
