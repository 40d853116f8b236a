"""Chooses the tokens to predict, and hides them as BERT does."""

from __future__ import annotations

import numba
import numpy as np

from orchestrator.objectives.randomness import mix
from orchestrator.tokenization.special import Vocabulary

_MASKED_SHARE, _REPLACED_SHARE = 0.8, 0.1
_CHOICE, _FATE, _REPLACEMENT = range(3)


def choose(maskable: np.ndarray, unit_starts: np.ndarray, keys: np.ndarray, rate: float) -> np.ndarray:
    """Takes whole units in random order, passing over any that would overshoot `rate` of a row's maskable tokens."""
    return _take_units(maskable, unit_starts, mix(keys[:, None], _CHOICE, np.arange(maskable.shape[1])), rate)


@numba.njit(cache=True, nogil=True)
def _take_units(maskable: np.ndarray, unit_starts: np.ndarray, draws: np.ndarray, rate: float) -> np.ndarray:
    rows, width = maskable.shape
    chosen = np.zeros((rows, width), np.bool_)
    starts, stops = np.empty(width, np.int64), np.empty(width, np.int64)
    for row in range(rows):
        units = tokens = 0
        for place in range(width):
            if maskable[row, place]:
                if place == 0 or unit_starts[row, place] or not maskable[row, place - 1]:
                    starts[units] = place
                    units += 1
                stops[units - 1] = place + 1
                tokens += 1
        budget = max(1, int(rate * tokens + 0.5))
        while units and budget:
            unit = np.int64(draws[row, units - 1] % np.uint64(units))
            if stops[unit] - starts[unit] <= budget:
                budget -= stops[unit] - starts[unit]
                for place in range(starts[unit], stops[unit]):
                    chosen[row, place] = True
            units -= 1
            starts[unit], stops[unit] = starts[units], stops[units]
    return chosen


def hide(tokens: np.ndarray, chosen: np.ndarray, keys: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    """A copy of `tokens` in which 80% of the chosen are [MASK], 10% a random ordinary piece, and 10% unchanged."""
    rows, places = np.nonzero(chosen)
    fate = mix(keys[rows], _FATE, places) / 2**64
    ordinary = mix(keys[rows], _REPLACEMENT, places) % np.uint64(vocabulary.size - len(vocabulary.special))
    replacements = ordinary.astype(np.int64)
    for special in sorted(vocabulary.special):
        replacements += replacements >= special
    shown = np.where(fate < _MASKED_SHARE + _REPLACED_SHARE, replacements, tokens[rows, places])
    hidden = tokens.copy()
    hidden[rows, places] = np.where(fate < _MASKED_SHARE, vocabulary.mask, shown)
    return hidden
