"""Parquet. Only the columns that the source needs are read."""

from __future__ import annotations

import os
from itertools import accumulate
from typing import IO

import pyarrow.parquet as pq

from orchestrator.corpus.sources.formats.base import Content, Format, Records, Span
from orchestrator.corpus.sources.formats.columnar import BATCH_ROWS, CORRUPT, Columns
from orchestrator.corpus.sources.records import Damage, Truncated, Unreadable


def _read(content: Content) -> Records:
    with content.seekable() as file:
        yield from _rows(file, content)


def _open(file: IO[bytes]) -> pq.ParquetFile:
    try:
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    except CORRUPT as error:
        if getattr(error, "errno", None):  # The disk or the network failed, not the data.
            raise
        raise Truncated(f"it is cut off, or is not Parquet ({error})") from None
    if sum(group.num_rows for group in _groups(table)) != table.metadata.num_rows:
        raise Unreadable("its Parquet index is corrupt: the row counts do not add up")
    return table


def _rows(file: IO[bytes], content: Content) -> Records:
    table = _open(file)
    columns = Columns(table.schema_arrow, content.options)
    last = 0
    for group, start in enumerate(_group_starts(table, file.seek(0, os.SEEK_END))):
        row, last = last, last + table.metadata.row_group(group).num_rows
        if content.span and not content.span[0] <= start < content.span[1]:
            continue
        try:
            for batch in table.iter_batches(BATCH_ROWS, [group], columns.paths, use_threads=False):
                yield from columns.records(batch, row)
                row += len(batch)
        except CORRUPT as error:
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
    try:
        starts = _group_starts(_open(content.file), size)
    except Truncated:  # Reading reports it.
        return []
    spans, first = [], 0
    for start in starts:
        if start - first >= target:
            spans.append((first, start))
            first = start
    return [*spans, (first, size)]


FORMAT = Format(lambda head, options: head.startswith(b"PAR1\x15"), _read, _spans, is_text=False)
