"""Puts WordPiece ids together into words again, and spells those in bytes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

PADDING, WORD_START, WORD_END, CHARACTERS = range(256, 260)
CONTINUATION = "##"


class Words(NamedTuple):
    of_pieces: np.ndarray
    """For each piece, the number of its word in its row."""
    ids: np.ndarray
    """For each word, the id of its piece, or -1 if it has several."""
    counts: np.ndarray


class Speller:
    def __init__(self, pieces: Sequence[str], special: Collection[int], width: int) -> None:
        """A word is spelt in `width` characters, with the marks for its start and its end. A longer one is cut."""
        self._width = width
        self._continues = np.array([piece.startswith(CONTINUATION) and piece != CONTINUATION for piece in pieces])
        self._is_special = np.isin(np.arange(len(pieces)), list(special))
        # No UTF-8 text has the byte 255, so no word is spelt as a special token is.
        spelt = [
            b"\xff" * bool(is_special) + piece[2 * continues :].encode()
            for piece, continues, is_special in zip(pieces, self._continues, self._is_special, strict=True)
        ]
        self._lengths = np.array([len(text) for text in spelt])
        self._starts, self._bytes = np.cumsum(self._lengths) - self._lengths, np.frombuffer(b"".join(spelt), np.uint8)

    def words(self, pieces: np.ndarray, present: np.ndarray) -> Words:
        """Padding follows the text."""
        opens = (
            ~self._continues[pieces] | np.pad(self._is_special[pieces], ((0, 0), (1, 0)), constant_values=True)[:, :-1]
        )
        opens &= present
        numbers, counts = np.cumsum(opens, axis=1) - 1, opens.sum(1)
        ids = np.full((len(pieces), counts.max()), -1)
        is_whole = opens & np.pad(opens | ~present, ((0, 0), (0, 1)), constant_values=True)[:, 1:]
        ids[np.nonzero(is_whole)[0], numbers[is_whole]] = pieces[is_whole]
        return Words(numbers, ids, counts)

    def spell(self, pieces: np.ndarray, present: np.ndarray, words: Words) -> np.ndarray:
        """`[rows, words, width]`."""
        owners = (words.of_pieces + words.ids.shape[1] * np.arange(len(pieces))[:, None])[present]
        lengths = self._lengths[pieces[present]]
        steps = np.arange(lengths.sum())
        text = self._bytes[steps + np.repeat(self._starts[pieces[present]] - (np.cumsum(lengths) - lengths), lengths)]
        owners = np.repeat(owners, lengths)
        sizes = np.bincount(owners, minlength=words.ids.size)
        places = 1 + steps - (np.cumsum(sizes) - sizes)[owners]
        fits = places < self._width - 1
        characters = np.full((words.ids.size, self._width), PADDING)
        characters[:, 0] = WORD_START
        characters[owners[fits], places[fits]] = text[fits]
        characters[np.arange(len(sizes)), np.minimum(sizes + 1, self._width - 1)] = WORD_END
        return characters.reshape(*words.ids.shape, self._width)
