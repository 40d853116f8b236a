"""Random numbers that are a function of their keys: no state to save, and the same under every NumPy."""

from __future__ import annotations

import numba
import numpy as np


def mix(*keys: int | np.ndarray) -> np.ndarray:
    """64 random bits for each combination of keys, which broadcast."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = state ^ np.asarray(key).astype(np.uint64, copy=False)
        state = _scramble(state.ravel()).reshape(state.shape)
    return state


@numba.njit(cache=True, nogil=True)
def _scramble(states: np.ndarray) -> np.ndarray:
    """SplitMix64's step, in place."""
    for place in range(len(states)):
        state = states[place] + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        states[place] = state ^ (state >> np.uint64(31))
    return states


def permutation(size: int, *keys: int) -> np.ndarray:
    return np.argsort(mix(*keys, np.arange(size)))  # Each step of `mix` is one-to-one, so there are no ties.
