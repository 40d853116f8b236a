"""Which writing system a character or a text is in, as an ISO 15924 code such as `Latn`."""

from __future__ import annotations

from contextlib import suppress
from functools import cache

import numpy as np
import regex

from orchestrator.corpus.words import IDEOGRAPH, LETTER, UNSPACED, character_classes, code_points

HAN, UNWRITTEN = "Hani", "Zyyy"
# Japanese mixes its scripts, and Unicode gives simplified and traditional characters one.
_FAMILIES = dict.fromkeys(("Hira", "Kana", "Hrkt", "Jpan", "Hans", "Hant"), HAN) | {"Kore": "Hang"}
_LETTERS_PER_IDEOGRAPH = 3
_SAMPLED_CHARACTERS = 500


@cache
def _scripts() -> regex.Pattern[str]:
    from langcodes.data_dicts import ALL_SCRIPTS

    groups = []
    for code in sorted(ALL_SCRIPTS):
        with suppress(regex.error):  # ISO 15924 also has scripts that Unicode lacks.
            groups.append(regex.compile(rf"(?P<{code}>\p{{Script={code}}})").pattern)
    return regex.compile("|".join(groups))


@cache
def script_of_character(character: str) -> str:
    found = _scripts().match(character)
    return _FAMILIES.get(found.lastgroup, found.lastgroup) if found else UNWRITTEN


def script_of(text: str) -> str:
    """That of most letters. A script's code points lie together, so the median letter is one of those."""
    points = code_points(text[:: len(text) // _SAMPLED_CHARACTERS + 1])
    classes = character_classes()[points]
    weights = (classes == LETTER) + (classes == UNSPACED) + _LETTERS_PER_IDEOGRAPH * (classes == IDEOGRAPH)
    letters = np.sort(np.repeat(points, weights))
    return script_of_character(chr(letters[len(letters) // 2])) if len(letters) else UNWRITTEN


def is_written_in(text: str, script: str) -> bool:
    if script_of(text) != _FAMILIES.get(script, script):
        return False
    if script not in ("Hans", "Hant"):
        return True
    simplified, traditional = (len(text.encode(name, "ignore")) for name in ("gb2312", "big5"))
    return simplified >= traditional if script == "Hans" else traditional >= simplified
