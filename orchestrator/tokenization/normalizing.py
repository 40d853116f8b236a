"""What a tokenizer does to text before it cuts it: casing, accents and control characters."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from functools import cache
from typing import Any

import regex
from tokenizers import Regex, normalizers

from orchestrator.config.tokenizer import TokenizerConfig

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
