"""Finds where words and sentences start in a run of token ids, from what each piece spells."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from orchestrator.tokenization.special import SPACE

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han. They write no spaces, so each piece counts as a word.
_SPACELESS = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_SPACELESS_LEAD_BYTES = range(0xE3, 0xEA)
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_SENTENCE_END = re.compile(r"[.!?…؟۔।][\"'”’»)\]]*\Z")
_SPACELESS_SENTENCE_END = re.compile(r"[。！？][」』”’）]*\Z")
_BRACKETS = "」』”’）"


def _stands_alone(character: str) -> bool:
    """Punctuation is a word of its own, as in BERT."""
    return bool(_SPACELESS.match(character)) or unicodedata.category(character)[0] in "PSZC"


class Boundaries:
    def __init__(self, pieces: Sequence[str], special: Sequence[int]) -> None:
        matches = [_BYTE.fullmatch(piece) for piece in pieces]
        byte = np.array([int(match[1], 16) if match else -1 for match in matches])
        # A byte of a longer character reads as a letter here, and the lines below see to the rest.
        texts = [
            piece.replace(SPACE, " ") if value < 0 else chr(value) if value < 0x80 else "x"
            for piece, value in zip(pieces, byte, strict=True)
        ]
        for number in special:
            texts[number] = "\n"
        self.piece_bytes = np.array([len(text.encode()) for text in texts], np.int64)
        self.piece_bytes[list(special)] = 0
        self._opens_word = np.array([_stands_alone(text[0]) for text in texts]) | np.isin(byte, _SPACELESS_LEAD_BYTES)
        self._closes_word = np.array([_stands_alone(text[-1]) for text in texts])
        self._blank = np.array([not text.strip(" ") for text in texts])
        self._newline = np.array([text == "\n" for text in texts])
        self._ends_sentence = np.array([bool(_SENTENCE_END.search(text)) for text in texts])
        self._ends_spaceless = np.array([bool(_SPACELESS_SENTENCE_END.search(text)) for text in texts])
        self._closing = np.array([text[0] in f"{_BRACKETS}。！？" for text in texts])
        self._brackets = np.array([not text.strip(_BRACKETS) for text in texts])
        self._may_open_sentence = np.array([text[0] == " " and not text.lstrip()[:1].islower() for text in texts])
        self._initial = np.array([len(text.strip()) == 1 and text.isupper() for text in texts])

    def word_starts(self, tokens: np.ndarray) -> np.ndarray:
        starts = np.ones(len(tokens), bool)
        before, after = tokens[:-1], tokens[1:]
        # A bare space belongs to the word that follows it, like the space inside a piece.
        starts[1:] = (self._opens_word[after] | self._closes_word[before]) & (
            ~self._blank[before] | self._newline[after]
        )
        return starts

    def sentence_starts(self, tokens: np.ndarray) -> np.ndarray:
        """After a line break, and after a sentence's last mark unless an initial precedes it or lower case follows."""
        starts = np.ones(len(tokens), bool)
        before, after = tokens[:-1], tokens[1:]
        after_stop = self._ends_sentence[before] & self._may_open_sentence[after]
        after_stop[1:] &= ~self._initial[tokens[:-2]]
        last_before_brackets = np.maximum.accumulate(np.where(self._brackets[before], 0, np.arange(len(before))))
        after_spaceless_stop = self._ends_spaceless[before[last_before_brackets]] & ~self._closing[after]
        starts[1:] = (self._newline[before] | after_stop | after_spaceless_stop) & ~self._newline[after]
        return starts
