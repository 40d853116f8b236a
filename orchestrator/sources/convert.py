"""Turns one record into text."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.sources import http
from orchestrator.sources.charsets import decode_page, decode_text, is_binary, marked_charset
from orchestrator.sources.formats import jsonl
from orchestrator.sources.formats.base import Options
from orchestrator.sources.markup.limits import check_size
from orchestrator.sources.markup.sandbox import extract_in_sandbox
from orchestrator.sources.records import EMPTY, NOT_TEXT, Drop, Record


class Document(NamedTuple):
    text: str
    url: str | None
    fields: Mapping[str, str | None] = {}
    """Those of `Options.metadata` that its record has."""
    web: bool = False
    name: str = ""


@dataclass(frozen=True)
class Converter:
    extractor: str
    options: Options

    def __call__(self, record: Record) -> Document:
        """Raises `Drop` when the record gives no document."""
        text, url, fields, *_ = CONVERTERS[record.media](self, record)
        if not text or text.isspace():
            raise Drop(EMPTY)
        return Document(text, url, fields or record.fields, record.web, record.name)


def _page(record: Record) -> str:
    check_size(record.body)
    if is_binary(record.body) and not marked_charset(record.body):
        raise Drop(NOT_TEXT)
    return decode_page(record.body, record.charset)


def _html(converter: Converter, record: Record) -> Document:
    return Document(extract_in_sandbox(converter.extractor, _page(record)), record.url)


def _wikitext(converter: Converter, record: Record) -> Document:
    return Document(extract_in_sandbox("wikitext", _page(record)), record.url)


CONVERTERS: dict[str, Callable[[Converter, Record], Document]] = {
    "text": lambda converter, record: Document(decode_text(record.body, record.charset), record.url),
    "json": lambda converter, record: Document(*jsonl.parse(record, converter.options)),
    "http": lambda converter, record: converter(http.payload(record)),
    "plain": lambda converter, record: Document(_page(record).replace("\r\n", "\n").strip(), record.url),
    "html": _html,
    "wikitext": _wikitext,
}
"""By `Record.media`. `text` comes from a file and is decoded strictly, and `plain` is text/plain from the web."""
