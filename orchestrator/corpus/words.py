"""Splits UTF-8 text into words for the quality filters.

FineWeb's thresholds were set on spaCy's English tokens, so this follows its main habits: punctuation is peeled off
the ends of a word, hyphenated words and contractions are split, and numbers and addresses stay whole.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import njit

from orchestrator.corpus.characters import (
    DIGIT,
    IDEOGRAPH,
    LETTER,
    PUNCTUATION,
    SPACE,
    UNSPACED,
    character_classes,
    code_points,
)

HASH_START = np.uint64(0xCBF29CE484222325)
HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)

_DOT, _COMMA, _HYPHEN, _SLASH, _COLON, _APOSTROPHE, _CURLY_APOSTROPHE = map(ord, ".,-/:'’")
_EN_DASH, _EM_DASH, _ELLIPSIS, _N, _S, _T = map(ord, "–—…nst")
# Without a dictionary, unspaced text is cut into pieces of its usual word length.
_IDEOGRAPHS_PER_WORD = 2
_UNSPACED_LETTERS_PER_WORD = 5


class Words(NamedTuple):
    """One entry for each word or punctuation mark."""

    hashes: np.ndarray
    lengths: np.ndarray
    kinds: np.ndarray
    """LETTER if it holds a letter, PUNCTUATION if it holds nothing else, otherwise DIGIT."""


def split_words(text: str) -> Words:
    return Words(*_split(code_points(text), character_classes()))


@njit(cache=True)
def _split(text: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    size = len(text)
    hashes, lengths, kinds = np.empty(size, np.uint64), np.empty(size, np.int32), np.empty(size, np.uint8)
    count = start = 0
    while start < size:
        if classes[text[start]] == SPACE:
            start += 1
            continue
        end = _end_of_word(text, classes, start)
        digest, kind = HASH_START, PUNCTUATION
        for index in range(start, end):
            digest = (digest ^ np.uint64(text[index])) * HASH_FACTOR
            found = classes[text[index]]
            if found == LETTER or found >= IDEOGRAPH:
                kind = LETTER
            elif found != PUNCTUATION and kind != LETTER:
                kind = DIGIT
        hashes[count], lengths[count], kinds[count] = digest ^ (digest >> np.uint64(32)), end - start, kind
        count += 1
        start = end
    return hashes[:count], lengths[:count], kinds[:count]


@njit(cache=True)
def _end_of_word(text: np.ndarray, classes: np.ndarray, start: int) -> int:
    size, first, kind, end = len(text), text[start], classes[text[start]], start + 1
    if kind >= IDEOGRAPH:
        limit = min(size, start + (_UNSPACED_LETTERS_PER_WORD if kind == UNSPACED else _IDEOGRAPHS_PER_WORD))
        while end < limit and classes[text[end]] == kind:
            end += 1
        return end
    if kind > DIGIT:
        follows_word = start > 0 and classes[text[start - 1]] == LETTER
        is_clitic = first in (_APOSTROPHE, _CURLY_APOSTROPHE) and follows_word
        if not (is_clitic and end < size and classes[text[end]] == LETTER):
            while end < size and text[end] == first and first in (_DOT, _HYPHEN):
                end += 1
            return end
    is_address = False
    while end < size:
        here = classes[text[end]]
        if here in (LETTER, DIGIT):
            end += 1
            continue
        if here == SPACE or here >= IDEOGRAPH or end + 1 == size:
            break
        mark, before, after = text[end], classes[text[end - 1]], classes[text[end + 1]]
        is_address = is_address or (mark == _COLON and text[end + 1] == _SLASH)
        if after == SPACE or after >= IDEOGRAPH:
            # An initial or a dotted abbreviation keeps its full stop.
            if mark == _DOT and before == LETTER and (end == start + 1 or text[end - 2] == _DOT):
                end += 1
            break
        if not is_address and (after > DIGIT or not _joins(mark, before, after)):
            break
        end += 1
    return end


@njit(cache=True)
def _joins(mark: int, before: int, after: int) -> bool:
    """Whether a mark between two letters or digits leaves them one word."""
    if mark == _HYPHEN:
        return before == LETTER and after == DIGIT
    if mark in (_APOSTROPHE, _CURLY_APOSTROPHE, _ELLIPSIS):
        return False
    if mark in (_COMMA, _SLASH, _COLON, _EN_DASH, _EM_DASH):
        return after == DIGIT
    return True
