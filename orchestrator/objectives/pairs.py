"""Pairs of segments, for BERT's next-sentence prediction and ALBERT's sentence order."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from orchestrator.errors import InputError
from orchestrator.objectives.chunks import Chunks
from orchestrator.objectives.order import Examples
from orchestrator.objectives.randomness import mix
from orchestrator.objectives.sentences import SentenceSequences, Span, text_end
from orchestrator.tokenization.shards import Shard

# Masking takes the numbers below these from the same keys.
_LABEL, _DRAWS = 100, 101

Reader = Callable[[int], tuple[Shard, Chunks]]


def is_negative(keys: np.ndarray) -> np.ndarray:
    """The label of each row: 1 where its second segment is from another document, or where the two are swapped."""
    return (mix(keys, _LABEL) >> np.uint64(63)).astype(np.int64)


class PairSequences(SentenceSequences):
    def _spans(self, examples: Examples, keys: np.ndarray) -> list[list[Span]]:
        read, task = lru_cache(None)(self._read), self._settings.sentence_task
        all_draws = mix(keys[:, None], _DRAWS, np.arange(5)).tolist()
        rows = zip(
            examples.parts.tolist(), examples.numbers.tolist(), is_negative(keys).tolist(), all_draws, strict=True
        )
        spans = []
        for index, number, negative, (cut, other, other_cut, *trims) in rows:
            shard, chunks = read(index)
            chunk = chunks.order.item(number)
            start, seam, stop = _split(shard, chunks, chunk, cut)
            pair = [(shard, start, seam), (shard, seam, stop)]
            if negative and task == "nsp":
                pair[1] = self._unrelated(read, index, chunk, stop - seam, other, other_cut)
            pair = _shorten(pair, chunks.rooms.item(chunk), trims)
            spans.append(pair[::-1] if negative and task == "sop" else pair)
        return spans

    def _unrelated(self, read: Reader, index: int, chunk: int, length: int, draw: int, cut: int) -> Span:
        """The second segment of a chunk of another document, so that only its content tells it from a true one."""
        shard, chunks = read(index)
        document = chunks.documents.item(chunk)
        low, high = chunks.documents.searchsorted((document, document + 1)).tolist()
        if others := len(chunks.order) - (high - low):
            other = draw % others
            other += (high - low) * (other >= low)
        elif len(self._parts) > 1:
            shard, chunks = read((index + 1) % len(self._parts))
            other = draw % len(chunks.order)
        else:
            raise InputError("nsp needs a second document, and the training text is one", "objective.sentence_task")
        _, start, stop = _split(shard, chunks, other, cut)
        if self._settings.format == "segment_pair":
            document_end = text_end(chunks, chunks.document_ends.item(chunks.firsts[other]))
            stop = min(max(stop, start + length), document_end)
        return shard, start, stop


def _split(shard: Shard, chunks: Chunks, chunk: int, draw: int) -> tuple[int, int, int]:
    """A chunk's start, a random seam between two of its sentences, and its end."""
    first, stop = chunks.firsts.item(chunk), chunks.stops.item(chunk)
    start, end = chunks.edges.item(first), text_end(chunks, stop)
    if stop - first > 1:
        return start, chunks.edges.item(first + 1 + draw % (stop - first - 1)), end
    # A document of one sentence is cut between words. BERT makes it a negative, which upsets the labels' balance.
    (words,) = shard.word_starts(start + 1, max(end, start + 1)).nonzero()
    return start, start + 1 + words.item(draw % len(words)) if len(words) else (start + end + 1) // 2, end


def _shorten(pair: list[Span], room: int, draws: list[int]) -> list[Span]:
    """BERT's rule: while the pair is too long, the longer segment loses a token, at its front or its back."""
    lengths = [stop - start for _, start, stop in pair]
    if sum(lengths) <= room:
        return pair
    first = min(lengths[0], max(room - lengths[1], (room + 1) // 2))
    shortened = []
    for (shard, start, stop), kept, draw in zip(pair, (first, room - first), draws, strict=True):
        words, rest = divmod(stop - start - kept, 64)
        start += 32 * words + (draw & ((1 << rest) - 1)).bit_count()  # One coin for each token, up to 63 of them.
        shortened.append((shard, start, start + kept))
    return shortened
