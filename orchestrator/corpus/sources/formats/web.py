"""Formats that hold web pages: WARC and WET, ARC, single HTML files and MediaWiki dumps."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, pairwise
from typing import IO
from urllib.parse import quote
from xml.etree import ElementTree

from orchestrator.corpus.sources.decoding import GZIP, Stream, read_chunks
from orchestrator.corpus.sources.http import looks_like_html, media_of, parse_fields
from orchestrator.corpus.sources.records import (
    MAX_PAGE_BYTES,
    MAX_RECORD_BYTES,
    NOT_TEXT,
    OVER_RECORD_LIMIT,
    TOO_LARGE,
    Content,
    Damage,
    Drop,
    FileFormat,
    Options,
    Record,
    Records,
    Span,
    Truncated,
)
from orchestrator.corpus.sources.tables import pick

_VERSION = re.compile(rb"WARC/[01]\.\d+\r?\n")
_START = re.compile(_VERSION.pattern + rb"(?:WARC|Content)-", re.I)
_WITH_CONTENT = ("response", "resource", "conversion")
_MAX_HEADER_LINES = 1000
_CUT_OFF = "the file is cut off: it ends before the record does"


def _read_warc(content: Content) -> Records:
    waiting: Record | None = None
    for entry in _entries(content.stream):
        if waiting:
            # Common Crawl puts a page's languages in the record that follows it.
            if isinstance(entry, Record) and entry.labels.get("warc-type") == "metadata" and entry.url == waiting.url:
                waiting.labels = {**parse_fields(entry.body), **waiting.labels}
            yield waiting
            waiting = None
        if isinstance(entry, Truncated):
            raise entry
        if isinstance(entry, Drop):
            yield entry
        elif entry.labels["warc-type"] in _WITH_CONTENT:
            if entry.media:
                entry.fields = pick(
                    {**entry.labels, "id": entry.labels.get("warc-record-id")}, content.options.metadata
                )
                waiting = entry
            else:
                yield Drop(NOT_TEXT)
    if waiting:
        yield waiting


def _entries(stream: Stream) -> Records:
    lost = False
    for number in count(1):
        try:
            while (line := stream.readline()) and not _VERSION.search(line[-16:]):
                if line.strip() and not lost:
                    raise Damage("there is no WARC header where a record should start")
            if not line:
                return
            lost = False
            yield _entry(stream, f"record {number}")
        except Truncated as truncated:
            yield truncated  # So that the record before it is not lost.
        except Damage as damage:
            yield Damage(damage.cause, f"record {number}")
            lost = True


def _entry(stream: Stream, place: str) -> Record | Drop:
    lines: list[bytes] = []
    while (line := stream.readline()).strip() and len(lines) < _MAX_HEADER_LINES:
        if start := _VERSION.search(line[-16:]):
            stream.unread(start[0])
            raise Damage("its header is cut short")
        lines.append(line[: 16 << 10])
    if not line:
        raise Truncated(_CUT_OFF, place)
    headers = parse_fields(b"".join(lines))
    if not re.fullmatch("[0-9]{1,15}", headers.get("content-length", "")) or "warc-type" not in headers:
        raise Damage("its header lacks a valid Content-Length or WARC-Type")
    length = int(headers["content-length"])
    if length > MAX_RECORD_BYTES:
        if not stream.skip(length):
            raise Truncated(_CUT_OFF, place)
        return Drop(TOO_LARGE, OVER_RECORD_LIMIT, place)
    body = stream.read(length)
    after = stream.readline()
    if len(body) < length or (after.strip() and not _VERSION.match(after)):
        swallowed = body + after
        if not (start := _START.search(swallowed)) and len(body) < length:
            raise Truncated(_CUT_OFF, place)
        stream.unread(swallowed[start.start() :] if start else b"")
        raise Damage("the record does not have the length that its header states")
    if after.strip():
        stream.unread(after)
    content_type = headers.get("content-type", "")
    media, charset = ("http", "") if content_type.startswith("application/http") else media_of(content_type, body)
    return Record(
        media, body, place, headers.get("warc-target-uri", "").strip("<>") or None, charset, headers, web=True
    )


def _warc_spans(content: Content, size: int, target: int) -> list[Span]:
    """Crawlers compress each record by itself, so such a file can be entered wherever a gzip member starts."""
    if content.codec is not GZIP:
        return []
    starts = [0]
    while start := next(_record_starts(content.file, starts[-1] + target, 8 * target), None):
        starts.append(start)
    return list(pairwise([*starts, size]))


def _record_starts(file: IO[bytes], offset: int, length: int) -> Iterator[int]:
    file.seek(offset)
    for chunk in read_chunks(file, length):
        for magic in GZIP.magic.finditer(chunk):
            with suppress(zlib.error):
                head = zlib.decompressobj(31).decompress(chunk[magic.start() :], 512)
                if _START.match(head) and len(head) == 512 and b"WARC-Type: metadata" not in head:
                    yield offset + magic.start()
        offset += len(chunk)


WARC = FileFormat(lambda head, options: bool(_START.match(head.lstrip())), _read_warc, _warc_spans, is_text=False)


_ARC_HEADER = re.compile(rb"(\w+:.{1,8192}?) \S{1,64} \d{12,14} .{1,1024} (\d{1,15})\r?\n")


def _read_arc(content: Content) -> Records:
    stream, lost = content.stream, False
    for number in count(1):
        place = f"record {number}"
        try:
            while (line := stream.readline()) and not (header := _ARC_HEADER.fullmatch(line)):
                if line.strip() and not lost:
                    raise Damage("there is no ARC header where a record should start")
            if not line or not header:
                return
            lost, url, length = False, header[1].decode(errors="replace"), int(header[2])
            if length > MAX_RECORD_BYTES and stream.skip(length):
                yield Drop(TOO_LARGE, OVER_RECORD_LIMIT, place)
            elif len(body := stream.read(length)) < length:
                raise Truncated("the file is cut off: it ends before the record does", place)
            elif not url.startswith("filedesc:"):
                yield Record("http", body, place, url, web=True) if url.startswith("http") else Drop(NOT_TEXT)
        except Damage as damage:
            yield Damage(damage.cause, place)
            lost = True


ARC = FileFormat(lambda head, options: head.startswith(b"filedesc://"), _read_arc, is_text=False)


def _read_html(content: Content) -> Records:
    try:
        yield Record("html", content.stream.read(MAX_PAGE_BYTES + 1), "byte 0", web=True, name=content.name)
    except Damage as damage:
        yield Damage(damage.cause, "byte 0")


HTML = FileFormat(lambda head, options: looks_like_html(head), _read_html, is_text=False)


_ROOT = re.compile(rb"\s*(<\?xml[^>]*>\s*)?<mediawiki\b")
_BASE = re.compile(rb"<base>([^<]*/)[^</]*</base>")
_FIELDS = {"id": "id", "title": "title", "timestamp": "revision[last()]/timestamp"}


def _read_wikipedia(content: Content) -> Records:
    site = base[1].decode(errors="replace") if (base := _BASE.search(content.head)) else None
    buffer, number, ended = b"", 0, False
    while not ended:
        try:
            line = content.stream.readline()
            parts, length = [buffer, line], len(buffer) + len(line)
            while line and b"</page>" not in line:
                line = content.stream.readline()
                length += len(line)
                parts += [line] if length <= MAX_RECORD_BYTES else []
        except Damage as damage:
            buffer, number = b"", number + 1
            yield Damage(damage.cause, f"page {number}")
            continue
        *pages, buffer = b"".join(parts).split(b"</page>")
        ended = not line
        if length > MAX_RECORD_BYTES:
            buffer, number = b"", number + 1
            yield Drop(TOO_LARGE, OVER_RECORD_LIMIT, f"page {number}")
        for page in pages:
            number += 1
            yield _wiki_page(page[max(page.find(b"<page>"), 0) :] + b"</page>", f"page {number}", site, content.options)
    if b"</mediawiki>" not in buffer:
        raise Truncated("the file is cut off: it ends before the dump does", f"page {number + 1}")


def _wiki_page(page: bytes, place: str, site: str | None, options: Options) -> Record | Drop:
    try:
        element = ElementTree.fromstring(page)
    except ElementTree.ParseError as error:
        return Damage(f"it is not valid XML ({error})", place)
    if element.findtext("ns", "0") != "0" or element.find("redirect") is not None:
        return Drop("not_article")
    title = element.findtext("title", "").replace(" ", "_")
    url = site + quote(title, safe="/:(),") if site else None
    fields = pick({name: element.findtext(path) for name, path in _FIELDS.items()}, options.metadata)
    return Record("wikitext", element.findtext("revision[last()]/text", "").encode(), place, url, fields=fields)


WIKIPEDIA = FileFormat(lambda head, options: bool(_ROOT.match(head)), _read_wikipedia)
