"""The one reader of CSV and TSV, and finding a field in a record as users name it.

`find_layout` looks at a file's first lines for the delimiter, the title rows and the header. `read_rows` then yields
the cells. What a row of the wrong width means is for the caller to say.
"""

from __future__ import annotations

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from typing import Any

from orchestrator.corpus.sources.records import MAX_RECORD_BYTES, Damage

MISSING: Any = object()


def match_name(wanted: str, names: Collection[str]) -> str | None:
    """The name that is spelt as `wanted`, or else the only one that differs from it just in case and outer spaces."""
    if wanted in names:
        return wanted
    alike = {name for name in names if name.strip().casefold() == wanted.casefold()}
    return alike.pop() if len(alike) == 1 else None


def find_field(value: Any, path: str) -> Any:
    """The value at `path`, or MISSING. `a.b` reaches into a mapping, or into each mapping of a list."""
    if value is None:
        return None
    if isinstance(value, list):
        found = [find_field(entry, path) for entry in value]
        return MISSING if any(entry is MISSING for entry in found) else found
    if not isinstance(value, Mapping):
        return MISSING
    if (name := match_name(path, value)) is not None:
        return value[name]
    for dot in (at for at, character in enumerate(path) if character == "."):
        if (name := match_name(path[:dot], value)) is not None:
            return find_field(value[name], path[dot + 1 :])
    return MISSING


def pick(record: Mapping[str, Any], paths: Iterable[str]) -> dict[str, str | None]:
    """Those of `paths` that the record has, as strings."""
    values = ((path, find_field(record, path)) for path in paths)
    return {path: as_string(value) for path, value in values if value is not MISSING}


