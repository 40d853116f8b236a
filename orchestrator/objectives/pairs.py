"""Pairs of segments, for BERT's next-sentence prediction and ALBERT's sentence order."""

from __future__ import annotations

import numba
import numpy as np

from orchestrator.errors import InputError
from orchestrator.objectives.chunks import Chunks
from orchestrator.objectives.order import Examples
from orchestrator.objectives.randomness import mix
from orchestrator.objectives.sentences import SentenceSequences, Spans, rows_by_part
from orchestrator.tokenization.shards import Shard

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


@numba.njit(cache=True, nogil=True)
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
