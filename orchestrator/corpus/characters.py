"""Tables over all code points, which let the compiled kernels treat every script alike."""

from __future__ import annotations

import sys
from functools import cache

import numpy as np
import regex

SPACE, LETTER, DIGIT, PUNCTUATION, SYMBOL, IDEOGRAPH, UNSPACED = range(7)
"""Ideographs (with kana) and the unspaced letters of South-East Asia are written with no spaces between words."""

SKIP, BREAK, ALONE = 0, 32, 1 << 30
"""In a folding table: a character that is ignored, one that ends a word, and the flag of one that is a word itself."""

IDEOGRAPHS = r"\p{Han}\p{Hiragana}\p{Katakana}ー"
UNSPACED_LETTERS = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
UNSPACED_RANGES = r"\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""Roughly those two and Hangul, for the standard `re`."""
# Writers of Hebrew and Arabic may add these or leave them out. Other marks spell the word.
_OPTIONAL_MARKS = r"[\u0591-\u05bd\u0640\u064b-\u065f\u0670\p{Cf}]"
_SIGNS = r"[\p{Sm}\p{Sc}%&*/^\-]"
# The planes above hold only tags, variation selectors and private use.
_ASSIGNED = 0x40000


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


@cache
def _all_characters() -> str:
    return np.arange(_ASSIGNED, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _assign(table: np.ndarray, pattern: str, value: int) -> None:
    for run in regex.finditer(f"(?V1){pattern}+", _all_characters()):
        table[run.start() : run.end()] = value


@cache
def character_classes() -> np.ndarray:
    table = np.full(sys.maxunicode + 1, SYMBOL, np.uint8)
    _assign(table, r"[\p{L}\p{M}\u00ad\u200c\u200d]", LETTER)
    _assign(table, rf"[[{IDEOGRAPHS}]&&\p{{L}}]", IDEOGRAPH)
    _assign(table, rf"[[{UNSPACED_LETTERS}]&&[\p{{L}}\p{{M}}]]", UNSPACED)
    _assign(table, r"\p{N}", DIGIT)
    _assign(table, r"[\p{P}\p{Cc}$+<=>^`|~´]", PUNCTUATION)
    _assign(table, r"[\s\x1c-\x1f]", SPACE)
    return table


def count_classes(text: str) -> np.ndarray:
    return np.bincount(character_classes()[code_points(text)], minlength=UNSPACED + 1)


@cache
def members_of(pattern: str) -> np.ndarray:
    """Whether each code point matches a character class."""
    table = np.zeros(sys.maxunicode + 1, bool)
    _assign(table, pattern, True)
    return table


def _lower_case() -> np.ndarray:
    table = np.arange(sys.maxunicode + 1, dtype=np.uint32)
    for match in regex.finditer(r"\p{Cased}", _all_characters()):
        table[match.start()] = ord(match[0].lower()[0])
    table[ord("ς")] = ord("σ")
    classes = character_classes()
    table[(classes == IDEOGRAPH) | (classes == UNSPACED)] |= ALONE
    table[classes == SPACE] = BREAK
    return table


@cache
def loose_folding() -> np.ndarray:
    """For near-duplicates: case, punctuation and optional marks make no difference. Numbers and accents do."""
    table = _lower_case()
    table[(character_classes() == PUNCTUATION) & ~members_of(_SIGNS)] = BREAK
    table[members_of(_SIGNS)] |= ALONE
    _assign(table, _OPTIONAL_MARKS, SKIP)
    return table


@cache
def case_folding(punctuation: int) -> np.ndarray:
    """Only case makes no difference. `punctuation` is SKIP or BREAK."""
    table = _lower_case()
    table[character_classes() == PUNCTUATION] = punctuation
    return table
