"""What an edit did to a text, in pieces that are short enough to show."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher

from orchestrator.corpus.characters import UNSPACED_RANGES

_WORD = re.compile(rf"[^\s{UNSPACED_RANGES}]+|.", re.DOTALL)
_MOST_COMPARED = 2000
"""Comparing takes quadratic time, so longer stretches of lines or words are reported as one change."""


@dataclass
class Change:
    by: str
    before: str
    after: str


def changes(by: str, before: str, after: str) -> Iterator[Change]:
    """Lines that were removed or added come whole, and of a line that was rewritten only the words that differ."""
    for old_lines, new_lines in _differences(before.split("\n"), after.split("\n")):
        if len(old_lines) != len(new_lines):
            yield Change(by, *("".join(f"{line}\n" for line in lines) for lines in (old_lines, new_lines)))
            continue
        for old, new in zip(old_lines, new_lines, strict=True):
            for old_words, new_words in _differences(_WORD.findall(old), _WORD.findall(new)):
                yield Change(by, "".join(old_words), "".join(new_words))


def _differences(old: list[str], new: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    start, end, shortest = 0, 0, min(len(old), len(new))
    while start < shortest and old[start] == new[start]:
        start += 1
    while start + end < shortest and old[-1 - end] == new[-1 - end]:
        end += 1
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    if max(len(old), len(new)) > _MOST_COMPARED:
        yield old, new
        return
    for tag, old_start, old_stop, new_start, new_stop in SequenceMatcher(str.isspace, old, new).get_opcodes():
        if tag != "equal":
            yield old[old_start:old_stop], new[new_start:new_stop]
