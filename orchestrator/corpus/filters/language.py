"""Keeps the documents that are in a wanted language."""

from __future__ import annotations

from collections.abc import Iterator

from orchestrator.config.corpus import UNKNOWN, DocumentLanguage, Language
from orchestrator.corpus.document import UNIDENTIFIED, Check, Document, Label, at_least
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.words import IDEOGRAPH, LETTER, MENTION, UNSPACED, URL, count_classes

_FEW_LETTERS = 200
"""With fewer letters than this, identifiers often give no answer, or a wrong one."""
_MIXED_SCORE = 0.25
"""A mixed text stays if the wanted languages have this score together."""
_CLEAR_SCORE = 0.5
"""A short text goes only if another language has this score."""


def apply(document: Document, settings: DocumentLanguage, context: Context) -> Iterator[Check]:
    document.label = context.identify(document.text)
    if context.languages and not all(check.passed for check in check_label(document.label, settings, context)):
        stays = False
        if settings.keep_unsure:
            document.label, stays = _second_opinion(document.text, context)
        if not stays:
            yield from check_label(document.label, settings, context)
    if settings.label_lines:
        document.line_labels = label_lines(document, context)


def _second_opinion(text: str, context: Context) -> tuple[Label, bool]:
    """A new label for a doubtful text, and whether it stays. It does unless it is clearly in another language."""
    text = MENTION.sub(" ", URL.sub(" ", text))
    counts = count_classes(text)
    is_short = counts[LETTER] + counts[UNSPACED] + 3 * counts[IDEOGRAPH] < _FEW_LETTERS
    # A long text gets no hint, since one for Czech would let in all of Slovak.
    guesses = context.guess(text, context.languages if is_short else ())
    wanted = [label for label in guesses if context.wants(label.language)]
    if sum(label.score for label in wanted) >= _MIXED_SCORE:
        return wanted[0], True
    return (UNIDENTIFIED, True) if is_short and guesses[0].score < _CLEAR_SCORE else (guesses[0], False)


def check_label(label: Label, settings: Language, context: Context) -> Iterator[Check]:
    yield Check("other", context.wants(label.language), label.language, ", ".join(context.languages))
    if label.language != UNKNOWN:
        yield at_least("min_score", label.score, settings.min_score_of.get(label.language, settings.min_score))


def label_lines(document: Document, context: Context) -> dict[str, Label]:
    return {line: context.identify(line) for line in set(document.text.split("\n")) if line.strip()}
