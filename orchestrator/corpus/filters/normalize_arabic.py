"""Normalises Arabic as AraBERT's preprocessor does (Antoun et al. 2020), without its Farasa segmentation."""

from __future__ import annotations

import re

from orchestrator.config.corpus import NoSettings
from orchestrator.corpus.document import Document
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.words import EMAIL, MENTION, URL

_DIACRITICS_AND_TATWEEL = re.compile("[\u064b-\u0652\u0640]")
_PLACEHOLDERS = ((URL, "[رابط]"), (EMAIL, "[بريد]"), (MENTION, "[مستخدم]"))


def apply(document: Document, settings: NoSettings, context: Context) -> None:
    text = _DIACRITICS_AND_TATWEEL.sub("", document.text)
    for pattern, placeholder in _PLACEHOLDERS:
        text = pattern.sub(placeholder, text)
    document.text = text
