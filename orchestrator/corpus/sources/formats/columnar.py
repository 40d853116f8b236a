"""What Parquet and Arrow files share: finding the columns that a source names, and making records of their rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.corpus.sources.formats.base import Options
from orchestrator.corpus.sources.records import (
    MAX_RECORD_BYTES,
    OVER_TEXT_LIMIT,
    Damage,
    Record,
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
            place, fields = f"row {rows_before + at + 1}", {path: values[at] for path, values in others.items()}
            if text and len(text) > MAX_RECORD_BYTES:
                yield Damage(OVER_TEXT_LIMIT, place)
            else:
                yield Record("text", text or b"", place, fields.get("url"), "utf-8", fields=fields)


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
