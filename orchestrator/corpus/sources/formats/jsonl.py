"""JSON Lines, with one object on each line. `json_values` finds the records of any other JSON."""

from __future__ import annotations

import json
import re
from itertools import pairwise
from typing import Any

from orchestrator.corpus.sources.charsets import decode_text
from orchestrator.corpus.sources.formats import json_values
from orchestrator.corpus.sources.formats.base import Content, Format, Options, Records, Span
from orchestrator.corpus.sources.formats.json_values import DECODER
from orchestrator.corpus.sources.records import (
    MAX_RECORD_BYTES,
    Damage,
    MissingField,
    Record,
    Truncated,
    describe_missing_field,
)
from orchestrator.corpus.sources.tables import MISSING, find_field, pick

MAX_NESTING = 100
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"
_OBJECT = re.compile(rb'\s*\{\s*"')


def _matches(head: bytes, options: Options) -> bool:
    objects = [bool(_OBJECT.match(line)) for line in head.splitlines()[:100] if line.strip()]
    is_lines = bool(objects) and (objects[0] or 2 * sum(objects) >= len(objects))
    return is_lines or json_values.matches(head, options.text_field)


def _is_lines(content: Content) -> bool:
    return not json_values.matches(content.head, content.options.text_field)


def _read(content: Content) -> Records:
    return _read_lines(content) if _is_lines(content) else json_values.read(content)


def _read_lines(content: Content) -> Records:
    for number, line in content.stream.numbered_lines():
        if isinstance(line, Damage):
            yield line
        # Files that were joined with `cat` keep their byte-order marks, and DOS ends a file with Ctrl-Z.
        elif body := line.removeprefix(b"\xef\xbb\xbf").strip(b" \t\r\n\x1a"):
            if not line.endswith(b"\n") and body.startswith(b"{") and not _is_whole(body, content.charset):
                raise Truncated("the file is cut off: it ends in the middle of a record", f"line {number}")
            yield Record("json", body, f"line {number}", charset=content.charset)


def _is_whole(line: bytes, charset: str) -> bool:
    try:
        DECODER.decode(line.decode(charset or "utf-8", "replace"))
    except (json.JSONDecodeError, RecursionError):
        return False
    return True


def parse(record: Record, options: Options) -> tuple[str, str | None, dict[str, str | None]]:
    """The text, the URL and the metadata of one record."""
    text_field = options.text_field
    try:
        fields = DECODER.decode(decode_text(record.body, record.charset))
    except RecursionError:
        raise Damage(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise Damage(f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})") from None
    if not isinstance(fields, dict):
        raise Damage("it is not a JSON object")
    _check_nesting(fields)
    if (text := find_field(fields, text_field)) is MISSING:
        raise MissingField(describe_missing_field(text_field, list(fields)))
    url = find_field(fields, "url")
    if not isinstance(text, str | None):
        raise MissingField(f"the field '{text_field}' does not hold a string")
    return text or "", url if isinstance(url, str) else None, pick(fields, options.metadata)


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        members = (member for parent in level for member in (parent.values() if type(parent) is dict else parent))
        if not (level := [member for member in members if type(member) in (dict, list)]):
            return
    raise Damage(_TOO_DEEP)


def _spans(content: Content, size: int, target: int) -> list[Span]:
    if not (content.as_stored and _is_lines(content)):
        return []
    starts = [0]
    for offset in range(target, size, target):
        content.file.seek(offset)
        rest = content.file.readline(MAX_RECORD_BYTES) if offset > starts[-1] else b""
        if rest.endswith(b"\n") and offset + len(rest) < size:
            starts.append(offset + len(rest))
    return list(pairwise([*starts, size]))


FORMAT = Format(_matches, _read, _spans)
