"""Trims the short lines round a page's content, as in OSCAR 22.01 (Abadji et al. 2022)."""

from __future__ import annotations

from collections.abc import Iterator

from orchestrator.config.corpus import LongLines
from orchestrator.corpus.document import Check, Document, at_least
from orchestrator.corpus.filtering import Context


def apply(document: Document, settings: LongLines, context: Context) -> Iterator[Check]:
    lines = document.text.split("\n")
    lengths = [len(line) for line in lines]
    limit = settings.long_line_length / document.profile.density
    long = [index for index, length in enumerate(lengths) if length > limit]
    yield Check("long_line_length", bool(long), max(lengths), limit)
    body = slice(long[0], long[-1] + 1)
    share = sum(lengths[index] for index in long) / sum(lengths[body])
    yield at_least("min_long_line_characters", share, settings.min_long_line_characters)
    document.text = "\n".join(lines[body])
