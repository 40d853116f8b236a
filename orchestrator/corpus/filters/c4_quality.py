"""The line and page rules of C4 (Raffel et al. 2020, section 2.2), with the thresholds of its released code."""

from __future__ import annotations

import re
from collections.abc import Iterator

from orchestrator.config.corpus import C4Quality
from orchestrator.corpus.document import Check, Document, Profile, at_least
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.words import is_terminal, sentence_starts, split_words

_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)\]")
_CLOSING_QUOTES = "\"'”’“»«」』"


def apply(document: Document, settings: C4Quality, context: Context) -> Iterator[Check]:
    profile = document.profile
    whole = document.text.lower()
    phrases = [phrase for phrase in map(str.lower, settings.remove_lines_with) if phrase in whole]
    kept, sentences = [], 0
    for raw in document.text.splitlines():
        line = raw.strip()
        if not _has_fitting_words(line, settings, profile):
            continue
        if "[" in line:
            line = _CITATION.sub("", line)
        if settings.sentence_lines_only and profile.punctuated and not _ends_sentence(line):
            continue
        lowered = line.lower()
        if "lorem ipsum" in lowered:
            yield Check("lorem_ipsum", False, line)
        if "javascript" in lowered:
            continue
        if settings.drop_code and "{" in line:
            yield Check("drop_code", False, line)
        if phrases and any(phrase in lowered for phrase in phrases):
            continue
        # Counting stops at the threshold, since it is the slowest part.
        if sentences < (settings.min_sentences or 0):
            sentences += len(sentence_starts(line) if profile.punctuated else line.split())
        kept.append(line)
    yield at_least("min_sentences", sentences, settings.min_sentences)
    document.text = "\n".join(kept).strip()


def _has_fitting_words(line: str, settings: C4Quality, profile: Profile) -> bool:
    if not profile.spaced:
        lengths = split_words(line).lengths
        return len(lengths) >= settings.min_line_words and lengths.max(initial=0) <= settings.max_word_length
    if len(line) > settings.max_word_length and max(map(len, line.split())) > settings.max_word_length:
        return False
    return len(line.split(maxsplit=settings.min_line_words)) >= settings.min_line_words


def _ends_sentence(line: str) -> bool:
    return bool(line) and (line[-1] in _CLOSING_QUOTES or is_terminal(line[-1])) and not line.endswith("...")
