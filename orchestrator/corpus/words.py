"""Characters, words, sentences and hashes of runs of words, in any script.

FineWeb's thresholds were set on spaCy's English tokens, so this follows its main habits: punctuation is peeled off
the ends of a word, hyphenated words and contractions are split, and numbers and addresses stay whole. Where a script
has no spaces, ICU's dictionaries find the words. Tibetan has none there, so its words are its syllables.
"""

from __future__ import annotations

import re
import sys
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex
from numba import njit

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
    # Khmer may part words with a zero-width space, Ethiopic with two dots, and Tibetan parts syllables with one.
    _assign(table, r"[\s\x1c-\x1f\u200b\u1361\u0f0b\u0f0c]", SPACE)
    return table


_FIRST_UNSPACED, _PUNCTUATION_BLOCK = 0xE00, 0x20
_NO_BREAKS = np.zeros(0, bool)


def unspaced_breaks(points: np.ndarray) -> np.ndarray:
    """Whether a word of a script without spaces starts or ends before each code point. Empty if there is none."""
    if not _has_unspaced(points, character_classes()):
        return _NO_BREAKS
    from icu4py.breakers import WordBreaker

    unspaced = character_classes()[points] >= IDEOGRAPH
    # ICU sees only those runs, each followed by one space.
    shown = np.flatnonzero(unspaced | np.append(False, unspaced[:-1]))
    runs = np.where(unspaced, points, np.uint32(32))[shown].tobytes().decode("utf-32-le")
    lengths = np.fromiter(map(len, WordBreaker(runs, "")), np.int64)
    breaks = np.diff(unspaced, prepend=False)
    breaks[shown[np.cumsum(lengths) - lengths]] = True
    return breaks


def with_spaces(text: str) -> str:
    breaks = np.flatnonzero(unspaced_breaks(code_points(text))).tolist()
    return " ".join(text[start:stop] for start, stop in pairwise([0, *breaks, len(text)]))


@njit(cache=True)
def _has_unspaced(points: np.ndarray, classes: np.ndarray) -> bool:
    found = False
    for index in range(len(points)):  # Many at a time. Most text has nothing this high but quotes and dashes.
        found |= (points[index] >= _FIRST_UNSPACED) & (points[index] >> 8 != _PUNCTUATION_BLOCK)
    highest = 0
    for point in points[: len(points) * found]:
        highest = max(highest, classes[point])
    return highest >= IDEOGRAPH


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
    table[character_classes() == SPACE] = BREAK
    return table


@cache
def loose_folding() -> np.ndarray:
    """For near-duplicates: case, punctuation and optional marks make no difference. Numbers and accents do."""
    table = _lower_case()
    table[(character_classes() == PUNCTUATION) & ~members_of(_SIGNS)] = BREAK
    table[members_of(_SIGNS)] |= ALONE
    _assign(table, rf"[{_OPTIONAL_MARKS}--\u200b]", SKIP)
    return table


@cache
def case_folding(punctuation: int) -> np.ndarray:
    """Only case makes no difference. `punctuation` is SKIP or BREAK."""
    table = _lower_case()
    table[character_classes() == PUNCTUATION] = punctuation
    return table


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


class SplitWords(NamedTuple):
    """One entry for each word or punctuation mark."""

    hashes: np.ndarray
    lengths: np.ndarray
    kinds: np.ndarray
    """LETTER if it holds a letter, PUNCTUATION if it holds nothing else, otherwise DIGIT."""


def split_words(text: str) -> SplitWords:
    points = code_points(text)
    return SplitWords(*_split(points, character_classes(), unspaced_breaks(points)))


def spell_words(text: str, words: SplitWords) -> list[str]:
    points = code_points(text)
    solid = points[character_classes()[points] != SPACE].tobytes().decode("utf-32-le", "surrogatepass")
    return [solid[start:stop] for start, stop in pairwise([0, *np.cumsum(words.lengths).tolist()])]


