"""Encodes each different word once. The `tokenizers` library spends most of its time on offsets, word after word."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np

# A word with the white space before it. It ends only at a space or a line break, on which all pre-tokenizers agree.
_WORD = re.compile(r"\s*+\S++(?:[^\S \n]\s*+\S*+)*+|\s++")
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
        self._encode = encode
        self._numbers: dict[str, int] = {}
        self._edges = np.zeros(_MOST_PIECES + 1, np.int64)
        """Where each word's pieces start."""
        self._pieces = np.empty((3, _MOST_PIECES), np.int32)
        """The id, and the offsets within the word."""

    def __call__(self, text: str) -> Encoded:
        words = _WORD.findall(text)
        numbers = np.fromiter(map(self._numbers.get, words, repeat(-1)), np.int64, len(words))
        if unknown := [words[place] for place in np.flatnonzero(numbers < 0).tolist()]:
            if not self._learn(list(dict.fromkeys(unknown))):
                return self._encode(text)
            numbers[numbers < 0] = [*map(self._numbers.__getitem__, unknown)]
        lengths = np.fromiter(map(len, words), np.int64, len(words))
        firsts = self._edges[numbers]
        counts = self._edges[numbers + 1] - firsts
        ids, starts, ends = self._pieces.take(
            np.arange(counts.sum()) + np.repeat(firsts + counts - counts.cumsum(), counts), axis=1
        )
        offsets = np.repeat(lengths.cumsum() - lengths, counts)
        return ids.astype(np.int64), starts + offsets, ends + offsets, False

    def _learn(self, words: list[str]) -> bool:
        """They are in a text's order, so joined they are cut into the same words. False if it had to start anew."""
        ids, starts, ends, respelt = self._encode("".join(words))
        known, used = len(self._numbers), self._edges[len(self._numbers)]
        if respelt or max(used + len(ids), known + len(words)) > min(_MOST_PIECES, self._pieces.shape[1]):
            self._numbers.clear()
            return False
        edges = np.cumsum([0, *map(len, words)])
        stops = np.searchsorted(starts, edges)
        offsets = np.repeat(edges[:-1], np.diff(stops))
        self._pieces[:, used : used + len(ids)] = ids, starts - offsets, ends - offsets
        self._edges[known : known + len(words) + 1] = used + stops
        self._numbers.update(zip(words, range(known, known + len(words)), strict=True))
        return True
