"""CSV and TSV, as spreadsheets save them: any common delimiter, and perhaps a title above the header."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from orchestrator.sources.formats.base import Content, Format, Options, Records
from orchestrator.sources.records import MAX_RECORD_BYTES, Damage, Record, Unreadable, describe_missing_field
from orchestrator.sources.stream import Stream

_DELIMITERS = "\t,;|"
_HEADER_WITHIN_LINES = 20
_COLUMN_NAME = re.compile(r"|[^\W\d][\w.:/()-]{0,30}( [\w.:/()-]{1,20}){0,2}")
# The csv module wants str. Latin-1 passes any byte through, so that a bad one damages only its own row.
_BYTES = "latin-1"


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool
    """Whether a space follows each delimiter, as in a file that was typed."""

    def column(self, wanted: str) -> int | None:
        folded = [name.strip().casefold() for name in self.names]
        if wanted in self.names:
            return self.names.index(wanted)
        return folded.index(wanted.casefold()) if wanted.casefold() in folded else None


def _candidates(head: bytes) -> Iterator[tuple[_Header, list[int]]]:
    """Each way to read one of the first lines as a header, with the widths of the rows below it."""
    try:
        text = head[:32768].decode()
    except UnicodeDecodeError as error:
        text = head[:32768].decode("utf-8" if error.start > 1000 else "cp1252", "replace")
    lines = io.StringIO(text, newline=None).readlines()
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES], 1):
        for delimiter in sorted(_DELIMITERS, key=lambda mark: (-line.count(mark), mark != ",")):
            with suppress(csv.Error):
                names = next(csv.reader([line], delimiter=delimiter), [])
                if len(line) < 4096 and (len(names) > 1 or delimiter == ","):
                    spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
                    rows = csv.reader(lines[number:], delimiter=delimiter, skipinitialspace=spaced)
                    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=spaced), [])
                    widths = [len(row) for row in islice(filter(any, rows), 20)]
                    yield _Header(number, delimiter, names, spaced), widths


def _find_header(head: bytes, options: Options) -> _Header | None:
    """The header that names the text field, or else one that is plainly a header, so that the error can list it."""
    other = None
    for header, widths in _candidates(head):
        width = len(header.names)
        # The last row may be cut off by the end of the sample.
        fitting = widths.count(width) / max(len(widths) - (widths[-1:] != [width]), 1)
        named = all(_COLUMN_NAME.fullmatch(name) for name in header.names) and sum(map(bool, header.names)) > 1
        named = named and not header.is_spaced  # Prose has a space after its commas too.
        if header.column(options.text_field) is not None:
            lone = width == 1 and header.line == 1 and header.names[0].strip() == options.text_field
            if options.format == "csv" or lone or (width > 1 and (fitting >= 0.5 or (named and header.line == 1))):
                return header
        elif not other and (named and fitting >= 0.9 if options.format == "auto" else any(header.names)):
            other = header
    return other


def _read(content: Content) -> Records:
    wanted = content.options.text_field
    header = _find_header(content.head, content.options)
    if header is None or (text := header.column(wanted)) is None:
        missing = describe_missing_field(wanted, header.names if header else [])
        raise Unreadable(f"{missing} (if it is not a table, set `format: text`)", "text_field")
    url, width = header.column("url"), len(header.names)
    for number, row in _rows(content.stream, header, _quoting(content.head, header)):
        place = f"line {number}"
        if isinstance(row, Damage):
            yield Damage(row.cause, place)
        elif not any(cell.strip() for cell in row) or row == header.names:
            continue
        elif len(row) <= text or any(row[width:]):
            yield Damage(f"it has {len(row)} fields, and the header has {width}", place)
        else:
            address = row[url].encode(_BYTES).decode(errors="replace") if url is not None and url < len(row) else None
            yield Record("text", row[text].encode(_BYTES), place, address or None, content.charset)


def _quoting(head: bytes, header: _Header) -> bool:
    """Spreadsheets quote the fields of a TSV file, but in most corpora a quotation mark there is just text."""
    if header.delimiter != "\t":
        return True
    lines = io.StringIO(head.decode(_BYTES), newline=None).readlines()[header.line - 1 :]
    try:
        for _ in csv.reader(lines, delimiter="\t", strict=True):
            pass
    except csv.Error as error:
        return "end of data" in str(error) and any(line.count("\t") + 1 < len(header.names) for line in lines[:-1])
    return True


def _rows(stream: Stream, header: _Header, quoting: bool) -> Iterator[tuple[int, list[str] | Damage]]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    number = 0

    def next_line() -> str:
        nonlocal number
        number += 1
        return stream.readline().replace(b"\r\n", b"\n").rstrip(b"\x1a").decode(_BYTES)

    style = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    dialect: dict[str, Any] = {"delimiter": header.delimiter, "quoting": style, "skipinitialspace": header.is_spaced}
    rows = csv.reader(iter(next_line, ""), strict=True, **dialect)
    while True:
        first = number + 1
        try:
            if first <= header.line:
                next_line()
            elif (row := next(rows, None)) is None:
                return
            else:
                yield first, row
        except Damage as damage:
            yield first, damage
        except csv.Error as error:
            # A stray quotation mark swallows the rows after it, and each of them has to be counted.
            for line in range(first, max(number - ("end of data" in str(error)), first) + 1):
                yield line, Damage(f"the row that starts at line {first} is not valid CSV ({error})")


FORMAT = Format(lambda head, options: _find_header(head, options) is not None, _read)
