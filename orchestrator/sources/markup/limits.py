"""Caps on a page. They count bytes and tags, so they decide the same on any machine."""

from __future__ import annotations

import re
from itertools import accumulate

from resiliparse.parse.html import HTMLTree

from orchestrator.sources.records import TOO_LARGE, Drop

MAX_PAGE_BYTES = 8 << 20
MAX_TAGS = 100_000
MAX_DEPTH = 500

# Parsing takes time in the square of the depth, which starts to matter at this many tags.
_SAFE_TO_PARSE_TAGS = 10_000
_NESTING_TAG = re.compile(r"<(/?)(?:div|section|article|main|blockquote|center|ul|ol|dl|table|span|b|i)[\s>]", re.I)


def check_size(page: bytes) -> None:
    if len(page) > MAX_PAGE_BYTES:
        raise Drop(TOO_LARGE, f"it is larger than the limit of {MAX_PAGE_BYTES >> 20} MiB for a page")


def parse_within_limits(html: str) -> HTMLTree:
    tags = html.count("<")
    if tags > MAX_TAGS:
        raise Drop(TOO_LARGE, f"it has more tags than the limit of {MAX_TAGS:,} for a page")
    if tags > _SAFE_TO_PARSE_TAGS:
        depths = accumulate(-1 if closing else 1 for closing in _NESTING_TAG.findall(html))
        if max(depths, default=0) > _SAFE_TO_PARSE_TAGS // 2:
            raise too_deep()
    return HTMLTree.parse(html)


def too_deep() -> Drop:
    return Drop(TOO_LARGE, f"it is nested deeper than the limit of {MAX_DEPTH} elements")
