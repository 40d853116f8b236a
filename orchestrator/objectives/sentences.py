"""Sequences of whole sentences, served by global position as packed ones are.

How many chunks a part has is known only once it is read, so the order is laid out for packed sequences, and each of
their places is given chunks. Where the batch grows, a place takes its share of the part's chunks. Elsewhere it takes
the next one, and what an epoch does not reach opens the following one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numba
import numpy as np

from orchestrator.config.objective import ObjectiveConfig
from orchestrator.objectives.chunks import Chunks, chunks_of
from orchestrator.objectives.order import SHARDS_PER_WINDOW, Examples
from orchestrator.objectives.packing import Cut, PackedSequences, Rows, count_sequences
from orchestrator.store.cache import FileCache
from orchestrator.store.folder import StoredFile
from orchestrator.tokenization.shards import Part, Shard


class Spans(NamedTuple):
    """The runs of tokens that make up rows. Each array has a column for each run of a row."""

    parts: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, examples: Examples, segments: int) -> Spans:
        """Empty runs, each in its example's own part."""
        parts = np.repeat(examples.parts[:, None], segments, axis=1)
        return cls(parts, np.zeros(parts.shape, np.int64), np.zeros(parts.shape, np.int64))


class SentenceSequences(PackedSequences):
    def __init__(
        self,
        parts: Sequence[Part],
        weights: np.ndarray,
        cut: Cut,
        seed: int,
        cache: FileCache,
        settings: ObjectiveConfig,
        separator: int,
    ) -> None:
        super().__init__(parts, weights, cut, seed, cache)
        self._settings, self._separator = settings, separator
        self._places = count_sequences(parts, cut)
        self._grows = settings.format in ("doc_sentences", "sentence_pair")
        self._parts_in: dict[StoredFile, list[int]] = {}
        for index, part in enumerate(parts):
            self._parts_in.setdefault(part.file, []).append(index)
        self._chunks_in = lru_cache(3 * SHARDS_PER_WINDOW)(self._divide)

    def examples(self, positions: np.ndarray) -> Examples:
        parts, numbers, visits = super().examples(positions)
        touched, which = np.unique(parts, return_inverse=True)
        chunks = np.array([len(self._chunks(index).order) for index in touched.tolist()])[which]
        places = self._places[parts]
        if not self._grows:
            visits, numbers = np.divmod(visits * places + numbers, chunks)
            return Examples(parts, numbers, visits)
        firsts = numbers * chunks // places
        counts = (numbers + 1) * chunks // places - firsts
        numbers = np.arange(counts.sum()) + np.repeat(firsts + counts - np.cumsum(counts), counts)
        return Examples(np.repeat(parts, counts), numbers, np.repeat(visits, counts))

    def rows(self, examples: Examples) -> Rows:
        keys = self._keys(examples)
        spans = self._spans(examples, keys)
        widths = spans.stops - spans.starts + 1  # A separator stays in the gap between two spans.
        lengths, places = widths.sum(axis=1) - 1, widths.cumsum(axis=1) - widths
        # Rows of a like length share a pass, which is then only as wide as they need.
        order = np.argsort(lengths, kind="stable")
        targets = np.broadcast_to(np.argsort(order)[:, None], places.shape)
        copies = np.stack([targets, places, spans.starts, spans.stops], axis=-1).reshape(-1, 4)
        shape = len(keys), self._cut.width
        rows = Rows(np.full(shape, self._separator, np.int32), np.zeros(shape, bool), lengths[order], keys[order])
        for index, wanted in rows_by_part(spans.parts.ravel()):
            shard = Shard(self._cache.open(self._parts[index].file))
            _copy(shard.tokens, shard.packed_word_starts, copies[wanted], rows.tokens, rows.word_starts)
        return rows

    def _spans(self, examples: Examples, keys: np.ndarray) -> Spans:
        spans = Spans.of(examples, segments=1)
        for index, rows in rows_by_part(examples.parts):
            chunks = self._chunks(index)
            chosen = chunks.order[examples.numbers[rows]]
            spans.starts[rows, 0] = chunks.edges[chunks.firsts[chosen]]
            spans.stops[rows, 0] = chunks.text_ends(chunks.stops[chosen])
        return spans

    def _read(self, index: int) -> tuple[Shard, Chunks]:
        return Shard(self._cache.open(self._parts[index].file)), self._chunks(index)

    def _chunks(self, index: int) -> Chunks:
        return self._chunks_in(self._parts[index].file)[index]

    def _divide(self, file: StoredFile) -> dict[int, Chunks]:
        shard, room = Shard(self._cache.open(file)), self._cut.width - self._settings.has_pairs
        return {
            index: chunks_of(shard, self._parts[index], self._settings, room, self._seed, index)
            for index in self._parts_in[file]
        }


def rows_by_part(parts: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((index, np.flatnonzero(parts == index)) for index in np.unique(parts).tolist())


@numba.njit(cache=True, nogil=True)
def _copy(tokens: np.ndarray, bits: np.ndarray, spans: np.ndarray, rows: np.ndarray, word_starts: np.ndarray) -> None:
    for row, first, start, stop in spans:
        for place in range(start, stop):
            rows[row, first + place - start] = tokens[place]
            word_starts[row, first + place - start] = bits[place >> 3] >> (7 - (place & 7)) & 1
