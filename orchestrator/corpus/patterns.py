"""Patterns that several filters share. Each starts only at a boundary and is bounded, so none takes quadratic time."""

from __future__ import annotations

import re

from orchestrator.corpus.characters import UNSPACED_RANGES

# Chinese and Thai put no space before an address, so their letters cannot be part of one.
_ALPHANUMERIC = rf"[^\W{UNSPACED_RANGES}]"
_LOCAL = rf"(?:{_ALPHANUMERIC}|[.%+-])"

URL = re.compile(r"(?:https?://|\bwww\.)[^\s<>\"]*[^\s<>\".,;:!?)\]،]", re.IGNORECASE)
EMAIL = re.compile(rf"(?<!{_LOCAL}){_LOCAL}{{1,64}}+@(?:(?:{_ALPHANUMERIC}|-){{1,63}}+\.){{1,8}}[A-Za-z]{{2,24}}")
MENTION = re.compile(r"(?<![\w@])@\w{1,50}")

_PHONE = re.compile(
    r"""(?=[+(0-9])(?<![A-Za-z0-9_+/=-])(?<![0-9][.,])(?:
        \+[1-9][0-9]{0,2}(?:[ .-]?\([0-9]{1,4}\))?(?:[ ./-]?[0-9]){6,12}      # international
        | (?:1[ .-])?(?:\([2-9][0-9]{2}\)[ ]?|[2-9][0-9]{2}[.-])[0-9]{3}[ .-][0-9]{4}  # North American
        | (?<![0-9][ ])(?:\(0[1-9][0-9]{0,3}\)|0[1-9][0-9]{0,3})  # national, with the trunk prefix 0
          [ ./-]{0,3}[0-9]{2,8}(?:[ .-][0-9]{2,5}){0,3}
    )(?![A-Za-z0-9_%]|[.,:-][0-9])""",
    re.VERBOSE,
)
_DATE = re.compile(r"\d\d[./-]\d\d[./-](?:19|20)\d\d\b")


def replace_phone_numbers(text: str, replacement: str) -> str:
    def replace(match: re.Match[str]) -> str:
        is_phone = 9 <= sum(map(str.isdigit, match[0])) <= 15 and not _DATE.match(match[0])
        return replacement if is_phone else match[0]

    return _PHONE.sub(replace, text)
