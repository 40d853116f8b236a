"""A document as a shard holds it: its ids, and marks on those that start a word or a sentence."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from orchestrator.store.folder import StoredFile
from orchestrator.tokenization.boundaries import Boundaries
from orchestrator.tokenization.cutting import Cut, GeneralCutter, SentencePieceCutter, open_cutter
from orchestrator.tokenization.sentences import sentence_starts
from orchestrator.tokenization.special import Vocabulary
from orchestrator.tokenization.words import word_starts


class Marked(NamedTuple):
    tokens: np.ndarray
    """Closed by [SEP]."""
    word_starts: np.ndarray
    sentence_starts: np.ndarray


@dataclass
class Marker:
    files: dict[str, StoredFile]
    vocabulary: Vocabulary
    segmenter: str = "none"

    @cached_property
    def cutter(self) -> SentencePieceCutter | GeneralCutter:
        return open_cutter(self.files, self.vocabulary)

    @cached_property
    def _boundaries(self) -> Boundaries | None:
        """Our SentencePiece pieces spell the very text, so they tell its words and bytes without a look at it."""
        is_ours = isinstance(self.cutter, SentencePieceCutter)
        return Boundaries(self.cutter.pieces, self.vocabulary.special) if is_ours else None

    def __call__(self, text: str, language: str, spelt: np.ndarray | None = None) -> Marked:
        """Adds to `spelt`, by id, the bytes of text that the pieces stand for."""
        cut = self.cutter(text)
        tokens = np.append(cut.ids, self.vocabulary.sep)
        if self._boundaries and self.segmenter == "none":
            words = self._boundaries.word_starts(tokens)
        else:
            words = np.append(word_starts(text, cut, self.cutter.continues_word, self.segmenter), True)
        sentences = np.append(sentence_starts(text, language, cut, words[:-1]), not len(cut.ids))
        if spelt is not None and not self._boundaries:
            np.add.at(spelt, cut.ids, _bytes_of(text, cut))
        return Marked(tokens.astype(np.uint16 if self.vocabulary.size <= 1 << 16 else np.uint32), words, sentences)

    def piece_bytes(self, counts: np.ndarray, spelt: np.ndarray) -> np.ndarray:
        """Where spaces or letters are dropped, a piece stands for the mean of the bytes that it was seen to cover."""
        if self._boundaries:
            return self._boundaries.piece_bytes
        unseen = np.array([len(piece) for piece in self.cutter.pieces])
        unseen[list(self.vocabulary.special)] = 0
        return np.where(counts > 0, spelt / np.maximum(counts, 1), unseen).astype(np.float32)


def _bytes_of(text: str, cut: Cut) -> np.ndarray:
    """From the end of the piece before to a piece's own end."""
    encoded = np.frombuffer(text.encode(), np.uint8)
    byte_of_character = np.append(np.flatnonzero(encoded >> 6 != 0b10), len(encoded))
    return np.diff(byte_of_character[np.maximum.accumulate(cut.ends)], prepend=0)