def as_string(value: Any) -> str | None:
    """Numbers, lists and mappings are written as JSON."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, bool | int | float | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=as_string)
    return str(value)  # Dates and decimals, from Parquet.


DELIMITERS = "\t,;|"
HEADER_WITHIN_LINES = 50
_TITLES_OVER_ONE_COLUMN = 4
_SAMPLE_ROWS = 20
_QUOTING_SAMPLE_CHARACTERS = 1 << 20

_COLUMN_NAME = re.compile(r"|[^\W\d][\w.:/()-]{0,30}( [\w.:/()-]{1,20}){0,2}")
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_TSV_CELL = re.compile(r'(?:"((?:[^"]++|"")*+)"|[^"\t\n]*+)(?:[\t\n]|\Z)')
_OPEN_CELL = re.compile(r'"(?:[^"]++|"")*+\Z')

Row = tuple[int, list[str]]
"""The line that a row starts on, and its cells."""


@dataclass(frozen=True)
class TableLayout:
    delimiter: str
    is_spaced: bool
    """Whether a space follows each delimiter, as in a file that was typed."""
    line: int
    """The first line of the table itself, below any title."""
    first: list[str]
    """The cells of that line, without the space around them."""
    fit: float
    """The share of the next rows that are as wide as the first."""
    is_known: bool = False
    """Whether the first row is a header that the caller has recognised."""

    @property
    def has_plain_names(self) -> bool:
        """Prose has commas too, but with a space after them."""
        named = all(map(_COLUMN_NAME.fullmatch, self.first)) and sum(map(bool, self.first)) > 1
        return named and not self.is_spaced

    def margin(self, width: int) -> int:
        """The empty columns that a spreadsheet has left before a table of `width` columns."""
        return max(0, min(len(list(takewhile(lambda cell: not cell, self.first))), len(self.first) - width))


def find_layout(
    lines: Sequence[str], known_names: Callable[[list[str]], int], width: int | None = None
) -> TableLayout | None:
    """None if all `lines` are blank. They come without their ends.

    `known_names` counts the cells of a row that are names which the caller expects. The row with the most is the
    header. If there is none, the table starts at its first full row, which may be a header or not. `width` is the
    number of columns, where that is known.
    """
    lines = list(lines[: HEADER_WITHIN_LINES + 10 * _SAMPLE_ROWS])
    delimiters = DELIMITERS
    if stated := _STATED_DELIMITER.fullmatch(lines[0] if lines else ""):  # Excel's way to name it.
        lines[0], delimiters = "", stated[1]
    present = [mark for mark in delimiters if mark == delimiters[0] or any(mark in line for line in lines)]
    tables = {mark: rows for mark in present if (rows := _sample(lines, mark))}
    headers = [found for mark, rows in tables.items() for found in _headers(lines, rows, mark, known_names)]
    if headers:
        return max(headers, key=lambda found: _merit_of_header(*found))[1]
    if width == 1 and not stated:
        tables = {mark: rows for mark, rows in tables.items() if mark == "\t"}
    layouts = [_layout(lines, rows, _count_titles(rows), mark) for mark, rows in tables.items()]

    def merit(layout: TableLayout) -> tuple[bool, bool, float, bool, int]:
        columns = len(layout.first)
        is_expected = sum(map(bool, layout.first)) == width and layout.fit >= 0.5
        return is_expected, columns > 1, round(layout.fit, 1), layout.delimiter == "\t", columns

    return max(layouts, key=merit, default=None)


def _merit_of_header(known: int, layout: TableLayout) -> tuple[int, bool, int, bool, float]:
    """A title may be the name of a column too, so the top of a regular table wins over an earlier lone word."""
    is_regular = layout.has_plain_names and layout.fit >= 0.9
    return known, is_regular, -layout.line, len(layout.first) > 1, layout.fit


def _sample(lines: list[str], delimiter: str) -> list[Row]:
    """The rows that are not empty. A quotation mark that is never closed costs only its own line."""
    rows: list[Row] = []
    at = 0
    csv.field_size_limit(MAX_RECORD_BYTES)
    while at < len(lines) and len(rows) < HEADER_WITHIN_LINES + _SAMPLE_ROWS:
        rest = (f"{line}\n" for line in islice(lines, at, None))
        reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            cells, length = next(reader), reader.line_num
        except csv.Error:
            cells, length = lines[at].split(delimiter), 1
        if any(map(str.strip, cells)):
            rows.append((at + 1, [cell.strip() for cell in cells]))
        at += length
    return rows


def _headers(
    lines: list[str], rows: list[Row], delimiter: str, known_names: Callable[[list[str]], int]
) -> Iterator[tuple[int, TableLayout]]:
    titles = _count_titles(rows)
    for index, (line, cells) in enumerate(rows):
        if line > HEADER_WITHIN_LINES or not (known := known_names(cells)):
            continue
        layout = _layout(lines, rows, index, delimiter, is_known=True)
        is_all_names = sum(map(bool, cells)) > 1 and all(map(_COLUMN_NAME.fullmatch, cells))
        tops_one_column = index < _TITLES_OVER_ONE_COLUMN and all(len(others) == 1 for _, others in rows)
        # One expected word further down may just as well be a value, and the rows above it would be lost.
        if index <= titles or known > 1 or tops_one_column or is_all_names:
            yield known, layout


def _count_titles(rows: list[Row]) -> int:
    """Title rows have a single cell, or are set apart by an empty row and are not as wide as the table."""
    filled = [sum(map(bool, cells)) for _, cells in rows]
    usual = max(Counter(filled).items(), key=lambda entry: entry[::-1])[0]
    if usual == 1 and filled[-1] > 1:  # The titles outnumber the rows of a small table.
        usual = filled[-1]
    odd = len(list(takewhile(lambda count: count != usual, filled)))
    set_apart = max((at for at in range(1, odd + 1) if rows[at][0] > rows[at - 1][0] + 1), default=0)
    # Where there are two columns, a row with one of them empty is an example that lacks a value.
    lone = takewhile(lambda at: filled[at] == 1 and (usual > 2 or len(rows[at][1]) == 1), range(set_apart, odd))
    return set_apart + len(list(lone))


def _layout(lines: list[str], rows: list[Row], index: int, delimiter: str, is_known: bool = False) -> TableLayout:
    line, first = rows[index]
    below = rows[index + 1 : index + 1 + _SAMPLE_ROWS]
    fitting = [
        len(cells) == len(first) or (len(cells) > len(first) and not any(cells[len(first) :])) for _, cells in below
    ]
    # The last row may be cut off by the end of the sample.
    fit = sum(fitting) / max(len(fitting) - (fitting[-1:] == [False]), 1)
    if len(first) == 1:  # With one column, a comma parts nothing.
        return TableLayout("\t", False, line, first, fit, is_known)
    typed = [lines[number - 1] for number, _ in [rows[index], *([] if is_known else below)]]
    is_spaced = delimiter != "\t" and all(text.count(delimiter) == text.count(f"{delimiter} ") for text in typed)
    return TableLayout(delimiter, is_spaced, line, first, fit, is_known)


def read_rows(
    lines: Iterable[str | Damage], layout: TableLayout, quotes: bool | None = None
) -> Iterator[tuple[int, list[str] | Damage]]:
    """The rows from `layout.line` on that are not empty. A header comes once, even where files were joined.

    `lines` are all of the file's, without their ends. `quotes` says whether quotation marks enclose cells.
    """
    numbered = islice(enumerate(lines, 1), layout.line - 1, None)
    for number, row in _parse(numbered, layout, quotes):
        if not isinstance(row, Damage):
            names = [cell.strip().removeprefix("\ufeff") for cell in row]
            if not any(names) or (layout.is_known and number > layout.line and names == layout.first):
                continue
        yield number, row


def _parse(
    lines: Iterator[tuple[int, str | Damage]], layout: TableLayout, quotes: bool | None
) -> Iterator[tuple[int, list[str] | Damage]]:
    if quotes or (quotes is None and layout.delimiter != "\t"):
        yield from _parse_quoted(lines, layout)
        return
    for number, line in lines:
        if quotes is None and isinstance(line, str) and '"' in line:
            seen: list[tuple[int, str | Damage]] = [(number, line)]
            size = len(line)
            while size < _QUOTING_SAMPLE_CHARACTERS and (entry := next(lines, None)):
                seen.append(entry)
                size += len(str(entry[1])) + 1
            sample = [text for _, text in seen if isinstance(text, str)]
            quotes = _was_written_with_quotes(sample, len(layout.first), from_start=number <= layout.line + 1)
            yield from _parse(chain(seen, lines), layout, quotes)
            return
        yield number, line if isinstance(line, Damage) else line.split(layout.delimiter)


def _was_written_with_quotes(lines: list[str], width: int, from_start: bool) -> bool:
    """In most TSV corpora a quotation mark is text. A spreadsheet encloses each cell that has one, and doubles it."""
    text, at, enclosed = "\n".join(lines), 0, []
    while at < len(text) and (cell := _TSV_CELL.match(text, at)):
        enclosed += [cell[1]] if cell[1] is not None else []
        at = cell.end()
    has_broken_rows = any(line.count("\t") + 1 < width for line in lines if line.strip())
    if at < len(text):
        may_close_later = len(text) >= _QUOTING_SAMPLE_CHARACTERS - 1 and _OPEN_CELL.match(text, at)
        if not (may_close_later and (enclosed or has_broken_rows)):
            return False
    if any('""' in cell for cell in enclosed):
        return True
    if any("\n" in cell for cell in enclosed):
        return has_broken_rows or width == 1  # Or else two stray marks lie some rows apart.
    encloses_every_row = from_start and all('"' in line for line in lines[:5] if line.strip())
    return encloses_every_row or all(re.search("[\t,;]", cell) for cell in enclosed)


def _parse_quoted(
    lines: Iterator[tuple[int, str | Damage]], layout: TableLayout
) -> Iterator[tuple[int, list[str] | Damage]]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    taken: list[int] = []

    def next_line() -> str:
        number, line = next(lines)
        taken.append(number)
        if isinstance(line, Damage):
            raise line
        return f"{line}\n"

    reader = csv.reader(iter(next_line, ""), delimiter=layout.delimiter, skipinitialspace=layout.is_spaced, strict=True)
    while True:
        taken.clear()
        try:
            if (cells := next(reader, None)) is None:
                return
            yield taken[0], cells
        except Damage as damage:
            yield taken[0], damage
        except csv.Error as error:
            # A stray quotation mark swallows the rows after it, and each of them has to be counted.
            cause = f"a quote opens a cell in the row at line {taken[0]}, and does not close it ({error})"
            yield from ((number, Damage(cause)) for number in taken)
