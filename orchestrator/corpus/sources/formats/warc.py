"""WARC and WET. Records are cut here and not by fastwarc, which cannot go on after damage."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, pairwise
from typing import IO

from orchestrator.corpus.sources.compression import GZIP, Stream, read_chunks
from orchestrator.corpus.sources.formats.base import Content, Format, Records, Span
from orchestrator.corpus.sources.http import media_of, parse_fields
from orchestrator.corpus.sources.records import (
    MAX_RECORD_BYTES,
    NOT_TEXT,
    OVER_RECORD_LIMIT,
    TOO_LARGE,
    Damage,
    Drop,
    Record,
    Truncated,
)
from orchestrator.corpus.sources.tables import pick

_VERSION = re.compile(rb"WARC/[01]\.\d+\r?\n")
_START = re.compile(_VERSION.pattern + rb"(?:WARC|Content)-", re.I)
_WITH_CONTENT = ("response", "resource", "conversion")
_MAX_HEADER_LINES = 1000
_CUT_OFF = "the file is cut off: it ends before the record does"


def _read(content: Content) -> Records:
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


def _spans(content: Content, size: int, target: int) -> list[Span]:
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


FORMAT = Format(lambda head, options: bool(_START.match(head.lstrip())), _read, _spans, is_text=False)
