"""Common Crawl's own language labels: up to three ISO 639-3 codes a page, since late 2018."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from functools import lru_cache

import langcodes

from orchestrator.config.languages import standard_code

OTHER_LANGUAGE = "language_label"

_IN_METADATA = re.compile(r'"code-iso-639-3"\s*:\s*"(\w+)"')


def label_of(fields: Mapping[str, str]) -> str:
    """As the index and WET files spell it, such as `nld,eng`. WARC files have it in a record of metadata."""
    stated = fields.get("warc-identified-content-language")
    return stated or ",".join(_IN_METADATA.findall(fields.get("languages-cld2", "")))


def mentions(label: str, languages: Collection[str]) -> bool:
    """Any of the three will do, since the label also counts the menus that extraction removes."""
    return any(_our_code(code.strip()) in languages for code in label.split(","))


@lru_cache(maxsize=1024)
def _our_code(code: str) -> str:
    if not langcodes.tag_is_valid(code):
        return code
    return standard_code(langcodes.Language.get(code).prefer_macrolanguage().language or code)
