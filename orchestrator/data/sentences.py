"""Sequences of whole sentences, and pairs of segments for next-sentence and sentence-order prediction.

How many chunks a part has is known only once it is read, so the order is laid out for packed sequences, and each of
their places is given chunks. Where the batch grows, a place takes its share of the part's chunks. Elsewhere it takes
the next one, and what an epoch does not reach opens the following one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from orchestrator.data.packing import Cut, PackedSequences, Rows, count_sequences
from orchestrator.data.sampling import SHARDS_PER_WINDOW, Examples, compiled, mix, permutation
from orchestrator.data.shards import Part, Shard
from orchestrator.errors import InputError
from orchestrator.store.cache import FileCache

_SHORT, _SHORT_LENGTH, _ORDER = range(3)


class SentenceFormat(NamedTuple):
    format: str
    """A value of `objective.input_format` other than `packed`."""
    short_share: float
    sentence_task: str

    @property
    def has_pairs(self) -> bool:
        return self.format.endswith("_pair")


class Chunks(NamedTuple):
    edges: np.ndarray
    """The token at which each sentence starts, and at last the part's end."""
    document_ends: np.ndarray
    """For each sentence, the first sentence of the next document."""
    firsts: np.ndarray
    stops: np.ndarray
    """A chunk is the sentences from its first up to its stop."""
    rooms: np.ndarray
    """The most tokens that the example made of a chunk may hold."""
    documents: np.ndarray
    """The document that each chunk starts in, counted up."""
    order: np.ndarray
    """The chunks, shuffled. Neighbours in this order may be taken together."""

    def text_ends(self, stops: np.ndarray) -> np.ndarray:
        """The token at which the sentences before each stop end, without the [SEP] that closes a document."""
        return self.edges[stops] - (self.document_ends[stops - 1] == stops)


def chunks_of(shard: Shard, part: Part, settings: SentenceFormat, room: int, *keys: int) -> Chunks:
    """`room` is the number of tokens of text in a sequence, and `keys` seed the draws."""
    edges = _edges(shard, part, room)
    documents = np.searchsorted(shard.document_starts, edges[:-1], side="right")
    ends = np.searchsorted(documents, documents, side="right")
    rooms = np.full(len(documents), room)
    if settings.format == "segment_pair":
        places = np.arange(len(rooms))
        short = 2 + (mix(*keys, _SHORT_LENGTH, places) % np.uint64(room - 1)).astype(np.int64)
        rooms = np.where(mix(*keys, _SHORT, places) / 2**64 < settings.short_share, short, rooms)
    if settings.has_pairs:
        firsts, stops = _reaching(edges, ends, rooms if settings.format == "segment_pair" else np.zeros_like(rooms))
    else:
        firsts, stops = _fitting(
            edges, ends if settings.format == "doc_sentences" else np.full_like(ends, len(ends)), room
        )
    return Chunks(edges, ends, firsts, stops, rooms[firsts], documents[firsts], permutation(len(firsts), *keys, _ORDER))


