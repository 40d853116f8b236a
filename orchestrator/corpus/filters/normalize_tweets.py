"""Normalises tweets as AlBERTo did (Polignano et al. 2019). Hashtags are split at capitals, digits and underscores."""

from __future__ import annotations

import regex

from orchestrator.config.corpus import NoSettings
from orchestrator.corpus.document import Document
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.personal_numbers import replace_phone_numbers
from orchestrator.corpus.words import EMAIL, MENTION, URL

_NUMBER = r"(?<![\w.,])\d++(?:[.,]\d++)*+"
_QUANTITIES = {
    "date": regex.compile(r"\b(?:\d{1,2}[/.-]\d{1,2}[/.-]\d{2,4}|\d{4}-\d\d-\d\d)\b"),
    "time": regex.compile(r"\b(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d)?\b"),
    "percent": regex.compile(rf"{_NUMBER} ?%"),
    "money": regex.compile(rf"\p{{Sc}} ?{_NUMBER}|{_NUMBER} ?\p{{Sc}}"),
    "number": regex.compile(r"\b\d++(?:[.,]\d++)*+\b"),
}
_HASHTAG = regex.compile(r"(?<![\w&])#(\w+)")
_HASHTAG_WORD = regex.compile(r"\p{Lu}+(?![\p{Ll}\p{M}])|\p{Lu}?[\p{Ll}\p{Lo}\p{M}]+|\p{Lu}|\d+")
_KEPT = regex.compile(
    r"</?[a-z]+>|[\p{L}\p{N}][\p{L}\p{M}\p{N}]*|[!?]|(?=\p{Extended_Pictographic}|\p{Regional_Indicator})\X"
)
_STRETCHED = regex.compile(r"(\p{L})\1{2,}")


def apply(document: Document, settings: NoSettings, context: Context) -> None:
    document.text = "\n".join(filter(None, map(_normalize, document.text.split("\n"))))


def _normalize(line: str) -> str:
    line = MENTION.sub(" <user> ", EMAIL.sub(" <email> ", URL.sub(" <url> ", line)))
    line = replace_phone_numbers(line, " <phone> ")
    for tag, pattern in _QUANTITIES.items():
        line = pattern.sub(f" <{tag}> ", line)
    line = _HASHTAG.sub(lambda tag: f" <hashtag> {' '.join(_HASHTAG_WORD.findall(tag[1]))} </hashtag> ", line)
    return _STRETCHED.sub(r"\1\1", " ".join(_KEPT.findall(line.lower())))
