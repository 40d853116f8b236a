"""Where sentences end, in any script."""

from __future__ import annotations

import regex

_TERMINAL = r"\p{Sentence_Terminal}។៕།"
_CLOSING = r"\p{Pe}\p{Pf}\p{Pi}\"'"
# Latin marks also occur inside numbers and addresses, so they end a sentence only before a space. An initial does not.
_BOUNDARY = regex.compile(
    rf"(?V1)(?:[.!?](?<!\b\p{{Lu}}\.)[{_CLOSING}]*+\s++|[[{_TERMINAL}]--[.!?]]++[{_CLOSING}]*+\s*+)"
)
_TERMINAL_MARK = regex.compile(f"[{_TERMINAL}]")
_SENTENCE_END = regex.compile(rf"[{_TERMINAL}…]\s?[{_CLOSING}]*\s*$")


def is_terminal(character: str) -> bool:
    return _TERMINAL_MARK.match(character) is not None


def ends_sentence(line: str) -> bool:
    return _SENTENCE_END.search(line[-10:]) is not None


def sentence_starts(line: str) -> list[int]:
    return [0, *(boundary.end() for boundary in _BOUNDARY.finditer(line) if boundary.end() < len(line))]
