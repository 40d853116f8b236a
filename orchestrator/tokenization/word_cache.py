"""Encodes each different word once. The `tokenizers` library spends most of its time on offsets, word after word."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from orchestrator.corpus.words import HASH_START, code_points, mix

_IS_SPACE = np.array([chr(point).isspace() for point in range(0x3002)])  # None is higher.
_BY_CHARACTER = {"BertNormalizer", "Lowercase", "NFC", "NFD", "StripAccents", "Replace"}
_MOST_PIECES = 1 << 20

Encoded = tuple[np.ndarray, np.ndarray, np.ndarray, bool]


def encodes_words_apart(description: bytes) -> bool:
    """Whether a word's pieces never depend on its neighbours: for BERT's and GPT-2's ways to split text, and ours."""
    from orchestrator.tokenization.learners import GPT2_WORD

    tokenizer = json.loads(description)
    normalizers, cuts = (
        _steps(tokenizer[key], name)
        for key, name in (("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers"))
    )
    splits_words = any(
        cut["type"] == "BertPreTokenizer"
        or cut.get("use_regex", cut["type"] == "ByteLevel")
        or cut.get("pattern") == {"Regex": GPT2_WORD}
        for cut in cuts
    )
    return (
        splits_words
        and not any(cut.get("add_prefix_space") or cut["type"] == "Metaspace" for cut in cuts)
        and all(step["type"] in _BY_CHARACTER for step in normalizers)
        and all(token["special"] for token in tokenizer["added_tokens"])
    )


def _steps(part: dict[str, Any] | None, name: str) -> list[dict[str, Any]]:
    return part.get(name, [part]) if part else []


class WordCache:
    def __init__(self, encode: Callable[[str], Encoded]) -> None:
        self._encode, self._known = encode, 0
        self._slots = np.full(2 * _MOST_PIECES, -1, np.int32)
        """A hash table of the words' numbers."""
        self._spellings = np.empty(4 * _MOST_PIECES, np.uint32)
        self._pieces = np.empty((_MOST_PIECES, 3), np.int32)
        """The id, and the offsets within the word."""
        self._letter_edges, self._piece_edges = np.zeros((2, _MOST_PIECES + 1), np.int32)
        """Where each word starts in those two."""

    def __call__(self, text: str) -> Encoded:
        points = code_points(text)
        words, known = _number_words(points, self._slots, self._spellings, self._letter_edges, self._known)
        if known < 0 or (known > self._known and not self._learn(known)):
            self._slots[:], self._known = -1, 0
            return self._encode(text)
        ids, starts, ends = _pieces_of(words, self._pieces, self._letter_edges, self._piece_edges)
        return ids, starts, ends, False

    def _learn(self, known: int) -> bool:
        """The new words are in a text's order, so joined they are cut into the same words."""
        edges, used = self._letter_edges[self._known : known + 1], self._piece_edges[self._known]
        ids, starts, ends, respelt = self._encode(self._spellings[edges[0] : edges[-1]].tobytes().decode("utf-32-le"))
        if respelt or used + len(ids) > len(self._pieces):
            return False
        stops = np.searchsorted(starts, edges - edges[0])
        offsets = np.repeat(edges[:-1] - edges[0], np.diff(stops))
        self._pieces[used : used + len(ids)].T[:] = ids, starts - offsets, ends - offsets
        self._piece_edges[self._known : known + 1], self._known = used + stops, known
        return True


@njit(cache=True)
def _number_words(
    text: np.ndarray, slots: np.ndarray, spellings: np.ndarray, edges: np.ndarray, known: int
) -> tuple[np.ndarray, int]:
    """Each word's number, and how many are known once the new ones are entered: -1 if they find no room."""
    numbers, count, start = np.empty(len(text), np.int32), 0, 0
    while start < len(text):
        stop, digest = _end_of_word(text, start), HASH_START
        for at in range(start, stop):
            digest = mix(digest, np.uint64(text[at]))
        slot = np.int64((digest >> np.uint64(32)) * np.uint64(len(slots)) >> np.uint64(32))
        while slots[slot] >= 0 and not _spells(
            spellings, edges[slots[slot]], edges[slots[slot] + 1], text, start, stop
        ):
            slot = (slot + 1) % len(slots)
        if slots[slot] < 0:
            if known + 1 == len(edges) or edges[known] + stop - start > len(spellings):
                return numbers[:0], -1
            for at in range(start, stop):
                spellings[edges[known] + at - start] = text[at]
            slots[slot], edges[known + 1], known = known, edges[known] + stop - start, known + 1
        numbers[count], count, start = slots[slot], count + 1, stop
    return numbers[:count], known


@njit(inline="always")
def _end_of_word(text: np.ndarray, at: int) -> int:
    """A word has the white space before it. It ends only at a space or a line break, as all pre-tokenizers agree."""
    while True:
        while at < len(text) and _IS_SPACE[min(text[at], len(_IS_SPACE) - 1)]:
            at += 1
        while at < len(text) and not _IS_SPACE[min(text[at], len(_IS_SPACE) - 1)]:
            at += 1
        if at == len(text) or text[at] == 32 or text[at] == 10:
            return at


@njit(inline="always")
def _spells(spellings: np.ndarray, first: int, last: int, text: np.ndarray, start: int, stop: int) -> bool:
    is_same = last - first == stop - start
    for offset in range((stop - start) * is_same):
        is_same &= spellings[first + offset] == text[start + offset]
    return is_same


@njit(cache=True)
def _pieces_of(words: np.ndarray, pieces: np.ndarray, letter_edges: np.ndarray, piece_edges: np.ndarray) -> np.ndarray:
    count = offset = 0
    for word in words:
        count += piece_edges[word + 1] - piece_edges[word]
    found, count = np.empty((3, count), np.int64), 0
    for word in words:
        for piece in range(piece_edges[word], piece_edges[word + 1]):
            found[0, count] = pieces[piece, 0]
            found[1, count], found[2, count] = pieces[piece, 1] + offset, pieces[piece, 2] + offset
            count += 1
        offset += letter_edges[word + 1] - letter_edges[word]
    return found
