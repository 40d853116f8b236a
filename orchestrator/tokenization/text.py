"""The special tokens, and what a tokenizer does to text before it learns or cuts it."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import regex
from tokenizers import Regex, normalizers

from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.errors import InputError

SPELLINGS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
SPACE = "▁"
"""SentencePiece's stand-in for a space."""
INSIDE = "##"
"""WordPiece's mark on a piece that does not start a word."""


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


JOINERS = "\u200c\u200d\u180e"
"""Invisible, but part of the spelling of Persian, Sinhala, Malayalam and Mongolian words."""

# The diacritics of European alphabets, the optional vowel points of Hebrew and Arabic, and variation selectors.
# Every other mark spells its word, as the vowel signs of Hindi and Thai and the voicing marks of Japanese do.
_ACCENT = (
    "[\u0300-\u036f\u1ab0-\u1aff\u1dc0-\u1dff\ufe20-\ufe2f"
    "\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u064b-\u0652\u0670\ufe00-\ufe0f\U000e0100-\U000e01ef]"
)
_CONTROL = rf"[\p{{Cc}}\p{{Cf}}\p{{Co}}\x{{fffd}}&&[^\t\n\r{JOINERS}]]"
# The normaliser keeps 16 bytes of offsets for each byte of its input.
_NORMALIZED_AT_ONCE = 1 << 20


def normalizers_of(settings: TokenizerConfig) -> list[Any]:
    return list(_steps(settings.keeps_spaces, settings.splits_cjk, settings.lowercase, settings.strip_accents))


@cache
def _steps(keeps_spaces: bool, splits_cjk: bool, lowercase: bool, strip_accents: bool) -> list[Any]:
    """BERT's normaliser, but without its own cleaning and stripping, which delete joiners and every mark."""
    steps: list[Any] = []
    if not keeps_spaces:
        steps += [normalizers.Replace(Regex(_CONTROL), ""), normalizers.Replace(Regex(r"[^\S ]"), " ")]
    if (spaces_cjk := splits_cjk and not keeps_spaces) or lowercase:
        steps.append(normalizers.BertNormalizer(False, spaces_cjk, strip_accents=False, lowercase=lowercase))
    if strip_accents:
        steps += [normalizers.NFD(), normalizers.Replace(Regex(_loose_accent()), ""), normalizers.NFC()]
    return steps


def _loose_accent() -> str:
    """An accent, unless it makes another letter or sign outside Latin and Greek, as in `й`, `ї` and `≠`."""
    bases: dict[str, str] = defaultdict(str)
    for character, parts in decompositions().items():
        if regex.fullmatch(rf"[^\p{{Latin}}\p{{Greek}}]{_ACCENT}", parts) and not regex.match(r"\p{Sk}", character):
            bases[parts[1]] += parts[0]
    kept = (f"(?<=[{regex.escape(own)}]){accent}" for accent, own in bases.items())
    return f"(?={_ACCENT})(?!{'|'.join(kept)})."


@cache
def decompositions() -> dict[str, str]:
    """The parts of each character that NFC puts together."""
    characters = (chr(point) for point in range(0x20000) if not unicodedata.is_normalized("NFD", chr(point)))
    return {one: unicodedata.normalize("NFD", one) for one in characters if unicodedata.is_normalized("NFC", one)}


def normalize(text: str, settings: TokenizerConfig) -> str:
    """`text` as the tokenizer will see it, but with its line breaks."""
    if not (steps := normalizers_of(settings)):
        return text
    normalizer = normalizers.Sequence(steps)
    if not settings.keeps_spaces:
        return "\n".join(map(normalizer.normalize_str, text.split("\n")))
    starts = range(0, len(text), _NORMALIZED_AT_ONCE)
    return "".join(normalizer.normalize_str(text[start : start + _NORMALIZED_AT_ONCE]) for start in starts)


CJK = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f"
"""The ideographs that BERT splits, for use in a character class."""
IDEOGRAPH = re.compile(f"[{CJK}]")

_MOST_CHARACTERS_SHARE = 0.75
_OWN_SCRIPT_SHARE = 0.002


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
        wanted = list(dict.fromkeys(wanted + _own_letters(by_count, counts, settings.lowercase)))
    fitting = np.searchsorted(np.cumsum([cost(each) for each in wanted]), int(room * _MOST_CHARACTERS_SHARE), "right")
    kept = wanted[:fitting]
    replacement = np.full(0x110000, ord("\n"), np.uint32)
    unchanged = [*map(ord, kept), ord(" ")]
    replacement[unchanged] = unchanged
    spare = [character for character in by_count if replacement[ord(character)] == ord("\n")]
    return Alphabet(kept, spare, replacement[points].tobytes().decode("utf-32-le"))


def _own_letters(by_count: list[str], counts: np.ndarray, lowercase: bool) -> list[str]:
    """The letters of the alphabets that the text is written in, however rare, and then their other case."""
    from orchestrator.corpus.scripts import script_of_character

    letters = [one for one in by_count if unicodedata.category(one)[0] in "LM" and not IDEOGRAPH.match(one)]
    sizes: Counter[str] = Counter()
    for letter in letters:
        sizes[script_of_character(letter)] += counts[ord(letter)]
    least = _OWN_SCRIPT_SHARE * counts.sum()
    own = [letter for letter in letters if sizes[script_of_character(letter)] >= least]
    return own + [other for letter in own if not lowercase and len(other := letter.swapcase()) == 1]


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
