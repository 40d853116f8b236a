"""The `fast` extractor."""

from __future__ import annotations

from resiliparse.extract.html2text import extract_plain_text

from orchestrator.sources.markup.limits import parse_within_limits


def extract(html: str) -> str:
    tree = parse_within_limits(html)
    return extract_plain_text(tree, main_content=True, alt_texts=False, list_bullets=False, comments=False)
