"""Formats that hold web pages: stored HTTP responses, WARC and WET, ARC, single HTML files and MediaWiki dumps."""

from __future__ import annotations

import base64
import hashlib
import io
import re
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import count, pairwise
from typing import IO
from urllib.parse import quote
from xml.etree import ElementTree

import urllib3
from isal import isal_zlib

from orchestrator.corpus.sources.decoding import GZIP, Stream, codec_of, decompress, look_ahead, read_chunks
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
from orchestrator.steps.process import release_of

_END_OF_HEADER = re.compile(rb"\r?\n\r?\n")
_STATUS = re.compile(rb"\s*HTTP/[\d.]+ +(\d{3})")
_CHUNK_SIZE = re.compile(rb"(?:\r?\n)?([0-9a-fA-F]{1,8})[ \t]*(?:;[^\n]*)?\r?\n")
_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w-]+)""")
_HTML = re.compile(rb"<(!doctype\s+html|html|head|body|title|meta|link|script)[\s>]", re.I)
_FRAGMENT = re.compile(rb"<(div|p|article|section|main|table|h1)[\s>]", re.I)
_MEDIA = {"text/html": "html", "application/xhtml+xml": "html", "text/plain": "plain"}


def looks_like_html(head: bytes) -> bool:
    head = head[:65536].removeprefix(b"\xef\xbb\xbf").strip()
    if not head.startswith(b"<"):
        return False
    # Markdown often opens with a tag too, but does not end with one.
    return bool(_HTML.search(head) or (_FRAGMENT.match(head) and head.endswith(b">")))


def parse_fields(header: bytes) -> dict[str, str]:
    """`Name: value` lines, by lower-case name."""
    fields = (line.partition(":") for line in header[: 1 << 16].decode(errors="replace").split("\n"))
    return {name.strip().lower(): value.strip() for name, colon, value in fields if colon}


def media_of(content_type: str, body: bytes) -> tuple[str, str]:
    """The `Record.media` of a payload, empty if it is not text, and its declared character set."""
    content_type = content_type.lower()
    name = re.split("[;, ]", content_type)[0]
    media = _MEDIA.get(name, "")
    if name in ("", "application/octet-stream") and looks_like_html(body):
        media = "html"
    return media, charset[1] if (charset := _CHARSET.search(content_type)) else ""


def payload(response: Record) -> Record:
    status, end = _STATUS.match(response.body), _END_OF_HEADER.search(response.body)
    if status and not status[1].startswith(b"2"):
        raise Drop("http_status")
    if not status or not end:
        raise Damage("it holds no valid HTTP response")
    headers, body = parse_fields(response.body[: end.start()]), response.body[end.end() :]
    if "chunked" in headers.get("transfer-encoding", "").lower():
        body = _join_chunks(body)
    if coding := headers.get("content-encoding", "").lower():
        body = undo_coding(body, coding)
    media, charset = media_of(headers.get("content-type", ""), body)
    if not media:
        raise Drop(NOT_TEXT)
    return Record(media, body, response.place, response.url, charset)


def _join_chunks(body: bytes) -> bytes:
    joined, at = bytearray(), 0
    while (line := _CHUNK_SIZE.match(body, at)) and (size := int(line[1], 16)):
        at = line.end() + size
        joined += body[line.end() : at]
    return bytes(joined) if at or line else body


def undo_coding(body: bytes, coding: str, max_bytes: int = MAX_PAGE_BYTES) -> bytes:
    """Stops just past `max_bytes`, so that a compression bomb is counted as too large."""
    limit = max_bytes + 1
    if codec := codec_of(body):
        page, blocks = look_ahead(decompress(read_chunks(io.BytesIO(body)), codec), limit)
        if not page and isinstance(damage := next(blocks, None), Damage):
            raise damage
        return page
    if coding in ("br", "deflate"):  # These have no magic bytes.
        with suppress(urllib3.exceptions.DecodeError):
            response = urllib3.HTTPResponse(io.BytesIO(body), {"content-encoding": coding}, preload_content=False)
            return response.read(limit) or body
    return body


HTTP_RESPONSE = "application/http; msgtype=response"


@cache
def software_version() -> str:
    return release_of("pretrain-orchestrator")


def digest(data: bytes) -> str:
    return "sha1:" + base64.b32encode(hashlib.sha1(data, usedforsecurity=False).digest()).decode()


class WarcWriter:
    """One file, built in memory."""

    def __init__(self, description: Mapping[str, str]) -> None:
        self.data, self.records = bytearray(), -1  # The record that describes the file does not count.
        fields = {"software": f"orchestrator/{software_version()}", "format": "WARC File Format 1.1", **description}
        self.add({"WARC-Type": "warcinfo", "Content-Type": "application/warc-fields"}, _lines(fields))

    def add(self, headers: Mapping[str, str], block: bytes) -> None:
        fields = {
            "WARC-Type": headers["WARC-Type"],
            "WARC-Record-ID": f"<urn:uuid:{uuid.uuid4()}>",
            "WARC-Date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            **headers,
            "WARC-Block-Digest": digest(block),
            "Content-Length": str(len(block)),
        }
        self.data += isal_zlib.compress(b"".join([b"WARC/1.1\r\n", _lines(fields), b"\r\n", block, b"\r\n\r\n"]), 1, 31)
        self.records += 1


def _lines(fields: Mapping[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in fields.items()).encode()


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
    url = headers.get("warc-target-uri", "").strip("<>") or None
    return Record(media, body, place, url, charset, headers, web=True, position=headers.get("warc-record-id", ""))


def _warc_spans(content: Content, size: int, target: int) -> list[Span]:
    """Crawlers compress each record by itself, so such a file can be entered wherever a gzip member starts."""
    if content.codec is not GZIP or b"warc-record-id:" not in content.head.lower():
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
                raise Truncated(_CUT_OFF, place)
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
