"""A file that is one web page."""

from __future__ import annotations

from orchestrator.corpus.sources.formats.base import Content, Format, Records
from orchestrator.corpus.sources.http import looks_like_html
from orchestrator.corpus.sources.markup.limits import MAX_PAGE_BYTES
from orchestrator.corpus.sources.records import Damage, Record


def _read(content: Content) -> Records:
    try:
        yield Record("html", content.stream.read(MAX_PAGE_BYTES + 1), "byte 0", web=True, name=content.name)
    except Damage as damage:
        yield Damage(damage.cause, "byte 0")


FORMAT = Format(lambda head, options: looks_like_html(head), _read, is_text=False)
