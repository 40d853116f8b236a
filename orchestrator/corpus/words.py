"""Splits text into words for the quality filters.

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

_HYPHEN, _SLASH, _BRACKET, _COLON = map(ord, "-/):")
_STOP, _APOSTROPHE, _SEPARATOR = 1, 2, 3
_MARKS = dict.fromkeys("'’", _APOSTROPHE) | dict.fromkeys(",/:<>=–—…", _SEPARATOR) | {".": _STOP}
_OTHER = ord(max(_MARKS)) + 1
_ROLES = np.array([_MARKS.get(chr(point), 0) for point in range(_OTHER + 1)], np.uint8)
# These keep their full stop, as initials do.
_ABBREVIATED = b"Mr Mrs Ms Dr St Jr Prof Gen Gov Rep Sen Rev Mt Co Corp Inc Ltd Bros vs Jan Feb Aug Sept Oct Nov Dec"
_ABBREVIATIONS = np.array([int.from_bytes(word) for word in _ABBREVIATED.split()])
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


@njit(inline="always")
def _end_of_word(text: np.ndarray, classes: np.ndarray, start: int) -> int:
    size, kind, end = len(text), classes[text[start]], start + 1
    if kind >= IDEOGRAPH:
        limit = min(size, start + (_UNSPACED_LETTERS_PER_WORD if kind == UNSPACED else _IDEOGRAPHS_PER_WORD))
        while end < limit and classes[text[end]] == kind:
            end += 1
        return end
    if kind > DIGIT and not _opens_word(text, classes, start):
        return _end_of_mark(text, start)
    is_address = False
    while True:
        while end < size and LETTER <= classes[text[end]] <= DIGIT:
            end += 1
        resume = end
        while resume < size and DIGIT < classes[text[resume]] < IDEOGRAPH:
            resume += 1
        if resume == end:
            return end
        if resume == size or not LETTER <= classes[text[resume]] <= DIGIT:
            return _end_before_marks(text, classes, start, end, resume)
        is_address |= text[end] == _COLON and text[end + 1] == _SLASH
        if not is_address and _splits_word(text, classes, end, resume):
            return end
        end = resume


@njit(inline="always")
def _opens_word(text: np.ndarray, classes: np.ndarray, at: int) -> bool:
    """Whether a mark belongs to what follows it, as in 's, -4 and .5."""
    role = _ROLES[min(text[at], _OTHER)]
    before = classes[text[at - 1]] if at else SPACE
    after = classes[text[at + 1]] if at + 1 < len(text) else SPACE
    if role == _APOSTROPHE:
        return after == LETTER and LETTER <= before <= DIGIT
    return (text[at] == _HYPHEN or role == _STOP) and after == DIGIT and before != DIGIT


@njit(inline="always")
def _end_of_mark(text: np.ndarray, start: int) -> int:
    """A mark stands alone, apart from runs of dots or hyphens and the pairs `):` and `/-`."""
    first, end = text[start], start + 1
    if end < len(text) and ((first == _BRACKET and text[end] == _COLON) or (first == _SLASH and text[end] == _HYPHEN)):
        return end + 1
    while end < len(text) and text[end] == first and (first == _HYPHEN or _ROLES[min(first, _OTHER)] == _STOP):
        end += 1
    return end


@njit(inline="always")
def _end_before_marks(text: np.ndarray, classes: np.ndarray, start: int, end: int, resume: int) -> int:
    """Of the marks from `end` to `resume`, a word keeps those up to a final hyphen, or an abbreviation's full stop."""
    if text[resume - 1] == _HYPHEN:
        return resume
    mark = text[end]
    is_ellipsis = resume > end + 1 and text[end + 1] == mark
    if _ROLES[min(mark, _OTHER)] != _STOP or classes[text[end - 1]] != LETTER or is_ellipsis:
        return end
    spelling = 0
    for index in range(max(start, end - 5), end):
        spelling = spelling << 8 | min(text[index], 255)
    is_abbreviation = end == start + 1 or text[end - 2] == mark
    for known in _ABBREVIATIONS:
        is_abbreviation |= known == spelling
    return end + is_abbreviation


@njit(inline="always")
def _splits_word(text: np.ndarray, classes: np.ndarray, end: int, resume: int) -> bool:
    """Whether the marks from `end` to `resume` part the letters or digits on their two sides."""
    mark, before_letter = text[end], classes[text[resume]] == LETTER
    if resume > end + 1:
        return text[end + 1] == mark
    if mark == _HYPHEN:
        return before_letter or classes[text[end - 1]] == DIGIT
    role = _ROLES[min(mark, _OTHER)]
    return role == _APOSTROPHE or (role == _SEPARATOR and before_letter)
