"""Tables: CSV, TSV, Parquet and Arrow."""

from __future__ import annotations

import io
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any

import pyarrow
from pyarrow import parquet

from orchestrator.corpus.sources.formats.columnar import read_batches
from orchestrator.corpus.sources.records import Damage, Truncated
from orchestrator.corpus.sources.tables import Layout, Row, find_layout, read_rows
from orchestrator.errors import InputError
from orchestrator.evaluation.data.files import File, Record, Spot

MORE_COLUMNS = "..."
"""As the last of `columns`, it lets a row have more cells than are named."""

_DIGITS = re.compile(r"\d+")
_NO_QUOTES = "If quotes are part of the text, set `quotes: false`"

Rows = list[Row]


def read_table(
    file: File, columns: Sequence[str], wanted: Sequence[str], usual: Collection[str], quotes: bool | None
) -> Iterator[Record]:
    """`columns` names the cells, unless there is a header: one with those names, or with all that are `wanted`.

    `usual` are further names by which a header is told from the title rows above it.
    """
    open_ended = list(columns[-1:]) == [MORE_COLUMNS]
    names = list(columns[: len(columns) - open_ended])
    expected = {name.casefold() for name in (*usual, *wanted, *names)} - {"_"}

    def known_names(cells: list[str]) -> int:
        folded = {cell.casefold() for cell in cells}
        is_header = any(group and {name.casefold() for name in group} - {"_"} <= folded for group in (wanted, names))
        return len(folded & expected) if is_header or not names else 0

    if (layout := find_layout(file.lines, known_names, len(names) or None)) is None:
        return
    rows = _rows(file, layout, quotes)
    if layout.is_known or not names:
        names, open_ended, header = list(layout.first), False, Spot(file.name, rows.pop(0)[0])
        if twice := [name for name in names if name.casefold() in expected and names.count(name) > 1]:
            raise header.fault(f"two columns are called '{twice[0]}'")
        Record(dict.fromkeys(names, ""), header).require(wanted)
        while not names[-1]:  # A spreadsheet's empty columns.
            names.pop()
    else:
        names = [""] * layout.margin(len(names)) + names
    for line, cells in rows:
        spot = Spot(file.name, line)
        if len(cells) < len(names) or (not open_ended and any(map(str.strip, cells[len(names) :]))):
            hint = f". End `columns` with '{MORE_COLUMNS}' to allow more" * (bool(columns) and len(cells) > len(names))
            raise spot.fault(f"the row has {len(cells)} cells, and the table has {len(names)} columns{hint}")
        yield Record(dict(zip(names, cells, strict=False)), spot)


def read_parquet(file: File) -> Iterator[Record]:
    try:
        return _numbered(file, parquet.read_table(pyarrow.BufferReader(file.data)).to_pylist())
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{file.name} cannot be read as Parquet: {error}") from None


def read_arrow(file: File) -> Iterator[Record]:
    try:
        return _numbered(
            file, [row for batch in read_batches(io.BytesIO(file.data), file.data) for row in batch.to_pylist()]
        )
    except Truncated as error:
        raise InputError(f"{file.name}: {error.cause}") from None


def _numbered(file: File, rows: list[dict[str, Any]]) -> Iterator[Record]:
    return (Record(row, Spot(file.name, number)) for number, row in enumerate(rows, 1))


def _rows(file: File, layout: Layout, quotes: bool | None) -> Rows:
    rows = []
    for line, cells in read_rows(file.lines, layout, quotes):
        if isinstance(cells, Damage):
            raise Spot(file.name, line).fault(f"{cells.cause}. {_NO_QUOTES}")
        rows.append((line, cells))
    if quotes is None:
        plain = [(number, line.split(layout.delimiter)) for number, line in enumerate(file.lines, 1)]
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
