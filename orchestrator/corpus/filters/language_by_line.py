"""A document's language from those of its lines, as in OSCAR 22.01 (Abadji et al. 2022)."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from orchestrator.config.corpus import MULTILINGUAL, UNKNOWN, LanguageByLine
from orchestrator.corpus.document import Check, Document, Label
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.filters.language import check_label, label_lines


def apply(document: Document, settings: LanguageByLine, context: Context) -> Iterator[Check]:
    labels = document.line_labels = label_lines(document, context)
    lines = [line for line in document.text.split("\n") if line in labels]
    sizes: Counter[str] = Counter()
    weights: dict[str, float] = defaultdict(float)
    identified = 0
    for line in lines:
        language, score = labels[line]
        language = language if score >= settings.min_line_score else UNKNOWN
        identified += language != UNKNOWN
        sizes[language] += (size := len(line.encode()))
        weights[language] += size * score
    if len(lines) >= 10 and identified > 0.8 * len(lines) and _is_evenly_mixed(sizes):
        language, weight = MULTILINGUAL, sum(weights.values()) - weights[UNKNOWN]
    else:
        language = sizes.most_common(1)[0][0]
        weight = weights[language]
    document.label = Label(language, round(weight / sizes.total(), 4))
    yield Check("unidentified", language != UNKNOWN, sizes[UNKNOWN] / sizes.total())
    yield from check_label(document.label, settings, context)


def _is_evenly_mixed(sizes: Counter[str]) -> bool:
    known = [size for language, size in sizes.items() if language != UNKNOWN]
    fair_share = sizes.total() / (len(known) + 1)
    return 2 <= len(known) <= 5 and min(known) >= fair_share >= sizes[UNKNOWN]
