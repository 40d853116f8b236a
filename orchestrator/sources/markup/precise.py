"""The `precise` extractor: trafilatura, on a tree that is already rid of what it would spend time on and then drop."""

from __future__ import annotations

import trafilatura

from orchestrator.sources.markup.page import HTML_PARSER, parse

_NEVER_TEXT = ("style", "svg", "link", "meta", "select", "img", "source", "input", "nav")


def extract(html: str) -> str:
    return trafilatura.extract(parse(html, HTML_PARSER, _NEVER_TEXT), fast=True, include_comments=False) or ""
