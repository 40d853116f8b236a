"""Keeps the documents that are in a wanted language."""

from __future__ import annotations

from collections.abc import Iterator

from orchestrator.config.languages import UNKNOWN, DocumentLanguage, Language
from orchestrator.corpus.context import Context
from orchestrator.corpus.document import Check, Document, Label, at_least


def apply(document: Document, settings: DocumentLanguage, context: Context) -> Iterator[Check]:
    document.label = context.identify(document.text)
    if context.languages:
        yield from check_label(document.label, settings, context)
    if settings.label_lines:
        document.line_labels = label_lines(document, context)


def check_label(label: Label, settings: Language, context: Context) -> Iterator[Check]:
    yield Check("other", context.wants(label.language), label.language, ", ".join(context.languages))
    if label.language != UNKNOWN:
        yield at_least("min_score", label.score, settings.min_score_of.get(label.language, settings.min_score))


def label_lines(document: Document, context: Context) -> dict[str, Label]:
    return {line: context.identify(line) for line in set(document.text.split("\n")) if line.strip()}
