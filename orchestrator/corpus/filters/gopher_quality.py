"""The quality rules of Gopher (Rae et al. 2021, appendix A.1.1)."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from orchestrator.config.corpus import GopherQuality
from orchestrator.corpus.document import Check, Document, at_least, at_most
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.words import LETTER, PUNCTUATION


def apply(document: Document, settings: GopherQuality, context: Context) -> Iterator[Check]:
    text, profile = document.text, document.profile
    hashes, lengths, kinds = document.words
    is_word = kinds != PUNCTUATION
    words, tokens = int(np.count_nonzero(is_word)), len(kinds) or 1
    yield at_least("min_words", words, settings.min_words)
    yield at_most("max_words", words, settings.max_words)
    mean_length = int(lengths.sum(where=is_word)) / (words or 1)
    lowest, highest = settings.min_word_length, settings.max_word_length
    yield at_least("min_word_length", mean_length, lowest and lowest * profile.word_length[0])
    yield at_most("max_word_length", mean_length, highest and highest * profile.word_length[1])
    yield at_most("max_hashes", text.count("#") / tokens, settings.max_hashes)
    yield at_most("max_ellipses", (text.count("...") + text.count("…")) / tokens, settings.max_ellipses)
    lines = [line.strip() for line in text.splitlines()]
    bullets = sum(line.startswith(("•", "-")) for line in lines)
    yield at_most("max_bullet_lines", bullets / len(lines), settings.max_bullet_lines)
    unfinished = sum(line.endswith(("...", "…")) for line in lines)
    yield at_most("max_ellipsis_lines", unfinished / len(lines), settings.max_ellipsis_lines)
    alphabetic = int(np.count_nonzero(kinds == LETTER)) / (tokens if profile.as_in_fineweb else words or 1)
    yield at_least("min_alphabetic_words", alphabetic, settings.min_alphabetic_words)
    if profile.stop_words:
        found = (profile.stop_word_hashes[:, None] == hashes).any(axis=1)
        yield at_least("min_stop_words", int(found.sum()), settings.min_stop_words)
