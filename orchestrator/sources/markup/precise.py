"""The `precise` extractor."""

from __future__ import annotations

import trafilatura

from orchestrator.sources.markup.limits import parse_within_limits


def extract(html: str) -> str:
    parse_within_limits(html)
    return trafilatura.extract(html, fast=True, include_comments=False) or ""
