"""The rules that FineWeb added (Penedo et al. 2024, section 3.6)."""

from __future__ import annotations

from collections.abc import Iterator

from orchestrator.config.corpus import FinewebQuality
from orchestrator.corpus.document import Check, Document, at_least, at_most
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.filters.gopher_repetition import repeats
from orchestrator.corpus.words import ends_sentence, is_terminal, sentence_starts


def apply(document: Document, settings: FinewebQuality, context: Context) -> Iterator[Check]:
    text, profile = document.text, document.profile
    lines = [line for line in text.split("\n") if line and not line.isspace()]
    if profile.punctuated:
        sentences = sum(
            is_terminal(line.rstrip()[-1]) or (not profile.as_in_fineweb and _is_prose(line)) for line in lines
        )
        yield at_least("min_sentence_lines", sentences / len(lines), settings.min_sentence_lines)
    short_length = settings.short_line_length / profile.density
    short = sum(len(line) <= short_length for line in lines)
    yield at_most("max_short_lines", short / len(lines), settings.max_short_lines)
    newlines = text.count("\n")
    repeated = repeats(lines)[1] / (len(text) - newlines)
    yield at_most("max_repeated_line_characters", repeated, settings.max_repeated_line_characters)
    yield at_most("max_newlines", newlines / (len(document.words.kinds) or 1), settings.max_newlines)


def _is_prose(line: str) -> bool:
    """Allows for a closing quote, and for a byline after several sentences."""
    return ends_sentence(line) or len(sentence_starts(line)) > 3
