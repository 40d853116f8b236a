"""Repairs mojibake, HTML entities, ligatures, line breaks and control characters with ftfy."""

from __future__ import annotations

import re

import ftfy

from orchestrator.config.corpus import FixUnicode
from orchestrator.corpus.document import Document
from orchestrator.corpus.filtering import Context

# Some repairs take quadratic time, so they get short stretches, which end at a space or a line break where possible.
_STRETCH = re.compile(r".{1,2000}(?:[ \n]|\Z)|.{2000}", re.DOTALL)


def apply(document: Document, settings: FixUnicode, context: Context) -> None:
    # Curly quotes and full-width punctuation are how many languages are rightly written.
    repairs = ftfy.TextFixerConfig(
        uncurl_quotes=False, fix_character_width=False, normalization=settings.normal_form, explain=False
    )
    document.text = "".join(ftfy.fix_text(stretch, repairs) for stretch in _STRETCH.findall(document.text))
