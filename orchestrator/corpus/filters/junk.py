"""Drops what is no text in any genre. Length, punctuation and vocabulary say nothing here, so tweets and code pass."""

from __future__ import annotations

from collections.abc import Iterator

from orchestrator.config.corpus import Junk
from orchestrator.corpus.document import Check, Document, at_least, at_most
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.filters.gopher_repetition import ngram_characters
from orchestrator.corpus.words import SPACE, character_classes, code_points, members_of

_CONTENT = r"[\p{L}\p{M}\p{N}\p{Extended_Pictographic}\p{Regional_Indicator}]"
_UNREADABLE = r"[\p{Cc}\p{Co}\ufffd]"
_RUN_WORDS = 10


def apply(document: Document, settings: Junk, context: Context) -> Iterator[Check]:
    points = code_points(document.text)
    points = points[character_classes().take(points) != SPACE]
    yield at_most("max_unreadable", float(members_of(_UNREADABLE).take(points).mean()), settings.max_unreadable)
    yield at_least("min_content", float(members_of(_CONTENT).take(points).mean()), settings.min_content)
    hashes, lengths, _ = document.words
    repeated = max(int((points[1:] == points[:-1]).sum()), ngram_characters(hashes, lengths, _RUN_WORDS, False))
    yield at_most("max_repeated", repeated / len(points), settings.max_repeated)
