"""Language codes, and the settings of the filters that identify languages."""

from __future__ import annotations

import os
import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from orchestrator.config.quality import Count, Share
from orchestrator.config.section import Location, Section

UNKNOWN = "und"
MULTILINGUAL = "mul"

# Withdrawn codes that identifiers still use, and varieties that CLD2 files under their language.
_STANDARD = {"iw": "he", "jw": "jv", "in": "id", "ji": "yi", "nb": "no", "fil": "tl", "zh-Hant": "zh"}


def standard_code(code: str) -> str:
    return _STANDARD.get(code, code)


def _read_code(value: Any) -> Any:
    # YAML 1.1 reads a bare `no` as false.
    return "no" if value is False else standard_code(value) if isinstance(value, str) else value


LanguageCode = Annotated[str, BeforeValidator(_read_code)]


def embedded_languages() -> dict[str, str]:
    """The codes that CLD2 can give, by the language's English name in lower case."""
    import pycld2

    names = set(pycld2.DETECTED_LANGUAGES)
    codes = {name.lower(): standard_code(code) for name, code in pycld2.LANGUAGES if name in names and code[:2] != "xx"}
    return codes | {"unknown": UNKNOWN, "multilingual": MULTILINGUAL}


def iso_code(code: str) -> str | None:
    """The shortest ISO 639 code for a language tag such as `nld` or `pt-BR`, or None if it is no valid tag."""
    import langcodes

    if not langcodes.tag_is_valid(code):
        return None
    return standard_code(langcodes.Language.get(code).prefer_macrolanguage().language or code)


class Language(Section):
    min_score: Share = 0.65
    """The lowest score at which a document counts as one of `corpus.languages`."""
    min_score_of: dict[LanguageCode, Share] = {}
    """Other thresholds for single languages, such as `{af: 0.4}`."""


class DocumentLanguage(Language):
    keep_unsure: bool | None = None
    """Keeps short and mixed texts unless they are clearly in another language. By default it does so for all but web
    pages, unless a threshold is set here or a published preset is listed.
    """
    label_lines: bool = False
    """Also stores the language and score of each line."""


class LanguageByLine(Language):
    min_score: Share = 0.6
    """The lowest confidence of a document: the mean score of its language's lines, over all its bytes."""
    min_line_score: Share = 0.8
    """A line with a lower score stays in the text, unidentified."""


class LinesInLanguage(Language):
    min_score: Share = 0.8
    """The lowest score at which a line is kept."""
    long_line_length: Count = 100
    """Lines of up to this many characters are removed."""


def _name_hub_model(value: Any) -> Any:
    is_name = isinstance(value, str) and re.fullmatch(r"\w[\w-]*/\w[\w.-]*(?<!\.bin)(?<!\.ftz)", value)
    if is_name and not os.path.exists(os.path.join(getattr(value, "base", ""), value.split("/")[0])):
        return f"hf://{value}/model.bin"
    return value


LanguageModel = Annotated[Location, BeforeValidator(_name_hub_model)]
