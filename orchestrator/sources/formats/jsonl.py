"""JSON Lines: one object on each line."""

from __future__ import annotations

import json
import re
from itertools import pairwise
from typing import Any

from orchestrator.sources.charsets import decode_text
from orchestrator.sources.fields import MISSING, find_field, pick
from orchestrator.sources.formats.base import Content, Format, Options, Records, Span
from orchestrator.sources.records import (
    MAX_RECORD_BYTES,
    Damage,
    MissingField,
    Record,
    Unreadable,
    describe_missing_field,
)

MAX_NESTING = 100
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"
_OBJECT = re.compile(rb'\s*\{\s*"')
_ONE_DOCUMENT = re.compile(rb'\s*(\[\s*\{\s*"|\{[ \t]*\r?\n\s*")')
# Not strict, since exporters leave raw tabs in strings. Python refuses very long integers.
_DECODER = json.JSONDecoder(strict=False, parse_int=lambda digits: int(digits) if len(digits) < 640 else digits)


def _matches(head: bytes, options: Options) -> bool:
    objects = [bool(_OBJECT.match(line)) for line in head.splitlines()[:100] if line.strip()]
    return bool(objects) and (objects[0] or 2 * sum(objects) >= len(objects) or bool(_ONE_DOCUMENT.match(head)))


def _read(content: Content) -> Records:
    if _ONE_DOCUMENT.match(content.head):
        raise Unreadable(
            "it is JSON but not JSON Lines, which has one object on each line; `jq -c '.[]'` converts an array"
        )
    for number, line in content.stream.numbered_lines():
        if isinstance(line, Damage):
            yield line
        # Files that were joined with `cat` keep their byte-order marks, and DOS ends a file with Ctrl-Z.
        elif line := line.removeprefix(b"\xef\xbb\xbf").strip(b" \t\r\n\x1a"):
            yield Record("json", line, f"line {number}", charset=content.charset)


def parse(record: Record, options: Options) -> tuple[str, str | None, dict[str, str | None]]:
    """The text, the URL and the metadata of one line."""
    text_field = options.text_field
    try:
        fields = _DECODER.decode(decode_text(record.body, record.charset))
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
    if not content.as_stored:
        return []
    starts = [0]
    for offset in range(target, size, target):
        content.file.seek(offset)
        rest = content.file.readline(MAX_RECORD_BYTES) if offset > starts[-1] else b""
        if rest.endswith(b"\n") and offset + len(rest) < size:
            starts.append(offset + len(rest))
    return list(pairwise([*starts, size]))


FORMAT = Format(_matches, _read, _spans)
