"""Caps on a page. They count bytes and tags, so they decide the same on any machine."""

from __future__ import annotations

from orchestrator.corpus.sources.records import TOO_LARGE, Drop

MAX_PAGE_BYTES = 8 << 20
MAX_TAGS = 100_000
MAX_DEPTH = 400


def check_size(page: bytes) -> None:
    if len(page) > MAX_PAGE_BYTES:
        raise Drop(TOO_LARGE, f"it is larger than the limit of {MAX_PAGE_BYTES >> 20} MiB for a page")
