"""Near-duplicates, by MinHash signatures whose bands are the keys."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numba import njit
from xxhash import xxh3_64_intdigest

from orchestrator.corpus.characters import code_points, loose_folding
from orchestrator.corpus.dedup.method import Method
from orchestrator.corpus.shingles import folded_words, shingles
from orchestrator.corpus.words import HASH_FACTOR


class MinHash(Method):
    def hashes(self, text: str, url: str | None) -> tuple[np.ndarray, np.ndarray]:
        words = folded_words(code_points(text), loose_folding())[0]
        if not len(words):
            return words, words
        # A text shorter than one run is compared as a whole.
        runs = shingles(words, min(self.settings.words, len(words)))
        keys = _band_keys(runs, *self._permutations, self.settings.bands)
        return keys, np.zeros(len(keys), np.uint32)

    @cached_property
    def _permutations(self) -> tuple[np.ndarray, np.ndarray]:
        # Not from NumPy's generators, whose streams may change between its releases.
        count = self.settings.bands * self.settings.hashes_per_band
        drawn = np.array([xxh3_64_intdigest(b"%d" % index, self.context.seed) for index in range(count)], np.uint64)
        return drawn.astype(np.uint32) | np.uint32(1), (drawn >> np.uint64(32)).astype(np.uint32)


@njit(cache=True)
def _band_keys(runs: np.ndarray, factors: np.ndarray, offsets: np.ndarray, bands: int) -> np.ndarray:
    # In 32 bits, so that the inner loop takes eight hashes at a time.
    signature = np.empty(len(factors), np.uint32)
    for index in range(len(factors)):
        signature[index] = 0xFFFFFFFF
    for run in runs:
        value = np.uint32(run)
        for index in range(len(factors)):
            signature[index] = min(signature[index], np.uint32(value * factors[index] + offsets[index]))
    keys, width = np.empty(bands, np.uint64), len(factors) // bands
    for band in range(bands):
        key = np.uint64(band + 1) * HASH_FACTOR
        for index in range(band * width, (band + 1) * width):
            key = (key ^ np.uint64(signature[index])) * HASH_FACTOR
            key ^= key >> np.uint64(32)
        keys[band] = key
    return keys
