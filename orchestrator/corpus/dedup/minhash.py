"""Near-duplicates, by MinHash signatures whose bands are the keys."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numba import njit
from xxhash import xxh3_64_intdigest

from orchestrator.corpus.characters import code_points, loose_folding
from orchestrator.corpus.dedup.method import Method
from orchestrator.corpus.shingles import folded_words, mix, shingle, shingles
from orchestrator.corpus.words import HASH_FACTOR


class MinHash(Method):
    def hashes(self, text: str, url: str | None) -> tuple[bytes, Sequence[int]]:
        words, _, _, checks = folded_words(code_points(unicodedata.normalize("NFC", text)), loose_folding())
        if not len(words):
            return b"", []
        # A text shorter than one run is compared as a whole.
        keys = _band_keys(words, checks, min(self.settings.words, len(words)), *self._permutations, self.settings.bands)
        return keys.tobytes(), [0] * len(keys)

    @cached_property
    def _permutations(self) -> tuple[np.ndarray, np.ndarray]:
        # Not from NumPy's generators, whose streams may change between its releases.
        count = self.settings.bands * self.settings.hashes_per_band
        drawn = np.array([xxh3_64_intdigest(b"%d" % index, self.context.seed) for index in range(count)], np.uint64)
        return drawn.astype(np.uint32) | np.uint32(1), (drawn >> np.uint64(32)).astype(np.uint32)


@njit(cache=True)
def _band_keys(
    words: np.ndarray, checks: np.ndarray, n: int, factors: np.ndarray, offsets: np.ndarray, bands: int
) -> np.ndarray:
    """A band's key hashes the runs that won it in full. Their 32-bit ranks alone would confuse short texts."""
    runs = shingles(words, n)
    winners = _winners(runs, factors, offsets)
    keys, width = np.empty((bands, 2), np.uint64), len(factors) // bands
    for band in range(bands):
        key = check = np.uint64(band + 1) * HASH_FACTOR
        for start in winners[band * width : (band + 1) * width]:
            key, check = mix(key, runs[start]), mix(check, shingle(checks, np.int64(start), n))
        keys[band, 0], keys[band, 1] = key, check
    return keys


@njit(cache=True)
def _winners(runs: np.ndarray, factors: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """For each permutation, the index of the run that it ranks first."""
    # In 32 bits, so that the inner loop takes eight permutations at a time.
    lowest, winners = np.full(len(factors), 0xFFFFFFFF, np.uint32), np.zeros(len(factors), np.uint32)
    for number in range(len(runs)):
        value = np.uint32(runs[number])
        for index in range(len(factors)):
            rank = np.uint32(value * factors[index] + offsets[index])
            winners[index] = np.uint32(number) if rank < lowest[index] else winners[index]
            lowest[index] = min(lowest[index], rank)
    return winners
