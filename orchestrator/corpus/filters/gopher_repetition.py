"""The repetition rules of Gopher (Rae et al. 2021, table A1), counted as FineWeb counted them."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
from numba import njit

from orchestrator.config.corpus import GopherRepetition
from orchestrator.corpus.document import Check, Document, at_most
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.words import HASH_FACTOR

# Spelled with a literal start, which `re` finds several times faster.
_PARAGRAPH_BREAK = re.compile(r"\n\n\n*")
_LINE_BREAK = re.compile(r"\n\n*")


def apply(document: Document, settings: GopherRepetition, context: Context) -> Iterator[Check]:
    text, size = document.text, len(document.text)
    paragraphs = _PARAGRAPH_BREAK.split(text.strip())
    count, characters = repeats(paragraphs)
    yield at_most("max_repeated_paragraphs", count / len(paragraphs), settings.max_repeated_paragraphs)
    yield at_most("max_repeated_paragraph_characters", characters / size, settings.max_repeated_paragraph_characters)
    lines = _LINE_BREAK.split(text)
    count, characters = repeats(lines)
    yield at_most("max_repeated_lines", count / len(lines), settings.max_repeated_lines)
    yield at_most("max_repeated_line_characters", characters / size, settings.max_repeated_line_characters)
    hashes, lengths, _ = document.words
    for n, limit in sorted(settings.max_top_ngram.items()):
        yield at_most(f"max_top_ngram.{n}", ngram_characters(hashes, lengths, n, True) / size, limit)
    for n, limit in sorted(settings.max_repeated_ngrams.items()):
        if not (characters := ngram_characters(hashes, lengths, n, False)):
            break  # No longer run can repeat either.
        yield at_most(f"max_repeated_ngrams.{n}", characters / size, limit)


def repeats(pieces: list[str]) -> tuple[int, int]:
    """How many pieces repeat an earlier one, and how many characters they hold."""
    distinct = set(pieces)
    return len(pieces) - len(distinct), sum(map(len, pieces)) - sum(map(len, distinct))


@njit(cache=True)
def ngram_characters(hashes: np.ndarray, lengths: np.ndarray, n: int, top_only: bool) -> int:
    """The characters in all uses of the commonest n-gram, or else in n-grams that repeat one before them."""
    bits = 4
    while 1 << bits < 2 * len(hashes):
        bits += 1
    keys = np.zeros(1 << bits, np.uint64)
    counts, firsts = np.empty(1 << bits, np.int32), np.empty(1 << bits, np.int32)
    repeated = top_count = top_start = start = 0
    while start + n <= len(hashes):
        key = np.uint64(0)
        for index in range(start, start + n):
            key = (key + hashes[index]) * HASH_FACTOR
        key |= np.uint64(1)
        slot = np.int64(key >> np.uint64(64 - bits))
        while keys[slot] != 0 and keys[slot] != key:
            slot = (slot + 1) & ((1 << bits) - 1)
        if keys[slot] == 0:
            keys[slot], counts[slot], firsts[slot] = key, 0, start
        elif not top_only:
            for index in range(start, start + n):
                repeated += lengths[index]
            start += n
            continue
        counts[slot] += 1
        if counts[slot] > top_count or (counts[slot] == top_count and firsts[slot] < top_start):
            top_count, top_start = counts[slot], firsts[slot]
        start += 1
    if not top_only or top_count == 0:
        return repeated
    characters = n - 1
    for index in range(top_start, top_start + n):
        characters += lengths[index]
    return top_count * characters
