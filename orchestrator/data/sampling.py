"""Which example stands at a global position, from random numbers that are a function of their keys.

An epoch shuffles the shards, takes them 16 at a time, and shuffles all the examples within each such window. So a
batch mixes 16 shards from anywhere in the corpus, and a node needs only those at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from orchestrator.data.shards import Part, Parts


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`numba.njit`, put off until the first call: objectives import this package when a config is loaded."""

    @cache
    def kernel() -> Any:
        import numba

        return numba.njit(cache=True, nogil=True)(function)

    return lambda *arguments: kernel()(*arguments)


def mix(*keys: int | np.ndarray) -> np.ndarray:
    """64 random bits for each combination of keys, which broadcast."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = state ^ np.asarray(key).astype(np.uint64, copy=False)
        state = _scramble(state.ravel()).reshape(state.shape)
    return state


@compiled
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


SHARDS_PER_WINDOW = 16
_ROUNDS_AT_ONCE = 4096


class Examples(NamedTuple):
    parts: np.ndarray
    numbers: np.ndarray
    """Each example's number within its part."""
    visits: np.ndarray
    """How often it has been seen before: the epoch, for a part of weight 1."""


def part_weights(parts: Sequence[Part], source_weights: Sequence[float], language_exponent: float) -> np.ndarray:
    """How many times an epoch passes over each part. The exponent moves weight between languages, and adds none."""
    parts = Parts.of(parts)
    weights = parts.weights * (np.array(source_weights)[parts.sources] if source_weights else 1.0)
    if language_exponent == 1:
        return weights
    amounts, languages = weights * parts.lengths, np.unique(parts.languages, return_inverse=True)[1]
    factors = np.array([amount ** (language_exponent - 1) for amount in np.bincount(languages, amounts)])[languages]
    return weights * factors * amounts.sum() / (amounts * factors).sum()


def epoch_slots(sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """How many examples each part gives to an epoch."""
    return np.where(sizes > 0, np.maximum(1, np.rint(sizes * weights)), 0).astype(np.int64)


class Sampler:
    def __init__(self, parts: Sequence[Part], sizes: np.ndarray, weights: np.ndarray, seed: int) -> None:
        """`sizes` is the number of examples in each part."""
        self._sizes, self._seed = sizes, seed
        self._slots = epoch_slots(sizes, weights)
        self.epoch_size = int(self._slots.sum())
        self._edges = edges = Parts.of(parts).shard_edges
        # A shard of weight 3 is shuffled as three rounds, so that its repeats lie far apart. Rounds are as large as
        # shards, or else a small part's many repeats would crowd all else out of the windows.
        counts = -(-np.add.reduceat(self._slots, edges[:-1]) // np.add.reduceat(sizes, edges[:-1]).max())
        self._first_rounds = np.append(0, counts.cumsum())
        rounds = np.arange(self._first_rounds[-1])
        self._round_sizes = np.concatenate(
            [self._sizes_of(some) for some in np.array_split(rounds, -(-len(rounds) // _ROUNDS_AT_ONCE))]
        )
        self._windows = lru_cache(3)(self._lay_out_epoch)
        self._contents = lru_cache(3)(self._fill_window)

    def at(self, positions: np.ndarray) -> Examples:
        found = Examples(*(np.empty(len(positions), np.int64) for _ in Examples._fields))
        epochs, offsets = np.divmod(positions, self.epoch_size)
        for epoch in np.unique(epochs).tolist():
            _, starts = self._windows(epoch)
            windows = np.searchsorted(starts, offsets, side="right") - 1
            for window in np.unique(windows[epochs == epoch]).tolist():
                rows = (epochs == epoch) & (windows == window)
                parts, slots = (values[offsets[rows] - starts[window]] for values in self._contents(epoch, window))
                # Where a weight is no whole number, each epoch goes on from where the last one stopped.
                visits, numbers = np.divmod(slots + epoch * self._slots[parts], self._sizes[parts])
                found.parts[rows], found.numbers[rows], found.visits[rows] = parts, numbers, visits
        return found

    def parts_after(self, position: int) -> list[int]:
        """The parts in the window that follows the one at `position`."""
        epoch, offset = divmod(position, self.epoch_size)
        windows, starts = self._windows(epoch)
        following = int(np.searchsorted(starts, offset, side="right"))
        rounds = windows[following] if following < len(windows) else self._windows(epoch + 1)[0][0]
        return self._spans(rounds)[1].tolist()

    def _spans(self, rounds: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each part in each of these rounds: which round, the part, its first slot there, and how many."""
        shards = self._first_rounds.searchsorted(rounds, "right") - 1
        which, parts = _runs(self._edges[shards], self._edges[shards + 1] - self._edges[shards])
        first_rounds, stop_rounds = (self._first_rounds[shards[which] + end] for end in (0, 1))
        turns, counts = rounds[which] - first_rounds, stop_rounds - first_rounds
        firsts, stops = (self._slots[parts] * (turns + end) // counts for end in (0, 1))
        return which, parts, firsts, stops - firsts

    def _sizes_of(self, rounds: np.ndarray) -> np.ndarray:
        which, _, _, counts = self._spans(rounds)
        return np.bincount(which, counts).astype(np.int64)

    def _lay_out_epoch(self, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        shuffled = permutation(len(self._round_sizes), self._seed, epoch)
        windows = np.array_split(shuffled, -(-len(shuffled) // SHARDS_PER_WINDOW))
        return windows, np.cumsum([0, *(self._round_sizes[window].sum() for window in windows[:-1])])

    def _fill_window(self, epoch: int, window: int) -> tuple[np.ndarray, np.ndarray]:
        _, parts, firsts, counts = self._spans(self._windows(epoch)[0][window])
        which, slots = _runs(firsts, counts)
        shuffled = permutation(len(slots), self._seed, epoch, window)
        return parts[which[shuffled]].astype(np.int32), slots[shuffled].astype(np.int32)


def _runs(firsts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """So many numbers from each first one, end to end. Before them comes the run that each is of."""
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) + (firsts + counts - counts.cumsum())[which]
