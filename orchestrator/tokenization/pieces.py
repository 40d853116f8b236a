"""What a tokenizer's pieces spell, so that those of different kinds can be compared."""

from __future__ import annotations

import re
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer, models
from transformers.convert_slow_tokenizer import bytes_to_unicode

from orchestrator.tokenization.text import IDEOGRAPH, SPACE

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_SPACE = bytes_to_unicode()[ord(" ")]


class Pieces:
    """A tokenizer's pieces as the bytes that they spell, with a space before those that start a word."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.ids = tokenizer, tokenizer.get_vocab()
        self._is_byte_level = "ByteLevel" in str(tokenizer.pre_tokenizer) + str(tokenizer.decoder)
        self._continues: str = getattr(tokenizer.model, "continuing_subword_prefix", None) or ""
        self._ends: str = getattr(tokenizer.model, "end_of_word_suffix", None) or ""
        self.marks = (self._is_byte_level, self._continues, self._ends)
        """Two tokenizers that have the same mean the same by a piece."""
        self._added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}

    def spelling(self, piece: str) -> bytes:
        if piece in self._added:
            return piece.encode()
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if self._is_byte_level:
            return bytes(_BYTE_OF[character] for character in piece if character in _BYTE_OF)
        if not (self._continues or self._ends):
            return piece.replace(SPACE, " ").encode()
        if self._continues and piece.startswith(self._continues) and piece != self._continues:
            return piece.removeprefix(self._continues).encode()
        # These tokenizers drop spaces, and most text has none before punctuation or a Chinese character.
        space = " " if piece[:1].isalnum() and not IDEOGRAPH.match(piece) else ""
        return (space + piece.removesuffix(self._ends)).encode()

    def cut(self, spelling: bytes) -> list[int]:
        """The ids for a word or a part of one."""
        if not spelling:
            return []
        if spelling in self._by_spelling and not (self._continues and spelling[:1].isupper()):
            return [self._by_spelling[spelling]]
        try:
            text = spelling.decode()
        except UnicodeDecodeError:  # A part of a character.
            singles = (bytes([byte]) for byte in spelling)
            return [self._by_spelling[single] for single in singles if single in self._by_spelling]
        normalizer, splitter = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        normal = normalizer.normalize_str(text) if normalizer else text
        words = [word for word, _ in splitter.pre_tokenize_str(normal)] if splitter else [normal]
        first, *others = words or [""]
        model = self._tokenizer.model
        if not self._continues:
            # Many tokenizers put a space before any text, which would turn the end of a word into a word.
            marks = (_BYTE_SPACE if self._is_byte_level else SPACE) * (len(text) - len(text.lstrip(" ")) + 1)
            first = first[1:] if first.startswith(marks) else first
        # A capital with no space before it starts a line far more often than it goes on with a word.
        is_inside = self._continues and text[0].isalnum() and not (text[0].isupper() or IDEOGRAPH.match(text))
        tokens = (self._inside_words if is_inside else model).tokenize(first) if first else []
        return [token.id for token in tokens + [token for word in others for token in model.tokenize(word)]]

    @cached_property
    def _by_spelling(self) -> dict[bytes, int]:
        """Of two pieces that spell the same, the one wins that stands for it in most text."""

        def rank(piece: str) -> tuple[bool, ...]:
            is_inside = bool(self._continues) and piece.startswith(self._continues)
            return not _BYTE_PIECE.fullmatch(piece), not is_inside, piece.endswith(self._ends)

        return {self.spelling(piece): self.ids[piece] for piece in sorted(sorted(self.ids), key=rank)}

    @cached_property
    def _inside_words(self) -> Any:
        """WordPiece for text that starts in the middle of a word."""
        inner = {piece: number for piece, number in self.ids.items() if piece.startswith(self._continues)}
        unknown = self._tokenizer.model.unk_token
        pieces = {piece.removeprefix(self._continues): number for piece, number in inner.items()} | inner
        return models.WordPiece(
            pieces | {unknown: self.ids[unknown]}, unk_token=unknown, continuing_subword_prefix=self._continues
        )
