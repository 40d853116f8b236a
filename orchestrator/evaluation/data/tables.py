"""Tables: CSV, TSV and Parquet."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence
from functools import cache

from orchestrator.errors import InputError
from orchestrator.evaluation.data.files import MOST_BYTES, File, Record, Spot

MORE_COLUMNS = "..."
"""As the last of `columns`, it lets a row have more cells than are named."""

_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')
_DIGITS = re.compile(r"\d+")
_NO_QUOTES = "If quotes are part of the text, set `quotes: false`"

Rows = list[tuple[int, list[str]]]


def read_table(
    file: File, columns: Sequence[str], wanted: Sequence[str], quotes: bool | None, delimiter: str | None = None
) -> Iterator[Record]:
    """`columns` names the cells, unless the first row is a header: one with those names, or all that are `wanted`."""
    if stated := re.match(r"sep=(.)\n", file.text):  # Excel's way to name the delimiter. The line stays, but blank.
        file, delimiter = File(file.name, file.text[5:].encode()), stated[1]
    delimiter = delimiter or _delimiter_of(file, columns)
    rows = [(line, cells) for line, cells in _rows(file, delimiter, quotes) if any(map(str.strip, cells))]
    if not rows:
        return
    names, first = list(columns), [cell.strip() for cell in rows[0][1]]
    if (
        not names
        or names == first
        or (wanted and {name.lower() for name in wanted} <= {name.lower() for name in first})
    ):
        names, header = first, Spot(file.name, rows.pop(0)[0])
        if twice := [name for name in wanted if names.count(name) > 1]:
            raise header.fault(f"two columns are called '{twice[0]}'")
        Record(dict.fromkeys(names, ""), header).require(wanted)
    open_ended = names[-1] == MORE_COLUMNS
    names = names[: len(names) - open_ended]
    while not names[-1]:  # A spreadsheet's empty columns.
        names.pop()
    for line, cells in rows:
        spot = Spot(file.name, line)
        if len(cells) < len(names) or (not open_ended and any(map(str.strip, cells[len(names) :]))):
            hint = f". End `columns` with '{MORE_COLUMNS}' to allow more" * (bool(columns) and len(cells) > len(names))
            raise spot.fault(f"the row has {len(cells)} cells, and the table has {len(names)} columns{hint}")
        yield Record(dict(zip(names, cells, strict=False)), spot)


def read_parquet(file: File) -> Iterator[Record]:
    import pyarrow
    from pyarrow import parquet

    try:
        rows = parquet.read_table(pyarrow.BufferReader(file.data)).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{file.name} cannot be read as Parquet: {error}") from None
    return (Record(row, Spot(file.name, number)) for number, row in enumerate(rows, 1))


def _delimiter_of(file: File, columns: Sequence[str]) -> str:
    first = next((line for line in file.lines if line.strip()), "")
    if "\t" in first and (file.suffix != "csv" or "\t" in _QUOTED_CELL.sub("", first)):
        return "\t"
    counts = {mark: _QUOTED_CELL.sub("", first).count(mark) + 1 for mark in ",;|"}
    best = max(counts, key=lambda mark: (counts[mark] == len(columns), counts[mark]))
    return "\t" if counts[best] == 1 and file.suffix != "csv" else best


def _rows(file: File, delimiter: str, quotes: bool | None) -> Rows:
    plain = [(number, line.split(delimiter)) for number, line in enumerate(file.lines, 1)]
    if quotes is False or (quotes is None and delimiter == "\t" and not _was_written_with_quotes(plain)):
        return plain
    csv.field_size_limit(MOST_BYTES)
    reader, rows, line = csv.reader(io.StringIO(file.text), delimiter=delimiter, strict=True), [], 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error:
        raise Spot(file.name, line).fault(f"a quote opens a cell here, and does not close it. {_NO_QUOTES}") from None
    if quotes is None:
        _refuse_swallowed_rows(file, rows, plain)
    return rows


def _refuse_swallowed_rows(file: File, rows: Rows, plain: Rows) -> None:
    """Two stray quotes make one cell of all that lies between them. Its lines give it away: each has a row's edge."""

    @cache
    def values_at(edge: int) -> set[str]:
        return {_DIGITS.sub("0", cells[edge]) for _, cells in rows if cells}

    for line, cells in rows:
        spanned = [own for _, own in plain[line - 1 : line + sum(cell.count("\n") for cell in cells)]]
        filled = [own for own in spanned if any(map(str.strip, own))]
        if len(filled) > 1 and all(len(own) >= len(cells) > 1 for own in filled):
            edges = [edge for edge in (0, -1) if "\n" not in cells[edge]]
            if any(all(_DIGITS.sub("0", own[edge]) in values_at(edge) for own in filled) for edge in edges):
                message = f"a quote joins this line to line {line + len(spanned) - 1}, though each looks like a row"
                raise Spot(file.name, line).fault(f"{message}. {_NO_QUOTES}; if they are one row, `quotes: true`")


def _was_written_with_quotes(rows: Rows) -> bool:
    """In GLUE's files a quote is text. A spreadsheet encloses each cell that has one, and doubles it."""
    quoted = [cell for _, cells in rows for cell in cells if '"' in cell]
    if not quoted or not all(map(_QUOTED_CELL.fullmatch, quoted)):
        return False
    return any('""' in cell[1:-1] for cell in quoted) or all(
        any('"' in cell for cell in cells) for _, cells in rows[:5]
    )
