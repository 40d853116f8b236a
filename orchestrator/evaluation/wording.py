"""What counts as a word when texts are compared, in any script, and whether English's rules apply."""

from __future__ import annotations

import re
import string
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import regex

from orchestrator.config.languages import UNKNOWN
from orchestrator.corpus.characters import IDEOGRAPHS, UNSPACED_LETTERS

_UNSPACED = regex.compile(rf"(?V1)[[{IDEOGRAPHS}{UNSPACED_LETTERS}]&&[\p{{L}}\p{{Nl}}]]\p{{M}}*")
_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_OTHER_PUNCTUATION = regex.compile(r"(?V1)[\p{P}--\p{ASCII}]")
_INVISIBLE = regex.compile(r"\p{Cf}")
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_WORDS_TO_TELL_BY = 8
_ENGLISH_SET_FROM = 0.9


def spaced(text: str) -> str:
    """In a script without spaces, each letter with its marks counts as a word, as in MLQA's and CMRC's scripts."""
    return _UNSPACED.sub(r" \g<0> ", text)


def answer_words(text: str, english: bool) -> list[str]:
    """For English, exactly those of SQuAD's script."""
    if english:
        return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_ASCII_PUNCTUATION)).split()
    return spaced(_OTHER_PUNCTUATION.sub("", _folded(text)).translate(_ASCII_PUNCTUATION)).split()


def summary_words(text: str) -> list[str]:
    """On ASCII text these are rouge-score's own, which would drop every other letter."""
    return _WORD.findall(spaced(_folded(text)))


def for_bleu(text: str) -> str:
    """sacreBLEU's usual tokenizer parts only ASCII punctuation from words."""
    return spaced(_OTHER_PUNCTUATION.sub(r" \g<0> ", text))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold()


def are_english(answers: Sequence[Sequence[str]], contexts: Sequence[str] = ()) -> list[bool]:
    """For each example, by its right answers, and by its context where those are too short to tell.

    In a set that is nearly all English, the rest are quotations and the detector's mistakes.
    """
    found = []
    for own, context in zip(answers, contexts or [""] * len(answers), strict=True):
        answer = max(own, key=len, default="")
        if regex.search(r"\p{L}", answer) and not regex.search(r"\p{Latin}", answer):
            found.append(False)
        else:
            found.append(_is_english(context if context and len(answer.split()) < _WORDS_TO_TELL_BY else answer))
    return [True] * len(found) if sum(found) >= _ENGLISH_SET_FROM * len(found) else found


@lru_cache(256)  # Questions share their passages.
def _is_english(text: str) -> bool:
    from orchestrator.corpus.identifiers import guess_with_cld2

    language = guess_with_cld2(text)[0].language
    return language == "en" or (language == UNKNOWN and text.isascii())
