"""Cuts the token shards into sequences of equal length, and serves them by global position."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from orchestrator.data.sampling import Examples, Sampler, mix
from orchestrator.data.shards import Part, Parts, Shard
from orchestrator.store.cache import FileCache
from orchestrator.store.folder import StoredFile

if TYPE_CHECKING:
    from orchestrator.tokenization.text import Vocabulary

logger = logging.getLogger(__name__)

_WIDTH_MULTIPLE = 8  # It keeps a GPU's tensor cores at work.
_TOKENS_MULTIPLE = 16


class Cut(NamedTuple):
    width: int
    """The tokens of text in a sequence."""
    overlap: int = 0
    """How many of them also open the next sequence."""
    copies: int | None = None
    """After this many epochs an example's random bits recur. By default, they never do."""


class Rows(NamedTuple):
    tokens: np.ndarray
    word_starts: np.ndarray
    lengths: np.ndarray
    """The rest of a row is padding."""
    keys: np.ndarray
    """Random bits for each row, a function of the seed, the example and the epoch."""


def frame(rows: Rows, ids: Vocabulary, trim: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tokens between [CLS] and [SEP], where words start among them, and which are not padding.

    With `trim`, the rows are only as wide as the longest needs.
    """
    width = rows.tokens.shape[1] + 2
    if trim:
        width = min(width, _WIDTH_MULTIPLE * -(-(int(rows.lengths.max()) + 2) // _WIDTH_MULTIPLE))
    tokens, word_starts = np.zeros((len(rows.keys), width), np.int64), np.zeros((len(rows.keys), width), bool)
    tokens[:, 1:-1], word_starts[:, 1:-1] = rows.tokens[:, : width - 2], rows.word_starts[:, : width - 2]
    present = np.arange(width) < rows.lengths[:, None] + 2
    tokens[:, 0] = ids.cls
    tokens[np.arange(len(tokens)), rows.lengths + 1] = ids.sep
    tokens[~present] = ids.pad
    return tokens, word_starts, present


def places_to_compute(present: np.ndarray) -> np.ndarray:
    """Those of a batch's tokens, with up to 15 of its padding, so that shapes recur and kernels can be used again."""
    chosen = present.flatten()
    chosen[np.flatnonzero(~chosen)[: -chosen.sum() % _TOKENS_MULTIPLE]] = True
    return np.flatnonzero(chosen)


def count_sequences(parts: Sequence[Part], cut: Cut) -> np.ndarray:
    lengths = Parts.of(parts).lengths - cut.overlap
    return -(-lengths.clip(0) // (cut.width - cut.overlap))


class PackedSequences:
    def __init__(self, parts: Sequence[Part], weights: np.ndarray, cut: Cut, seed: int, cache: FileCache) -> None:
        self._parts, self._cut, self._seed, self._cache = Parts.of(parts), cut, seed, cache
        self._order = Sampler(self._parts, count_sequences(self._parts, cut), weights, seed)
        self._fetched: list[int] = []
        self._in_batch, self._opened = set[StoredFile](), set[StoredFile]()
        self.epoch_size = self._order.epoch_size

    def examples(self, positions: np.ndarray) -> Examples:
        """One for each position, or several where short sequences make up for their length in number.

        Those of one part stand together. Ranks take a batch in runs, so each reads only a few of its shards.
        """
        found = self._order.at(positions)
        order = np.argsort(found.parts, kind="stable")
        self._in_batch, self._opened = {self._parts[index].file for index in np.unique(found.parts)}, set()
        return Examples(*(values[order] for values in found))

    def _shard(self, index: int) -> Shard:
        self._opened.add(file := self._parts[index].file)
        return Shard(self._cache.open(file))

    def rows(self, examples: Examples) -> Rows:
        shape, stride = (len(examples.parts), self._cut.width), self._cut.width - self._cut.overlap
        rows = Rows(
            np.zeros(shape, np.int64), np.zeros(shape, bool), np.zeros(shape[0], np.int64), self._keys(examples)
        )
        for index in np.unique(examples.parts):
            part = self._parts[index]
            shard = self._shard(index)
            for row in np.flatnonzero(examples.parts == index).tolist():
                start = part.start + int(examples.numbers[row]) * stride
                stop = min(start + self._cut.width, part.stop)
                rows.tokens[row, : stop - start] = shard.tokens[start:stop]
                rows.word_starts[row, : stop - start] = shard.word_starts(start, stop)
                rows.lengths[row] = stop - start
        return rows

    def _keys(self, examples: Examples) -> np.ndarray:
        visits = examples.visits % self._cut.copies if self._cut.copies else examples.visits
        return mix(self._seed, examples.parts, examples.numbers, visits)

    def fetch_ahead(self, position: int) -> None:
        """Starts to download the shards of the next window, if this rank reads them all and two windows fit."""
        following = self._order.parts_after(position)
        if following != self._fetched and self._opened >= self._in_batch:
            self._fetched = following
            files = {self._parts[index].file for index in following}
            if 2 * sum(file.size for file in files) <= self._cache.limit_bytes:
                threading.Thread(target=self._fetch, args=(files,), name="fetch-ahead", daemon=True).start()

    def _fetch(self, files: set[StoredFile]) -> None:
        try:
            for file in files:
                self._cache.open(file)
        except Exception:  # Reading the shard for a batch will meet the same fault, and report it.
            logger.warning("could not fetch a shard ahead", exc_info=True)
