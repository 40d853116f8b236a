"""Chooses the tokens to predict, and hides them as BERT does."""

from __future__ import annotations

import numpy as np

from orchestrator.data.sampling import compiled, mix

_CHOICE, _FATE, _REPLACEMENT = range(3)


def choose(
    maskable: np.ndarray, unit_starts: np.ndarray, keys: np.ndarray, rate: float, longest: int = 1
) -> np.ndarray:
    """Takes runs of whole units in random order, as far as they fit in `rate` of a row's maskable tokens.

    A run has n units, up to `longest`, with a chance in proportion to 1/n.
    """
    chances = np.cumsum(1 / np.arange(1, longest + 1))
    draws = mix(keys[:, None], _CHOICE, np.arange(maskable.shape[1]))
    return _take_units(maskable, unit_starts, draws, rate, chances / chances[-1])


@compiled
def _take_units(
    maskable: np.ndarray, unit_starts: np.ndarray, draws: np.ndarray, rate: float, chances: np.ndarray
) -> np.ndarray:
    rows, width = maskable.shape
    chosen = np.zeros((rows, width), np.bool_)
    starts, stops, untried = np.empty(width, np.int64), np.empty(width, np.int64), np.empty(width, np.int64)
    for row in range(rows):
        units = tokens = 0
        for place in range(width):
            if maskable[row, place]:
                if place == 0 or unit_starts[row, place] or not maskable[row, place - 1]:
                    starts[units], untried[units] = place, units
                    units += 1
                stops[units - 1] = place + 1
                tokens += 1
        budget, left = max(1, int(rate * tokens + 0.5)), units
        while left and budget:
            draw = draws[row, left - 1]
            pick = np.int64(draw % np.uint64(left))
            first = untried[pick]
            length = 1 + np.searchsorted(chances, (draw >> np.uint64(40)) / 2.0**24, side="right")
            for unit in range(first, min(first + length, units)):
                is_apart = unit > first and starts[unit] != stops[unit - 1]
                if is_apart or chosen[row, starts[unit]] or stops[unit] - starts[unit] > budget:
                    break
                budget -= stops[unit] - starts[unit]
                chosen[row, starts[unit] : stops[unit]] = True
            left -= 1
            untried[pick] = untried[left]
    return chosen


def hide(
    tokens: np.ndarray,
    chosen: np.ndarray,
    keys: np.ndarray,
    mask: int,
    ordinary: np.ndarray,
    shares: tuple[float, float],
) -> np.ndarray:
    """A copy of `tokens` in which `shares` of the chosen are `mask` and a random one of the `ordinary` ids."""
    rows, places = np.nonzero(chosen)
    fate = mix(keys[rows], _FATE, places) / 2**64
    replacements = ordinary[mix(keys[rows], _REPLACEMENT, places) % np.uint64(len(ordinary))]
    shown = np.where(fate < sum(shares), replacements, tokens[rows, places])
    hidden = tokens.copy()
    hidden[rows, places] = np.where(fate < shares[0], mask, shown)
    return hidden