@njit(cache=True)
def _split(text: np.ndarray, classes: np.ndarray, breaks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    size = len(text)
    hashes, lengths, kinds = np.empty(size, np.uint64), np.empty(size, np.int32), np.empty(size, np.uint8)
    count = start = 0
    while start < size:
        if classes[text[start]] == SPACE:
            start += 1
            continue
        plain, digest = start, HASH_START  # Most words are only letters, and are hashed as their end is found.
        while plain < size and classes[text[np.uint64(plain)]] == LETTER:
            plain, digest = plain + 1, (digest ^ np.uint64(text[np.uint64(plain)])) * HASH_FACTOR
        if plain > start and (plain == size or classes[text[plain]] == SPACE):
            end = plain
        elif classes[text[start]] >= IDEOGRAPH:
            end = start + 1
            while end < size and not breaks[end]:
                end += 1
        else:
            end = _end_of_word(text, classes, start)
        kind = LETTER if plain > start else PUNCTUATION
        for index in range(plain, end):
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


_TERMINAL = r"\p{Sentence_Terminal}។៕།"
_CLOSING = r"\p{Pe}\p{Pf}\p{Pi}\"'"
# Latin marks also occur inside numbers and addresses, so they end a sentence only before a space. An initial does not.
_BOUNDARY = regex.compile(
    rf"(?V1)(?:[.!?](?<!\b\p{{Lu}}\.)[{_CLOSING}]*+\s++|[[{_TERMINAL}]--[.!?]]++[{_CLOSING}]*+\s*+)"
)
_TERMINAL_MARK = regex.compile(f"[{_TERMINAL}]")
_SENTENCE_END = regex.compile(rf"[{_TERMINAL}…]\s?[{_CLOSING}]*\s*$")


@cache
def is_terminal(character: str) -> bool:
    return _TERMINAL_MARK.match(character) is not None


def ends_sentence(line: str) -> bool:
    return _SENTENCE_END.search(line[-10:]) is not None


def sentence_starts(line: str) -> list[int]:
    return [0, *(boundary.end() for boundary in _BOUNDARY.finditer(line) if boundary.end() < len(line))]


_SECOND_FACTOR = np.uint64(0xD6E8FEB86659FD93)


def folded_words(text: str, folding: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each word: its hash, its start, its end, and a second, independent hash."""
    points = code_points(text)
    return _fold(points, folding, unspaced_breaks(points))


@njit(cache=True)
def _fold(text: np.ndarray, folding: np.ndarray, breaks: np.ndarray) -> tuple[np.ndarray, ...]:
    size = len(text)
    hashes, checks = np.empty(size, np.uint64), np.empty(size, np.uint64)
    starts, ends = np.empty(size, np.uint32), np.empty(size, np.uint32)
    count, previous, digest, check = 0, np.int64(BREAK), HASH_START, HASH_START
    for index in range(size):
        folded = np.int64(folding[text[index]])
        if len(breaks) and breaks[index]:
            previous = np.int64(BREAK)
        if folded == SKIP:
            continue
        if folded != BREAK:
            if previous == BREAK or (previous | folded) & ALONE:
                digest, check, starts[count] = HASH_START, HASH_START, index
                count += 1
            digest = (digest ^ np.uint64(folded)) * HASH_FACTOR
            check = (check + np.uint64(folded)) * _SECOND_FACTOR
            check ^= check >> np.uint64(32)
            hashes[count - 1], checks[count - 1], ends[count - 1] = digest, check, index + 1
        previous = folded
    return hashes[:count], starts[:count], ends[:count], checks[:count]


@njit(inline="always")
def mix(digest: np.uint64, value: np.uint64) -> np.uint64:
    digest = (digest ^ value) * HASH_FACTOR
    return digest ^ (digest >> np.uint64(32))


@njit(inline="always")
def shingle(words: np.ndarray, start: int, n: int) -> np.uint64:
    digest = HASH_START
    for index in range(start, start + n):
        digest = mix(digest, words[index])
    return digest


@njit(cache=True)
def shingles(words: np.ndarray, n: int) -> np.ndarray:
    """One hash for each run of n words."""
    hashes = np.empty(max(len(words) - n + 1, 0), np.uint64)
    for start in range(len(hashes)):
        hashes[start] = shingle(words, start, n)
    return hashes


class Ngrams:
    def __init__(self, words: SplitWords) -> None:
        self._words = words.hashes, words.lengths, _longest_recurring(words.hashes)

    def commonest(self, n: int) -> int:
        """The characters in all uses of the commonest n-gram."""
        return _ngram_characters(*self._words, n, True)

    def repeated(self, n: int) -> int:
        """The characters in n-grams that repeat one before them."""
        return _ngram_characters(*self._words, n, False)


@njit
def _empty_table(entries: int) -> tuple[np.ndarray, np.uint64]:
    """The keys of a hash table, and the shift that turns a key into its slot."""
    bits = 4
    while 1 << bits < 3 * entries:
        bits += 1
    return np.zeros(1 << bits, np.uint64), np.uint64(64 - bits)


@njit(inline="always")
def _slot_of(keys: np.ndarray, shift: np.uint64, key: np.uint64) -> np.int64:
    slot = np.int64(key >> shift)
    while keys[slot] != 0 and keys[slot] != key:
        slot = (slot + 1) & (len(keys) - 1)
    return slot


@njit(cache=True)
def _longest_recurring(hashes: np.ndarray) -> np.ndarray:
    """For each word, how long a run that starts there can be and still occur twice: all its pairs of words do."""
    keys, shift = _empty_table(len(hashes))
    lasts, longest = np.empty(len(keys), np.int32), np.ones(len(hashes), np.int32)
    for start in range(len(hashes) - 1):
        key = (hashes[start] * HASH_FACTOR + hashes[start + 1]) * HASH_FACTOR | np.uint64(1)
        slot = _slot_of(keys, shift, key)
        if keys[slot]:
            longest[start] = longest[lasts[slot]] = 2
        keys[slot], lasts[slot] = key, start
    for start in range(len(hashes) - 2, -1, -1):
        longest[start] = 1 + (longest[start] - 1) * longest[start + 1]
    return longest


@njit(cache=True)
def _ngram_characters(hashes: np.ndarray, lengths: np.ndarray, longest: np.ndarray, n: int, top_only: bool) -> int:
    starts: np.ndarray = np.flatnonzero(longest >= n)
    keys, shift = _empty_table(len(starts))
    counts, firsts = np.empty(len(keys), np.int32), np.empty(len(keys), np.int32)
    repeated, resume, top_count, top_start = 0, 0, 1, 0
    for start in starts:
        if start < resume:
            continue
        key = np.uint64(0)
        for index in range(start, start + n):
            key = (key + hashes[index]) * HASH_FACTOR
        key |= np.uint64(1)
        slot = _slot_of(keys, shift, key)
        if not keys[slot]:
            keys[slot], counts[slot], firsts[slot] = key, 0, start
        elif not top_only:
            resume = start + n
            for index in range(start, resume):
                repeated += lengths[index]
        counts[slot] += 1
        if counts[slot] > top_count or (counts[slot] == top_count and firsts[slot] < top_start):
            top_count, top_start = counts[slot], firsts[slot]
    if not top_only or len(hashes) < n:
        return repeated
    return top_count * (n - 1 + lengths[top_start : top_start + n].sum())


@njit(cache=True)
def count_occurring(known: np.ndarray, hashes: np.ndarray) -> int:
    """How many of `known` are among `hashes`."""
    count = 0
    for wanted in known:
        for found in hashes:
            if found == wanted:
                count += 1
                break
    return count


def are_among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each hash is in the sorted array `known`."""
    return (
        known.take(np.searchsorted(known, hashes), mode="clip") == hashes if len(known) else np.zeros(len(hashes), bool)
    )


# Chinese and Thai put no space before an address, so their letters cannot be part of one.
_ALPHANUMERIC = rf"[^\W{UNSPACED_RANGES}]"
_LOCAL = rf"(?:{_ALPHANUMERIC}|[.%+-])"

URL = re.compile(r"(?:https?://|\bwww\.)[^\s<>\"]*[^\s<>\".,;:!?)\]،]", re.IGNORECASE)
EMAIL = re.compile(rf"(?<!{_LOCAL}){_LOCAL}{{1,64}}+@(?:(?:{_ALPHANUMERIC}|-){{1,63}}+\.){{1,8}}[A-Za-z]{{2,24}}")
MENTION = re.compile(r"(?<![\w@])@\w{1,50}")
