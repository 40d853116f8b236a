"""Keeps the documents that are in a wanted language."""

from __future__ import annotations

from collections.abc import Iterator

from orchestrator.config.languages import UNKNOWN, Language
from orchestrator.corpus.context import Context
from orchestrator.corpus.document import Check, Document, at_least


def apply(document: Document, settings: Language, context: Context) -> Iterator[Check]:
    if not context.languages:
        return
    language, score = document.identified()
    yield Check("other", context.wants(language), language, ", ".join(context.languages))
    if language != UNKNOWN:
        yield at_least("min_score", score, settings.min_score_of.get(language, settings.min_score))
