"""Finds where words start in a run of our SentencePiece ids, from what each piece spells."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from orchestrator.tokenization.normalizing import JOINERS
from orchestrator.tokenization.special import SPACE
from orchestrator.tokenization.words import SPACELESS

_SPACELESS = re.compile(f"[{SPACELESS}]")
_SPACELESS_LEAD_BYTES = range(0xE3, 0xEA)
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def _stands_alone(character: str) -> bool:
    """Punctuation is a word of its own, as in BERT."""
    is_sign = unicodedata.category(character)[0] in "PSZC" and character not in JOINERS
    return is_sign or bool(_SPACELESS.match(character))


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

    def word_starts(self, tokens: np.ndarray) -> np.ndarray:
        starts = np.ones(len(tokens), bool)
        before, after = tokens[:-1], tokens[1:]
        # A bare space belongs to the word that follows it, like the space inside a piece.
        starts[1:] = (self._opens_word[after] | self._closes_word[before]) & (
            ~self._blank[before] | self._newline[after]
        )
        return starts
