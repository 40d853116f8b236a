"""Cuts text into ids with any tokenizer, and says where in the text each one lies."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import sentencepiece
from tokenizers import Tokenizer, models

from orchestrator.store.folder import StoredFile
from orchestrator.tokenization.conversion import ORIGIN
from orchestrator.tokenization.text import Vocabulary

# SentencePiece's 32-bit sums stay exact over this much text. No piece spans a line break, so cuts there are free.
_PASSAGE = re.compile(r"(?:[^\n]*\n){1,20}|[^\n]+")


class Cut(NamedTuple):
    ids: np.ndarray
    starts: np.ndarray
    """The character at which each piece starts. The pieces of one character all start there."""
    ends: np.ndarray
    respelt: bool = False
    """The tokenizer took some text for a special token, and that has been undone."""


def open_cutter(files: Mapping[str, StoredFile], vocabulary: Vocabulary) -> SentencePieceCutter | GeneralCutter:
    if "tokenizer.model" in files and ORIGIN not in files:
        return SentencePieceCutter(files["tokenizer.model"].read())
    return GeneralCutter(files["tokenizer.json"].read(), vocabulary)


class SentencePieceCutter:
    def __init__(self, model: bytes) -> None:
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.pieces: list[str] = self._processor.id_to_piece(list(range(self._processor.vocab_size())))
        self.continues_word = np.zeros(len(self.pieces), bool)
        self._characters = np.array([self._count_characters(number) for number in range(len(self.pieces))])

    def _count_characters(self, number: int) -> int:
        """Of the bytes of a character, the first counts for it."""
        piece = self.pieces[number]
        return int(piece[3] not in "89AB") if self._processor.is_byte(number) else len(piece)

    def __call__(self, text: str) -> Cut:
        passages = map(self._processor.encode, _PASSAGE.findall(text))
        ids = np.fromiter(itertools.chain.from_iterable(passages), np.int64)
        lengths = self._characters[ids]
        if lengths.sum() != len(text):  # Characters were dropped or taken apart with the accents.
            return self._with_own_offsets(text)
        ends = np.cumsum(lengths)
        return Cut(ids, ends - np.maximum(lengths, 1), ends)

    def _with_own_offsets(self, text: str) -> Cut:
        """Four times as slow."""
        ids: list[int] = []
        offsets = [_array([])]
        for passage in _PASSAGE.finditer(text):
            encoded = self._processor.encode(passage[0], return_type="offset_mapping")
            ids += encoded["ids"]
            offsets.append(_array(encoded["offsets"]) + passage.start())
        return Cut(np.array(ids, np.int64), *np.concatenate(offsets).T)


class GeneralCutter:
    def __init__(self, description: bytes, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer = Tokenizer.from_buffer(description)
        tokenizer.encode_special_tokens = True
        tokenizer.post_processor = None  # RoBERTa's would trim the offsets.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.pieces: list[str] = [tokenizer.id_to_token(number) or "" for number in range(vocabulary.size)]
        mark = tokenizer.model.continuing_subword_prefix if isinstance(tokenizer.model, models.WordPiece) else None
        self.continues_word = np.array([bool(mark) and piece.startswith(str(mark)) for piece in self.pieces])
        self._unknown, self._special = vocabulary.unk, set(vocabulary.special)

    def __call__(self, text: str) -> Cut:
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        found = ids = encoded.ids
        offsets = encoded.offsets
        if not self._special.isdisjoint(ids):
            spelt = [
                (part, span)
                for number, span in zip(ids, offsets, strict=True)
                for part in (self._as_text(number, text[slice(*span)]) if number in self._special else (number,))
            ]
            ids, offsets = [number for number, _ in spelt], [span for _, span in spelt]
        starts, ends = _array(offsets).T
        return Cut(np.array(ids, np.int64), starts, ends, ids != found)

    def _as_text(self, number: int, text: str) -> list[int]:
        """XLM-R's and T5's special tokens are also pieces of their unigram model, which finds them in any text."""
        if number == self._unknown and self.pieces[number] not in text:
            return [number]
        return [token.id for character in self.pieces[number] for token in self._tokenizer.model.tokenize(character)]


def _array(offsets: list[tuple[int, int]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(offsets), np.int64, 2 * len(offsets)).reshape(-1, 2)
