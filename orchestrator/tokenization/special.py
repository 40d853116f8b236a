"""The special tokens, as every vocabulary that we train numbers them."""

from __future__ import annotations

from dataclasses import dataclass

SPELLINGS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
SPACE = "▁"
"""SentencePiece's stand-in for a space."""


@dataclass(frozen=True)
class Vocabulary:
    """What training needs to know of a tokenizer. The `tokenizer` stage keeps it in its summary."""

    size: int
    pad: int = 0
    unk: int = 1
    cls: int = 2
    sep: int = 3
    """Also ends each document, and so is a decoder's first and last token."""
    mask: int = 4

    @property
    def special(self) -> tuple[int, ...]:
        return tuple(getattr(self, role) for role in SPELLINGS)
