"""Chooses the characters that get a piece. A large script must leave room for longer pieces."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.errors import InputError
from orchestrator.tokenization.normalizing import JOINERS

CJK = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f"
"""The ideographs that BERT splits, for use in a character class."""
IDEOGRAPH = re.compile(f"[{CJK}]")

_MOST_CHARACTERS_SHARE = 0.75


class Alphabet(NamedTuple):
    kept: list[str]
    spare: list[str]
    """The other characters of the text, commonest first."""
    text: str
    """The text, with a line break in place of each character that was not kept."""


def choose_alphabet(
    text: str, settings: TokenizerConfig, room: int, cost: Callable[[str], int] = lambda character: 1
) -> Alphabet:
    """`room` is the number of pieces that are not reserved, of which a character takes `cost`."""
    points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    counts = np.zeros(0x110000, np.int64)
    np.add.at(counts, points, 1)
    counts[[0, ord("\t"), ord("\n"), ord("\r"), ord("▅")]] = 0  # SentencePiece has its own uses for these.
    if not settings.keeps_spaces:
        counts[[ord(" "), ord("▁")]] = 0
    by_count = [chr(point) for point in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]]
    needed = np.searchsorted(np.cumsum(-np.sort(-counts)), settings.character_coverage * counts.sum()) + 1
    wanted = by_count[:needed]
    if not settings.keeps_spaces:  # With no bytes to fall back on, a rare "Q" or "%" would be lost.
        wanted += [character for character in by_count[needed:] if character.isascii() or character in JOINERS]
    fitting = np.searchsorted(np.cumsum([cost(each) for each in wanted]), int(room * _MOST_CHARACTERS_SHARE), "right")
    kept = wanted[:fitting]
    replacement = np.full(0x110000, ord("\n"), np.uint32)
    unchanged = [*map(ord, kept), ord(" ")]
    replacement[unchanged] = unchanged
    spare = [character for character in by_count if replacement[ord(character)] == ord("\n")]
    return Alphabet(kept, spare, replacement[points].tobytes().decode("utf-32-le"))


def lines_of(text: str) -> list[str]:
    if lines := [line for line in text.split("\n") if line]:
        return lines
    raise InputError("leaves no text to learn from", "tokenizer.sample_bytes")


def check_size(pieces: int, settings: TokenizerConfig, text: str) -> None:
    if pieces < settings.vocab_size:
        message = (
            f"{settings.vocab_size} is more than the text allows: its {len(text):,} characters yield "
            f"at most {pieces} pieces. Lower it, or add text"
        )
        raise InputError(message, "tokenizer.vocab_size")
