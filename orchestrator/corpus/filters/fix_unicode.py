"""Repairs mojibake, HTML entities, ligatures, line breaks and control characters with ftfy."""

from __future__ import annotations

import ftfy

from orchestrator.config.edits import FixUnicode
from orchestrator.corpus.context import Context
from orchestrator.corpus.document import Document


def apply(document: Document, settings: FixUnicode, context: Context) -> None:
    # Curly quotes and full-width punctuation are how many languages are rightly written.
    repairs = ftfy.TextFixerConfig(
        uncurl_quotes=False, fix_character_width=False, normalization=settings.normal_form, explain=False
    )
    document.text = ftfy.fix_text(document.text, repairs)
