"""Parquet, and Arrow's two formats: the file (Feather) and the stream that `datasets.save_to_disk` writes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.corpus.sources.decoding import ForwardReader
from orchestrator.corpus.sources.records import (
    MAX_RECORD_BYTES,
    OVER_TEXT_LIMIT,
    Content,
    Damage,
    FileFormat,
    Options,
    Record,
    Records,
    Span,
    Truncated,
    Unreadable,
    describe_missing_field,
)
from orchestrator.corpus.sources.tables import MISSING, as_string, find_field, match_name

CORRUPT = (pa.ArrowException, OSError, UnicodeDecodeError)
BATCH_ROWS = 16
"""Few, because a batch of books has to fit in memory too."""


@dataclass(frozen=True)
class _Column:
    names: tuple[str, ...]
    """A column, and the fields of the structs that lead down from it."""
    type: pa.DataType
    rest: str = ""
    """What is left of a dotted name where it meets a list or a map."""

    def array(self, batch: pa.RecordBatch) -> pa.Array:
        column = batch.column(self.names[0])
        return pc.struct_field(column, list(self.names[1:])) if self.names[1:] else column

    def strings(self, batch: pa.RecordBatch) -> list[str | None]:
        array = self.array(batch)
        values: list[Any] = (array.cast(pa.string()) if pa.types.is_temporal(self.type) else array).to_pylist()
        if pa.types.is_map(self.type):
            values = [value and {str(key): entry for key, entry in value} for value in values]
        found = [find_field(value, self.rest) for value in values] if self.rest else values
        return [None if value is MISSING else as_string(value) for value in found]


class Columns:
    def __init__(self, schema: pa.Schema, options: Options) -> None:
        wanted = options.text_field
        if (text := _find(schema, wanted)) is None:
            raise Unreadable(describe_missing_field(wanted, schema.names), "text_field")
        if not _holds_text(text.type):
            raise Unreadable(f"the field '{wanted}' holds {text.type}, not text", "text_field")
        self._text = text
        self._others = {path: column for path in ("url", *options.metadata) if (column := _find(schema, path))}

    @property
    def paths(self) -> list[str]:
        """All that has to be read from a Parquet file."""
        return list(dict.fromkeys(".".join(column.names) for column in (self._text, *self._others.values())))

    def records(self, batch: pa.RecordBatch, rows_before: int) -> Iterator[Record | Damage]:
        others = {path: column.strings(batch) for path, column in self._others.items()}
        for at, text in enumerate(self._text.array(batch).cast(pa.large_binary()).to_pylist()):
            row = str(rows_before + at + 1)
            place, fields = f"row {row}", {path: values[at] for path, values in others.items()}
            if text and len(text) > MAX_RECORD_BYTES:
                yield Damage(OVER_TEXT_LIMIT, place)
            else:
                yield Record("text", text or b"", place, fields.get("url"), "utf-8", fields=fields, position=row)


def _find(fields: pa.Schema | pa.StructType, path: str, above: tuple[str, ...] = ()) -> _Column | None:
    types = {field.name: field.type for field in fields}
    for end in (len(path), *(at for at, character in enumerate(path) if character == ".")):
        if (name := match_name(path[:end], types)) is None:
            continue
        if [field.name for field in fields].count(name) > 1:
            raise Unreadable(f"two columns are called '{name}'")
        rest, type = path[end + 1 :], types[name]
        if rest and pa.types.is_struct(type):
            return _find(type, rest, (*above, name))
        return _Column((*above, name), type, rest) if not rest or pa.types.is_nested(type) else None
    return None


def _holds_text(type: pa.DataType) -> bool:
    words = ("string", "binary", "null")
    return any(word in str(getattr(type, "value_type", type)) for word in words) and not pa.types.is_nested(type)


def _read_parquet(content: Content) -> Records:
    with content.seekable() as file:
        yield from _rows(file, content)


def _open_parquet(file: IO[bytes]) -> pq.ParquetFile:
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
    table = _open_parquet(file)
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


def _parquet_spans(content: Content, size: int, target: int) -> list[Span]:
    if not content.as_stored:
        return []
    try:
        starts = _group_starts(_open_parquet(content.file), size)
    except Truncated:  # Reading reports it.
        return []
    spans, first = [], 0
    for start in starts:
        if start - first >= target:
            spans.append((first, start))
            first = start
    return [*spans, (first, size)]


PARQUET = FileFormat(lambda head, options: head.startswith(b"PAR1\x15"), _read_parquet, _parquet_spans, is_text=False)


_ARROW_FILE = b"ARROW1\0\0"
# A marker, the length of the schema, and a small offset into that.
_ARROW_STREAM = re.compile(rb"\xff{4}...\0.\0\0\0", re.DOTALL)


def is_arrow(head: bytes) -> bool:
    return head.startswith(_ARROW_FILE) or bool(_ARROW_STREAM.match(head))


def read_batches(file: IO[bytes], head: bytes) -> Iterator[pa.RecordBatch]:
    """Raises `Truncated`. Only the file format has to seek."""
    try:
        if head.startswith(_ARROW_FILE):
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)  # Arrow has no checksums, and a bad offset would crash the process.
            yield batch
    except (*CORRUPT, Damage) as error:
        if getattr(error, "errno", None):  # The disk or the network failed, not the data.
            raise
        raise Truncated(f"its Arrow data is cut off or corrupt ({getattr(error, 'cause', error)})") from None


def _read_arrow(content: Content) -> Records:
    forward = nullcontext(cast(IO[bytes], ForwardReader(content.stream.read)))
    with content.seekable() if content.head.startswith(_ARROW_FILE) else forward as file:
        rows = 0
        for batch in read_batches(file, content.head):
            columns = Columns(batch.schema, content.options)
            for start in range(0, len(batch), BATCH_ROWS):
                yield from columns.records(batch.slice(start, BATCH_ROWS), rows + start)
            rows += len(batch)


ARROW = FileFormat(lambda head, options: is_arrow(head), _read_arrow, is_text=False)
