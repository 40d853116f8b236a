"""Parquet. Only the text column and a `url` column are read."""

from __future__ import annotations

import os
import tempfile
from itertools import accumulate
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.sources.formats.base import Content, Format, Records, Span
from orchestrator.sources.records import (
    MAX_RECORD_BYTES,
    OVER_RECORD_LIMIT,
    Damage,
    Record,
    Unreadable,
    describe_missing_field,
)

_CORRUPT = (pa.ArrowException, OSError, UnicodeDecodeError)
_BATCH_ROWS = 16
"""Few, because a batch of books has to fit in memory too."""


def _read(content: Content) -> Records:
    if content.as_stored and content.file.seekable():
        yield from _rows(content.file, content)
        return
    with tempfile.TemporaryFile() as copy:  # The index of a Parquet file is at its end.
        try:
            while block := content.stream.read(1 << 20):
                copy.write(block)
        except Damage as damage:
            raise Unreadable(damage.cause) from None
        yield from _rows(copy, content)


def _open(file: IO[bytes]) -> pq.ParquetFile:
    try:
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    except _CORRUPT as error:
        if getattr(error, "errno", None):  # The disk or the network failed, not the data.
            raise
        raise Unreadable(f"it is cut short or is not Parquet: {error}") from None
    if sum(group.num_rows for group in _groups(table)) != table.metadata.num_rows:
        raise Unreadable("its Parquet index is corrupt: the row counts do not add up")
    return table


def _holds_text(type: pa.DataType) -> bool:
    return any(word in str(getattr(type, "value_type", type)) for word in ("string", "binary", "null")) and (
        not pa.types.is_nested(type)
    )


def _rows(file: IO[bytes], content: Content) -> Records:
    table, wanted = _open(file), content.options.text_field
    types = dict(zip(table.schema_arrow.names, table.schema_arrow.types, strict=True))
    if wanted not in types:
        raise Unreadable(describe_missing_field(wanted, list(types)), "text_field")
    if not _holds_text(types[wanted]):
        raise Unreadable(f"the field '{wanted}' holds {types[wanted]}, not text", "text_field")
    columns = [wanted, "url"] if wanted != "url" and _holds_text(types.get("url", pa.int8())) else [wanted]
    last = 0
    for group, start in enumerate(_group_starts(table, file.seek(0, os.SEEK_END))):
        row, last = last, last + table.metadata.row_group(group).num_rows
        if content.span and not content.span[0] <= start < content.span[1]:
            continue
        try:
            for batch in table.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False):
                values = [batch.column(name).cast(pa.large_binary()).to_pylist() for name in columns]
                for text, *url in zip(*values, strict=True):
                    row += 1
                    if text and len(text) > MAX_RECORD_BYTES:
                        yield Damage(OVER_RECORD_LIMIT, f"row {row}")
                    else:
                        address = url[0].decode(errors="replace") if any(url) else None
                        yield Record("text", text or b"", f"row {row}", address, "utf-8")
        except _CORRUPT as error:
            if getattr(error, "errno", None):
                raise
            for lost in range(row, last):
                yield Damage(f"its row group is corrupt ({str(error).strip()})", f"row {lost + 1}")


def _groups(table: pq.ParquetFile) -> list[pq.RowGroupMetaData]:
    return [table.metadata.row_group(group) for group in range(table.num_row_groups)]


def _group_starts(table: pq.ParquetFile, size: int) -> list[int]:
    """Estimates. The exact offsets are in the columns' metadata, and pyarrow aborts the process if that is corrupt."""
    *starts, total = 0, *accumulate(max(group.total_byte_size, 1) for group in _groups(table))
    return [start * size // total for start in starts]


def _spans(content: Content, size: int, target: int) -> list[Span]:
    if not content.as_stored:
        return []
    spans, first = [], 0
    for start in _group_starts(_open(content.file), size):
        if start - first >= target:
            spans.append((first, start))
            first = start
    return [*spans, (first, size)]


FORMAT = Format(lambda head, options: head.startswith(b"PAR1\x15"), _read, _spans, is_text=False)
