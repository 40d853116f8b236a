"""The `precise` extractor: trafilatura, whose time goes by elements, on a page rid of what it would drop."""

from __future__ import annotations

import warnings

from orchestrator.corpus.sources.markup.page import HTML_PARSER, parse

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "SOCKS support")  # For its downloader, which is not used.
    import trafilatura

_NEVER_TEXT = ("button", "iframe", "img", "input", "link", "meta", "nav", "select", "source", "style", "svg")


def extract(html: str) -> str:
    root = parse(html, HTML_PARSER, _NEVER_TEXT)
    return trafilatura.extract(root, fast=True, include_comments=False) or ""
