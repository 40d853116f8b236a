"""ARC, which the Internet Archive wrote before WARC: a line that ends in a length, then that many bytes."""

from __future__ import annotations

import re
from itertools import count

from orchestrator.corpus.sources.formats.base import Content, Format, Records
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

_HEADER = re.compile(rb"(\w+:.{1,8192}?) \S{1,64} \d{12,14} .{1,1024} (\d{1,15})\r?\n")


def _read(content: Content) -> Records:
    stream, lost = content.stream, False
    for number in count(1):
        place = f"record {number}"
        try:
            while (line := stream.readline()) and not (header := _HEADER.fullmatch(line)):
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


FORMAT = Format(lambda head, options: head.startswith(b"filedesc://"), _read, is_text=False)
