"""Finds where sentences start, by rules that know initials, abbreviations, ordinals and hard-wrapped lines."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
import regex

from orchestrator.tokenization.cutting import Cut

# Only those that seldom end a sentence, and that a capital or a number often follows.
_ABBREVIATIONS = {
    "": "dr prof mr mrs st vs ca cf fig vol pp nr",
    "en": "ms messrs mt gen gov rep sen rev col capt lt sgt hon jan feb aug sept oct nov dec approx ft",
    "nl": "dhr mevr mw drs ir ing ds jhr bijv bv blz nl resp art zg zgn vgl jl",
    "de": "hr fr bzw vgl bspw ggf evtl sog inkl abs bd mio mrd geb hl dipl",
    "fr": "mm mme mmes mlle mgr ste av chap env",
    "it": "sig sigg dott avv ing on geom rag pag art cap cav",
    "fi": "esim mm ns ks vrt klo noin tri hra rva",
}
_KNOWN = {language: frozenset(f"{words} {_ABBREVIATIONS['']}".split()) for language, words in _ABBREVIATIONS.items()}
_WRITE_ORDINALS_WITH_A_STOP = ("de", "fi")
_CLOSING = r"\p{Pe}\p{Pf}\p{Pi}\"'"
_CANDIDATE = regex.compile(
    # Latin marks also occur inside numbers and addresses, so they count only before a space. French puts one before ».
    rf"(?V1)(?<![.!?…])(?P<latin>[.!?…]++)[{_CLOSING}]*+(?:[ \xa0\u202f]»(?=\s))?\s++"
    r"|[[\p{Sentence_Terminal}។៕།]--[.!?]]++[\p{Pe}\p{Pf}]*+\s*+"
    r"|\n\s*+"
)
# `re` finds plain characters many times faster than `regex` tries the pattern above.
_MARKS = "".join(regex.findall(r"[\p{Sentence_Terminal}…។៕།\n]", "".join(map(chr, range(0x10000)))))
_MARK = re.compile(f"[{_MARKS}]")
_LAST_WORD = regex.compile(r"(?r)[\p{L}\p{N}]*\Z")
_CONTINUATION = regex.compile(r"[\p{Ps}\p{Pi}\p{Pf}\"'—–\- ]{0,4}\p{Ll}|[,;:]")
_INITIAL = regex.compile(r"[\p{Cased}\p{Arabic}]")
_WRAP = regex.compile(r"\n(?<=[\p{L},] *\r?\n) *\p{Ll}")
_WRAPPED_FROM_SHARE = 0.2


def sentence_offsets(text: str, language: str) -> list[int]:
    """The first character of each sentence but the first."""
    has_capitals = not text.islower()
    is_wrapped = has_capitals and len(_WRAP.findall(text)) > _WRAPPED_FROM_SHARE * text.count("\n")
    offsets = []
    for found in _candidates(text):
        breaks = found[0].count("\n")
        if breaks > 1 or (breaks and not is_wrapped) or not (found["latin"] or found[0][0] == "\n"):
            ends = True
        elif not found["latin"] or (has_capitals and _CONTINUATION.match(text, found.end())):
            ends = False
        else:
            ends = found[0].rstrip() != "." or not _is_shortened(text, found.start(), language)
        if ends and found.end() < len(text):
            offsets.append(found.end())
    return offsets


def _candidates(text: str) -> Iterator[regex.Match[str]]:
    place = len(text) - len(text.lstrip())
    for mark in _MARK.finditer(text, place):
        if mark.start() >= place and (found := _CANDIDATE.match(text, mark.start())):
            place = found.end()
            yield found


def _is_shortened(text: str, stop: int, language: str) -> bool:
    before = text[max(stop - 12, 0) : stop]
    word = _LAST_WORD.search(before)[0]
    if word.isdigit():
        numbers_a_list = not before.removesuffix(word).rpartition("\n")[2].strip()
        return len(word) <= 2 and (numbers_a_list or language in _WRITE_ORDINALS_WITH_A_STOP)
    if len(word) == 1:
        return bool(_INITIAL.match(word)) and before[-2:-1] not in ("'", "’")
    return word.lower() in _KNOWN.get(language, _KNOWN[""])


def sentence_starts(text: str, language: str, cut: Cut, word_starts: np.ndarray) -> np.ndarray:
    """For each piece. A sentence never starts inside a word."""
    starts = np.zeros(len(cut.ids), bool)
    reach = np.maximum.accumulate(np.maximum(cut.ends, cut.starts + 1))
    pieces = np.searchsorted(reach, sentence_offsets(text, language), "right")
    start_of_word = np.maximum.accumulate(np.where(word_starts, np.arange(len(starts)), 0))
    starts[start_of_word[pieces[pieces < len(starts)]]] = True
    starts[:1] = True
    return starts
