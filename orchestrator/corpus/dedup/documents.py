"""Copies of whole documents: by address and by text."""

from __future__ import annotations

from urllib.parse import urlsplit

from xxhash import xxh3_128_digest

from orchestrator.corpus.dedup.method import Method

_TRACKING = ("utm_", "fbclid=", "gclid=")


class Exact(Method):
    def hashes(self, text: str, url: str | None) -> tuple[bytes, list[int]]:
        return xxh3_128_digest(text.encode()), [0]


class Url(Method):
    def hashes(self, text: str, url: str | None) -> tuple[bytes, list[int]]:
        return (xxh3_128_digest(_page_of(url).encode()), [0]) if url else (b"", [])


def _page_of(url: str) -> str:
    """An address without what seldom changes the page: scheme, `www.`, final slash, fragment and tracking."""
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        return url
    host = parts.netloc.lower().removeprefix("www.").removesuffix(":80").removesuffix(":443")
    query = sorted(item for item in parts.query.split("&") if item and not item.startswith(_TRACKING))
    return f"{host}{parts.path.rstrip('/')}?{'&'.join(query)}"
