"""The special tokens. The defaults are how every vocabulary that we train numbers them."""

from __future__ import annotations

from dataclasses import dataclass

SPELLINGS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
SPACE = "▁"
"""SentencePiece's stand-in for a space."""


def sentinel_spellings(count: int) -> list[str]:
    """In the order of their ids, so `<extra_id_0>` comes last."""
    return [f"<extra_id_{number}>" for number in reversed(range(count))]


@dataclass(frozen=True)
class Vocabulary:
    """What training needs to know of a tokenizer. The `tokenizer` stage keeps it in its summary.

    A pretrained tokenizer's end-of-text token stands in for the roles that it lacks, so they may share one id.
    """

    size: int
    pad: int = 0
    unk: int = 1
    cls: int = 2
    sep: int = 3
    """Also ends each document, and so is a decoder's first and last token."""
    mask: int | None = 4
    sentinels: int = 0
    """Sentinel `n` has the id `size - 1 - n`."""
    others: tuple[int, ...] = ()
    """A pretrained tokenizer's further special ids."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "others", tuple(self.others))  # It is a list in JSON.

    @property
    def special(self) -> tuple[int, ...]:
        """Every special id, once and in order."""
        roles = (number for role in SPELLINGS if (number := getattr(self, role)) is not None)
        return tuple(sorted({*roles, *self.others, *range(self.size - self.sentinels, self.size)}))
