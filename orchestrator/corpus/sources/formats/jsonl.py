"""JSON Lines, and JSON that spans lines: an array, an object around an array, or a series of objects."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from orchestrator.corpus.sources.decoding import decode_text
from orchestrator.corpus.sources.records import (
    MAX_RECORD_BYTES,
    Content,
    Damage,
    FileFormat,
    MissingField,
    Options,
    Record,
    Records,
    Span,
    Truncated,
    describe_missing_field,
)
from orchestrator.corpus.sources.tables import MISSING, find_field, pick

MAX_NESTING = 100
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"
_OBJECT = re.compile(rb'\s*\{\s*"')


def _is_json(head: bytes, options: Options) -> bool:
    objects = [bool(_OBJECT.match(line)) for line in head.splitlines()[:100] if line.strip()]
    is_lines = bool(objects) and (objects[0] or 2 * sum(objects) >= len(objects))
    return is_lines or _spans_lines(head, options.text_field)


def _is_lines(content: Content) -> bool:
    return not _spans_lines(content.head, content.options.text_field)


def _read_json(content: Content) -> Records:
    return _read_lines(content) if _is_lines(content) else _read_values(content)


def _read_lines(content: Content) -> Records:
    start = content.span[0] if content.span else 0
    for number, line in content.stream.numbered_lines():
        if isinstance(line, Damage):
            yield line
        # Files that were joined with `cat` keep their byte-order marks, and DOS ends a file with Ctrl-Z.
        elif body := line.removeprefix(b"\xef\xbb\xbf").strip(b" \t\r\n\x1a"):
            if not line.endswith(b"\n") and body.startswith(b"{") and not _is_whole(body, content.charset):
                raise Truncated("the file is cut off: it ends in the middle of a record", f"line {number}")
            end = start + content.stream.tell()
            yield Record("json", body, f"line {number}", charset=content.charset, position=str(end))


def _is_whole(line: bytes, charset: str) -> bool:
    try:
        DECODER.decode(line.decode(charset or "utf-8", "replace"))
    except (json.JSONDecodeError, RecursionError):
        return False
    return True


def parse_json(record: Record, options: Options) -> tuple[str, str | None, dict[str, str | None]]:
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


def _json_spans(content: Content, size: int, target: int) -> list[Span]:
    if not (content.as_stored and _is_lines(content)):
        return []
    starts = [0]
    for offset in range(target, size, target):
        content.file.seek(offset)
        rest = content.file.readline(MAX_RECORD_BYTES) if offset > starts[-1] else b""
        if rest.endswith(b"\n") and offset + len(rest) < size:
            starts.append(offset + len(rest))
    return list(pairwise([*starts, size]))


JSON = FileFormat(_is_json, _read_json, _json_spans)


# Not strict, since exporters leave raw tabs in strings. Python refuses very long integers.
DECODER = json.JSONDecoder(strict=False, parse_int=lambda digits: int(digits) if len(digits) < 640 else digits)

_READ_BYTES = 1 << 20
_SPACE = re.compile(r"(?:[\s\ufeff\x1a]|//[^\r\n]*[\r\n])*+")
_ARRAY = re.compile(r'\[\s*(\{\s*["}]|"(?:[^"\\\n]|\\.)*+("\s*(,\s*"|\]\s*\Z)|\Z)|\]\s*\Z)')
_OPEN_OBJECT = re.compile(r'\{[ \t]*\r?\n\s*"')
_HOLDS_OBJECTS = re.compile(r'"\s*:\s*\[\s*\{\s*"')


def _spans_lines(head: bytes, text_field: str) -> bool:
    text = _SPACE.sub("", head.decode(errors="replace"), count=1).rstrip()
    if _ARRAY.match(text) or _OPEN_OBJECT.match(text):
        return True
    if not re.match(r'\{\s*"', text):
        return False
    try:
        value, end = DECODER.raw_decode(text)
    except RecursionError:
        return False
    except json.JSONDecodeError:
        # The first value is broken, or longer than `head`.
        first_line = text.partition("\n")[0].rstrip()
        return first_line.endswith(("[", "{", ",")) or (first_line == text and bool(_HOLDS_OBJECTS.search(text)))
    return "\n" in text[:end] or bool(_wrapped(value, text_field))


def _wrapped(value: Any, text_field: str) -> list[Any]:
    """The records in an object such as `{"data": [...]}`. An object that has the text itself is a record."""
    if not isinstance(value, dict) or find_field(value, text_field) is not MISSING:
        return []
    lists = [entries for entries in value.values() if isinstance(entries, list)]
    with_text = [
        entries for entries in lists if any(find_field(one, text_field) not in (MISSING, None) for one in entries)
    ]
    if not with_text and isinstance(value.get("data"), list):  # So that an error lists the fields of its records.
        return value["data"]
    return [entry for entries in with_text for entry in entries]


def _read_values(content: Content) -> Records:
    scanner = _Scanner(content)
    for number, (value, spelling) in enumerate(_entries(scanner, content.options.text_field), 1):
        place = f"record {number}"
        if isinstance(value, str):
            # As an object, so that one path decodes all records.
            spelling = f"{{{json.dumps(content.options.text_field)}: {spelling}}}"
        yield Record("json", spelling.encode(scanner.charset, "surrogateescape"), place, charset=content.charset)


def _entries(scanner: _Scanner, text_field: str) -> Iterator[tuple[Any, str]]:
    while start := scanner.peek():
        if start == "[":
            yield from scanner.array()
        elif start == "{" and scanner.is_too_long():
            yield from _inside_long_object(scanner)
        else:
            value, spelling = scanner.value()
            if entries := _wrapped(value, text_field):
                yield from ((entry, _spell(entry, scanner.charset)) for entry in entries)
            else:
                yield value, spelling


def _inside_long_object(scanner: _Scanner) -> Iterator[tuple[Any, str]]:
    for _ in scanner.members("{", "}"):
        scanner.value()
        scanner.expect(":")
        if scanner.peek() != "[":
            scanner.value()
        elif scanner.is_too_long():
            yield from scanner.array()
        else:
            yield from (entry for entry in scanner.array() if isinstance(entry[0], dict))


def _spell(value: Any, charset: str) -> str:
    spelling = json.dumps(value, ensure_ascii=False)
    # Bytes that could not be decoded stay as they were. What only an escape can spell is escaped again.
    return re.sub(r"[^\x00-\x7f\udc80-\udcff]+", lambda run: _escaped(run[0], charset), spelling)


def _escaped(run: str, charset: str) -> str:
    try:
        run.encode(charset)
    except UnicodeEncodeError:
        return json.dumps(run)[1:-1]
    return run


class _Scanner:
    """Takes one value after another from a stream, and holds little more than one in memory."""

    def __init__(self, content: Content) -> None:
        self.charset = content.charset or "utf-8"
        self._stream = content.stream
        self._decoder = codecs.getincrementaldecoder(self.charset)("surrogateescape")
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            raise self._broken(f"'{character}' should come next" if found else "the file ends too soon", self._at)
        self._at += 1

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each member of an array or an object."""
        self.expect(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self.expect(",")
        self._at += 1

    def array(self) -> Iterator[tuple[Any, str]]:
        return (self.value() for _ in self.members("[", "]"))

    def value(self) -> tuple[Any, str]:
        """The next value, and its spelling."""
        self.peek()
        try:
            value, end = self._decode()
        except json.JSONDecodeError as error:
            long = f", or a record is longer than {MAX_RECORD_BYTES >> 20} MiB" * self._is_full()
            raise self._broken(error.msg.removesuffix(" at").lower() + long, error.pos) from None
        start, self._at = self._at, end
        return value, self._text[start:end]

    def is_too_long(self) -> bool:
        try:
            self._decode()
        except json.JSONDecodeError:
            return True  # Or broken, in which case the records before the fault can still be read.
        return False

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                # A number at the end of what was read may go on.
                if not isinstance(value, int | float) or len(self._text) - end > 2 or not self._read_more():
                    return value, end
            except json.JSONDecodeError:
                if self._is_full() or not self._read_more():
                    raise
            except RecursionError:
                raise self._broken("it is nested too deeply", self._at) from None

    def _is_full(self) -> bool:
        return len(self._text) - self._at > MAX_RECORD_BYTES

    def _read_more(self) -> bool:
        """Says whether there was more. If not, positions stay as they are."""
        parts, wanted = [], max(_READ_BYTES, len(self._text) - self._at)
        while wanted > 0 and (part := self._stream.read_until_gap(wanted)):
            parts.append(part)
            wanted -= len(part)
        if parts:
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + self._decoder.decode(b"".join(parts)), 0
        return bool(parts)

    def _broken(self, cause: str, position: int) -> Truncated:
        line = self._line + self._text.count("\n", 0, position)
        return Truncated(f"its JSON is cut off or not valid ({cause})", f"line {line}")