def _edges(shard: Shard, part: Part, longest: int) -> np.ndarray:
    """A sentence that no sequence can hold counts as several of equal length, so that none of it is lost."""
    starts = part.start + np.flatnonzero(shard.sentence_starts(part.start, part.stop))
    lengths = np.diff(starts, append=part.stop)
    counts = -(-lengths // longest)
    sentences = np.repeat(np.arange(len(starts)), counts)
    within = np.arange(len(sentences)) - (np.cumsum(counts) - counts)[sentences]
    return np.append(starts[sentences] + lengths[sentences] * within // counts[sentences], part.stop)


@compiled
def _fitting(edges: np.ndarray, limits: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    """RoBERTa's chunks: as many whole sentences as fit, up to each first sentence's limit."""
    cuts, count = np.zeros(len(limits) + 1, np.int64), 0
    while cuts[count] < len(limits):
        first = cuts[count]
        stop = first + 1
        while stop < limits[first] and edges[stop + 1] - edges[first] <= room:
            stop += 1
        count += 1
        cuts[count] = stop
    return cuts[:count], cuts[1 : count + 1]


@compiled
def _reaching(edges: np.ndarray, ends: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """BERT's chunks: two sentences of a document, and more until they reach the first one's entry of `lengths`."""
    firsts, stops = np.empty(len(ends), np.int64), np.empty(len(ends), np.int64)
    count = first = 0
    while first < len(ends):
        stop = min(first + 2, ends[first])
        while stop < ends[first] and edges[stop] - edges[first] < lengths[first]:
            stop += 1
        is_left_over = stop == first + 1 and first > 0 and ends[first - 1] == stop
        firsts[count], stops[count] = first - 1 if is_left_over else first, stop
        count, first = count + 1, stop
    return firsts[:count], stops[:count]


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
        settings: SentenceFormat,
        separator: int,
    ) -> None:
        super().__init__(parts, weights, cut, seed, cache)
        self._settings, self._separator = settings, separator
        self._places = count_sequences(self._parts, cut)
        self._grows = settings.format in ("doc_sentences", "sentence_pair")
        self._chunks_in = lru_cache(3 * SHARDS_PER_WINDOW)(self._divide)

    def examples(self, positions: np.ndarray) -> Examples:
        parts, numbers, visits = examples = super().examples(positions)
        if not self._grows:  # Places become chunks in `rows`, so that a rank need not read the others' shards.
            return examples
        chunks, places = self._count_chunks(parts), self._places[parts]
        firsts = numbers * chunks // places
        counts = (numbers + 1) * chunks // places - firsts
        numbers = np.arange(counts.sum()) + np.repeat(firsts + counts - np.cumsum(counts), counts)
        return Examples(np.repeat(parts, counts), numbers, np.repeat(visits, counts))

    def _count_chunks(self, parts: np.ndarray) -> np.ndarray:
        touched, which = np.unique(parts, return_inverse=True)
        return np.array([len(self._chunks(index).order) for index in touched.tolist()], np.int64)[which]

    def rows(self, examples: Examples) -> Rows:
        if not self._grows:
            parts, numbers, visits = examples
            visits, numbers = np.divmod(visits * self._places[parts] + numbers, self._count_chunks(parts))
            examples = Examples(parts, numbers, visits)
        keys = self._keys(examples)
        spans = self._spans(examples, keys)
        widths = spans.stops - spans.starts + 1  # A separator stays in the gap between two spans.
        lengths, places = widths.sum(axis=1) - 1, widths.cumsum(axis=1) - widths
        # Rows of a like length share a micro-batch, which is then only as wide as they need.
        order = np.argsort(lengths, kind="stable")
        targets = np.broadcast_to(np.argsort(order)[:, None], places.shape)
        copies = np.stack([targets, places, spans.starts, spans.stops], axis=-1).reshape(-1, 4)
        shape = len(keys), self._cut.width
        rows = Rows(np.full(shape, self._separator, np.int32), np.zeros(shape, bool), lengths[order], keys[order])
        for index, wanted in rows_by_part(spans.parts.ravel()):
            shard = self._shard(index)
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
        return self._shard(index), self._chunks(index)

    def _chunks(self, index: int) -> Chunks:
        return self._chunks_in(self._parts.beside(index))[index]

    def _divide(self, indices: range) -> dict[int, Chunks]:
        shard, room = Shard(self._cache.open(self._parts[indices[0]].file)), self._cut.width - self._settings.has_pairs
        return {
            index: chunks_of(shard, self._parts[index], self._settings, room, self._seed, index) for index in indices
        }


def rows_by_part(parts: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((index, np.flatnonzero(parts == index)) for index in np.unique(parts).tolist())


@compiled
def _copy(tokens: np.ndarray, bits: np.ndarray, spans: np.ndarray, rows: np.ndarray, word_starts: np.ndarray) -> None:
    for row, first, start, stop in spans:
        for place in range(start, stop):
            rows[row, first + place - start] = tokens[place]
            word_starts[row, first + place - start] = bits[place >> 3] >> (7 - (place & 7)) & 1


# Masking takes the numbers below these from the same keys.
_LABEL, _DRAWS = 100, 101
_SEAM, _OTHER, _OTHER_SEAM, _TRIMS = range(4)


def is_negative(keys: np.ndarray) -> np.ndarray:
    """The label of each row: 1 where its second segment is from another document, or where the two are swapped."""
    return (mix(keys, _LABEL) >> np.uint64(63)).astype(np.int64)


class PairSequences(SentenceSequences):
    def _spans(self, examples: Examples, keys: np.ndarray) -> Spans:
        task, negative = self._settings.sentence_task, is_negative(keys).astype(bool)
        draws = mix(keys[:, None], _DRAWS, np.arange(_TRIMS + 2))
        spans, rooms = Spans.of(examples, segments=2), np.empty(len(keys), np.int64)
        for index, rows in rows_by_part(examples.parts):
            shard, chunks = self._read(index)
            chosen = chunks.order[examples.numbers[rows]]
            cuts = _split(shard, chunks, chosen, draws[rows, _SEAM])
            spans.starts[rows], spans.stops[rows], rooms[rows] = cuts[:, :2], cuts[:, 1:], chunks.rooms[chosen]
            if task == "nsp" and (wanted := negative[rows]).any():
                rows, lengths = rows[wanted], cuts[wanted, 2] - cuts[wanted, 1]
                unrelated = self._unrelated(index, shard, chosen[wanted], lengths, draws[rows])
                spans.parts[rows, 1], spans.starts[rows, 1], spans.stops[rows, 1] = unrelated
        spans = _shorten(spans, rooms, draws[:, _TRIMS:])
        if task == "sop":
            for values in spans:
                values[negative] = values[negative, ::-1]
        return spans

    def _unrelated(
        self, index: int, shard: Shard, chosen: np.ndarray, lengths: np.ndarray, draws: np.ndarray
    ) -> tuple[int, np.ndarray, np.ndarray]:
        """Second segments of chunks of other documents, so that only its content tells each from a true one."""
        chunks = self._chunks(index)
        if chunks.documents[0] != chunks.documents[-1]:
            low, high = (chunks.documents.searchsorted(chunks.documents[chosen], side) for side in ("left", "right"))
            others = _below(len(chunks.order) - (high - low), draws[:, _OTHER])
            others += (high - low) * (others >= low)
        elif len(self._parts) > 1:
            index = (index + 1) % len(self._parts)
            shard, chunks = self._read(index)
            others = _below(len(chunks.order), draws[:, _OTHER])
        else:
            raise InputError("nsp needs a second document, and the training text is one", "objective.sentence_task")
        _, starts, stops = _split(shard, chunks, others, draws[:, _OTHER_SEAM]).T
        if self._settings.format == "segment_pair":
            document_ends = chunks.text_ends(chunks.document_ends[chunks.firsts[others]])
            stops = np.minimum(np.maximum(stops, starts + lengths), document_ends)
        return index, starts, stops


def _below(limits: np.ndarray | int, draws: np.ndarray) -> np.ndarray:
    return (draws % np.asarray(limits, np.uint64)).astype(np.int64)


def _split(shard: Shard, chunks: Chunks, chosen: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """For each chunk: its start, a random seam between two of its sentences, and its end."""
    firsts, stops = chunks.firsts[chosen], chunks.stops[chosen]
    seams = firsts + 1 + _below(np.maximum(stops - firsts - 1, 1), draws)
    cuts = np.stack([chunks.edges[firsts], chunks.edges[seams], chunks.text_ends(stops)], axis=1)
    # A document of one sentence is cut between words. BERT makes it a negative, which upsets the labels' balance.
    _cut_between_words(cuts, np.flatnonzero(seams == stops), shard.packed_word_starts, draws.copy())
    return cuts


@compiled
def _cut_between_words(cuts: np.ndarray, rows: np.ndarray, bits: np.ndarray, draws: np.ndarray) -> None:
    for row in rows:
        start, _, end = cuts[row]
        words = [place for place in range(start + 1, end) if bits[place >> 3] >> (7 - (place & 7)) & 1]
        cuts[row, 1] = words[np.int64(draws[row] % np.uint64(len(words)))] if words else (start + end + 1) // 2


def _shorten(spans: Spans, rooms: np.ndarray, draws: np.ndarray) -> Spans:
    """BERT's rule: while a pair is too long, the longer segment loses a token, at its front or its back."""
    lengths = spans.stops - spans.starts
    first = np.minimum(lengths[:, 0], np.maximum(rooms - lengths[:, 1], (rooms + 1) // 2))
    kept = np.stack([first, np.minimum(lengths[:, 1], rooms - first)], axis=1)
    words, rest = np.divmod(lengths - kept, 64)
    coins = draws & ((np.uint64(1) << rest.astype(np.uint64)) - np.uint64(1))  # One for each token, up to 63 of them.
    starts = spans.starts + 32 * words + np.bitwise_count(coins)
    return Spans(spans.parts, starts, starts + kept)
