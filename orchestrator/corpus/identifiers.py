"""Language identification: a function from a text to its language and a score from 0 to 1."""

from __future__ import annotations

import pycld2
import regex

from orchestrator.config.languages import standard_code
from orchestrator.corpus.document import UNIDENTIFIED, Label

_REFUSED_BY_CLD2 = regex.compile(r"[\p{Cc}\p{Cs}\p{Noncharacter_Code_Point}]")


def identify_with_cld2(text: str) -> Label:
    """The score is the share of the text that is in the language."""
    try:
        _, _, guesses = pycld2.detect(text, isPlainText=True)
    except (pycld2.error, ValueError):
        _, _, guesses = pycld2.detect(_REFUSED_BY_CLD2.sub(" ", text), isPlainText=True)
    language = standard_code(guesses[0][1])
    if language == "un" or language.startswith("xx"):
        return UNIDENTIFIED
    # Simplified and traditional Chinese are two guesses for one language.
    return Label(language, sum(percent for _, code, percent, _ in guesses if standard_code(code) == language) / 100)
