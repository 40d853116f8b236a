"""Stored HTTP responses: takes the page out of one, and writes them to WARC files."""

from __future__ import annotations

import base64
import hashlib
import io
import re
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

import urllib3
from isal import isal_zlib

from orchestrator.corpus.sources.decoding import codec_of, decompress, look_ahead, read_chunks
from orchestrator.corpus.sources.records import MAX_PAGE_BYTES, NOT_TEXT, Damage, Drop, Record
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
