"""The filters that identify languages, and keep the text that is in `corpus.languages`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from orchestrator.config.corpus import MULTILINGUAL, UNKNOWN, Filter, LanguageCode
from orchestrator.corpus.filters import Check, Count, Share, at_least

if TYPE_CHECKING:
    from orchestrator.corpus.document import Document, Label
    from orchestrator.corpus.filtering import Context


_FEW_LETTERS = 200
"""With fewer letters than this, identifiers often give no answer, or a wrong one."""
_MIXED_SCORE = 0.25
"""A mixed text stays if the wanted languages have this score together."""
_CLEAR_SCORE = 0.5
"""A short text goes only if another language has this score."""


class LanguageFilter(Filter):
    """The thresholds that the language filters share."""

    identifies_language = True

    min_score: Share = 0.65
    """The lowest score at which a document counts as one of `corpus.languages`."""
    min_score_of: dict[LanguageCode, Share] = {}
    """Other thresholds for single languages, such as `{af: 0.4}`."""

    def check_label(self, label: Label, context: Context) -> Iterator[Check]:
        yield Check("other", context.wants(label.language), label.language, ", ".join(context.languages))
        if label.language != UNKNOWN:
            yield at_least("min_score", label.score, self.min_score_of.get(label.language, self.min_score))

    def check_script(self, document: Document, context: Context) -> Iterator[Check]:
        from orchestrator.corpus.scripts import is_written_in

        if wanted := context.scripts.get(document.language):
            found = any(is_written_in(document.text, script) for script in wanted)
            yield Check("script", found, document.tag, ", ".join(wanted))


class DocumentLanguage(LanguageFilter):
    """Keeps the documents in `corpus.languages`. It runs first, unless a language filter is listed."""

    keep_unsure: bool | None = None
    """Keeps short and mixed texts unless they are clearly in another language. By default it does so for all but web
    pages, unless a threshold is set here or a published preset is listed.
    """
    label_lines: bool = False
    """Also stores the language and score of each line."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        document.label = context.identify(document.text)
        if context.languages and not all(check.passed for check in self.check_label(document.label, context)):
            stays = False
            if self.keep_unsure:
                document.label, stays = _second_opinion(document.text, context)
            if not stays:
                yield from self.check_label(document.label, context)
        if context.scripts:
            yield from self.check_script(document, context)
        if self.label_lines:
            document.line_labels = label_lines(document, context)

    def resolved(self, lenient: bool) -> Self:
        if self.keep_unsure is not None:
            return self
        has_threshold = bool(self.min_score_of) or self.min_score != LanguageFilter().min_score
        return self.model_copy(update={"keep_unsure": lenient and not has_threshold})


def _second_opinion(text: str, context: Context) -> tuple[Label, bool]:
    """A new label for a doubtful text, and whether it stays. It does unless it is clearly in another language."""
    from orchestrator.corpus.document import UNIDENTIFIED
    from orchestrator.corpus.words import IDEOGRAPH, LETTER, MENTION, UNSPACED, URL, count_classes

    text = MENTION.sub(" ", URL.sub(" ", text))
    counts = count_classes(text)
    is_short = counts[LETTER] + counts[UNSPACED] + 3 * counts[IDEOGRAPH] < _FEW_LETTERS
    # A long text gets no hint, since one for Czech would let in all of Slovak.
    guesses = context.guess(text, context.languages if is_short else ())
    wanted = [label for label in guesses if context.wants(label.language)]
    if sum(label.score for label in wanted) >= _MIXED_SCORE:
        return wanted[0], True
    return (UNIDENTIFIED, True) if is_short and guesses[0].score < _CLEAR_SCORE else (guesses[0], False)


def label_lines(document: Document, context: Context) -> dict[str, Label]:
    return {line: context.identify(line) for line in set(document.text.split("\n")) if line.strip()}


class LanguageByLine(LanguageFilter):
    """A document's language is that of most of its bytes, or `mul` if several share them (Abadji et al. 2022)."""

    min_score: Share = 0.6
    """The lowest confidence of a document: the mean score of its language's lines, over all its bytes."""
    min_line_score: Share = 0.8
    """A line with a lower score stays in the text, unidentified."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        from orchestrator.corpus.document import Label

        labels = document.line_labels = label_lines(document, context)
        lines = [line for line in document.text.split("\n") if line in labels]
        sizes: Counter[str] = Counter()
        weights: dict[str, float] = defaultdict(float)
        identified = 0
        for line in lines:
            language, score = labels[line]
            language = language if score >= self.min_line_score else UNKNOWN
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
        yield from self.check_label(document.label, context)
        yield from self.check_script(document, context)


def _is_evenly_mixed(sizes: Counter[str]) -> bool:
    known = [size for language, size in sizes.items() if language != UNKNOWN]
    fair_share = sizes.total() / (len(known) + 1)
    return 2 <= len(known) <= 5 and min(known) >= fair_share >= sizes[UNKNOWN]


class LinesInLanguage(LanguageFilter):
    """Keeps only the long lines whose language is wanted and certain (Ortiz Suárez et al. 2019)."""

    min_score: Share = 0.8
    """The lowest score at which a line is kept."""
    long_line_length: Count = 100
    """Lines of up to this many characters are removed."""

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        from orchestrator.corpus.document import Label

        lines = document.text.split("\n")
        long_lines = [line for line in lines if len(line) > self.long_line_length]
        yield Check("long_line_length", bool(long_lines), max(map(len, lines)), self.long_line_length)
        labels = document.line_labels = {line: context.identify(line) for line in long_lines}
        kept = [line for line in long_lines if self._is_wanted(labels[line], context)]
        if not kept:
            longest = labels[max(long_lines, key=len)]
            yield from self.check_label(longest, context)
            yield Check("unidentified", False)
        sizes: Counter[str] = Counter()
        for line in kept:
            sizes[labels[line].language] += len(line)
        language = sizes.most_common(1)[0][0]
        weight = sum(len(line) * labels[line].score for line in kept if labels[line].language == language)
        document.text, document.label = "\n".join(kept), Label(language, round(weight / sizes.total(), 4))
        yield from self.check_script(document, context)

    def _is_wanted(self, label: Label, context: Context) -> bool:
        return label.language != UNKNOWN and all(check.passed for check in self.check_label(label, context))
