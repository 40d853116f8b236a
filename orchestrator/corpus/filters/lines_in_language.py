"""Keeps the long lines whose language is wanted and certain, as in OSCAR 2019 (Ortiz Suárez et al. 2019)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from orchestrator.config.corpus import UNKNOWN, LinesInLanguage
from orchestrator.corpus.document import Check, Document, Label
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.filters.language import check_label


def apply(document: Document, settings: LinesInLanguage, context: Context) -> Iterator[Check]:
    lines = document.text.split("\n")
    long_lines = [line for line in lines if len(line) > settings.long_line_length]
    yield Check("long_line_length", bool(long_lines), max(map(len, lines)), settings.long_line_length)
    labels = document.line_labels = {line: context.identify(line) for line in long_lines}
    kept = [line for line in long_lines if _is_wanted(labels[line], settings, context)]
    if not kept:
        longest = labels[max(long_lines, key=len)]
        yield from check_label(longest, settings, context)
        yield Check("unidentified", False)
    sizes: Counter[str] = Counter()
    for line in kept:
        sizes[labels[line].language] += len(line)
    language = sizes.most_common(1)[0][0]
    weight = sum(len(line) * labels[line].score for line in kept if labels[line].language == language)
    document.text, document.label = "\n".join(kept), Label(language, round(weight / sizes.total(), 4))


def _is_wanted(label: Label, settings: LinesInLanguage, context: Context) -> bool:
    return label.language != UNKNOWN and all(check.passed for check in check_label(label, settings, context))
