"""Sequences of whole sentences, served by global position as packed ones are.

How many chunks a part has is known only once it is read, so the order is laid out for packed sequences, and each of
their places is given chunks. Where the batch grows, a place takes its share of the part's chunks. Elsewhere it takes
the next one, and what an epoch does not reach opens the following one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numba
import numpy as np

from orchestrator.config.objective import ObjectiveConfig
from orchestrator.objectives.chunks import Chunks, chunks_of
from orchestrator.objectives.order import SHARDS_PER_WINDOW, Examples
from orchestrator.objectives.packing import Cut, PackedSequences, Rows, count_sequences
from orchestrator.store.cache import FileCache
from orchestrator.store.folder import StoredFile
from orchestrator.tokenization.shards import Part, Shard

Span = tuple[Shard, int, int]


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
        texts = self._spans(examples, keys)
        lengths = np.array([sum(stop - start + 1 for _, start, stop in spans) - 1 for spans in texts], np.int64)
        # Rows of a like length share a pass, which is then only as wide as they need.
        order = np.argsort(lengths, kind="stable")
        copies: defaultdict[Shard, list[tuple[int, int, int, int]]] = defaultdict(list)
        for row, index in enumerate(order.tolist()):
            place = 0
            for shard, start, stop in texts[index]:
                copies[shard].append((row, place, start, stop))
                place += stop - start + 1
        shape = len(keys), self._cut.width
        # The separator stays in the gap between two spans.
        rows = Rows(np.full(shape, self._separator, np.int32), np.zeros(shape, bool), lengths[order], keys[order])
        for shard, wanted in copies.items():
            _copy(shard.tokens, shard.packed_word_starts, np.array(wanted), rows.tokens, rows.word_starts)
        return rows

    def _spans(self, examples: Examples, keys: np.ndarray) -> list[list[Span]]:
        """The runs of tokens that make up each row."""
        read = lru_cache(None)(self._read)
        spans = []
        for index, number in zip(examples.parts.tolist(), examples.numbers.tolist(), strict=True):
            shard, chunks = read(index)
            chunk = chunks.order[number]
            start = chunks.edges.item(chunks.firsts[chunk])
            spans.append([(shard, start, text_end(chunks, chunks.stops.item(chunk)))])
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


def text_end(chunks: Chunks, stop: int) -> int:
    """The token at which the sentences before `stop` end, without the [SEP] that closes a document."""
    return chunks.edges.item(stop) - (chunks.document_ends.item(stop - 1) == stop)


@numba.njit(cache=True, nogil=True)
def _copy(tokens: np.ndarray, bits: np.ndarray, spans: np.ndarray, rows: np.ndarray, word_starts: np.ndarray) -> None:
    for row, first, start, stop in spans:
        for place in range(start, stop):
            rows[row, first + place - start] = tokens[place]
            word_starts[row, first + place - start] = bits[place >> 3] >> (7 - (place & 7)) & 1
