"""The document rules of the Finnish BERT (Virtanen et al. 2019)."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import numpy as np

from orchestrator.config.corpus import CharacterRatios
from orchestrator.corpus.document import Check, Document, at_least, at_most
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.words import (
    DIGIT,
    LETTER,
    PUNCTUATION,
    character_classes,
    code_points,
    members_of,
    sentence_starts,
)


def apply(document: Document, settings: CharacterRatios, context: Context) -> Iterator[Check]:
    text, profile = document.text, document.profile
    sentences = sum(len(sentence_starts(line)) for line in text.split("\n") if line.strip())
    yield at_least("min_sentences", sentences, settings.min_sentences)
    yield at_most("max_sentences", sentences, settings.max_sentences)
    points = code_points(text)
    yield at_most("max_upper_case", float(members_of(r"\p{Lu}")[points].mean()), settings.max_upper_case)
    classes = character_classes()[points]
    is_mark = classes == PUNCTUATION
    is_mark[1:-1] &= (classes[:-2] != LETTER) | (
        classes[2:] != LETTER
    )  # As in l'eau, a mark inside a word is spelling.
    shares = {"max_digits": (classes == DIGIT).mean(), "max_punctuation": is_mark.mean()}
    if profile.letters:
        shares["max_foreign_letters"] = _foreign_letters(profile.letters)[points].mean()
    for rule, share in shares.items():
        limit = getattr(settings, rule)
        yield at_most(rule, float(share), limit and limit * profile.density)


@cache
def _foreign_letters(native: str) -> np.ndarray:
    return members_of(r"\p{L}") & ~members_of(f"(?i:[{native}])")
