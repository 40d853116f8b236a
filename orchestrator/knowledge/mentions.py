"""Finds the graph's names in token ids, by hashes of runs of pieces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LONGEST_NAME = 12
"""In pieces."""
_MULTIPLIER = 0x9E3779B97F4A7C15


def hash_of(pieces: Sequence[int]) -> int:
    value = 0
    for piece in pieces:
        value = (value + piece + 1) * _MULTIPLIER % 2**64
    return value


class Mentions(NamedTuple):
    hashes: np.ndarray
    """Of each name, sorted."""
    entities: np.ndarray
    continues: np.ndarray
    """For each piece, whether it goes on with the word before it."""
    special: np.ndarray

    def all(self, ids: np.ndarray) -> np.ndarray:
        """`[length - 1, row, place]`: one more than the entity whose name, in whole words, starts there, or 0."""
        # The tokens that fine-tuning adds count as special ones.
        is_added, known = ids >= len(self.continues), ids.clip(max=len(self.continues) - 1)
        after_special = np.pad(self.special[known] | is_added, ((0, 0), (1, 0)), constant_values=True)[:, :-1]
        is_edge = np.pad(~self.continues[known] | is_added | after_special, ((0, 0), (0, 1)), constant_values=True)
        found, values = np.zeros((LONGEST_NAME, *ids.shape), np.int64), np.zeros(ids.shape, np.uint64)
        for extra in range(min(LONGEST_NAME, ids.shape[1])):
            values = (values[:, : ids.shape[1] - extra] + (ids[:, extra:] + 1).astype(np.uint64)) * np.uint64(
                _MULTIPLIER
            )
            rows, places = np.nonzero(is_edge[:, : values.shape[1]] & is_edge[:, extra + 1 :])
            nearest = np.searchsorted(self.hashes, values[rows, places]).clip(max=len(self.hashes) - 1)
            found[extra, rows, places] = (self.entities[nearest] + 1) * (self.hashes[nearest] == values[rows, places])
        return found

    def longest(self, ids: np.ndarray) -> np.ndarray:
        """`[row, place]`: as `all`, for the longest name at each place that lies within no earlier one."""
        found = self.all(ids)
        extra = LONGEST_NAME - 1 - (found[::-1] > 0).argmax(0)
        entities, places = np.take_along_axis(found, extra[None], 0)[0], np.arange(ids.shape[1])
        reach = np.maximum.accumulate(np.where(entities > 0, places + extra, -1), axis=1)
        return entities * (places > np.pad(reach, ((0, 0), (1, 0)), constant_values=-1)[:, :-1])
