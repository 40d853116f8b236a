"""Divides a part's sentences into chunks, each of which is the text of one example."""

from __future__ import annotations

from typing import NamedTuple

import numba
import numpy as np

from orchestrator.config.objective import ObjectiveConfig
from orchestrator.objectives.randomness import mix, permutation
from orchestrator.tokenization.shards import Part, Shard

_SHORT, _SHORT_LENGTH, _ORDER = range(3)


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


def chunks_of(shard: Shard, part: Part, settings: ObjectiveConfig, room: int, *keys: int) -> Chunks:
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


@numba.njit(cache=True, nogil=True)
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


@numba.njit(cache=True, nogil=True)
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
