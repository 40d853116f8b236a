"""Writes documents as Parquet shards."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from orchestrator.sources.convert import Document
from orchestrator.sources.formats.base import Options
from orchestrator.store.folder import Folder, StoredFile

SHARD_BYTES = 32 << 20
SHARD_DOCUMENTS = 200_000
_COLUMNS = {"id": pa.string(), "text": pa.string(), "url": pa.string(), "web": pa.bool_()}

Shard = dict[str, Any]
"""`name`, `documents` and `bytes` of text."""


class ShardWriter:
    """The documents of one task."""

    def __init__(self, output: Folder, task: int, options: Options) -> None:
        self._metadata = options.metadata
        self._schema = pa.schema(_COLUMNS | dict.fromkeys(options.keep_fields, pa.string()))
        self._output, self._task = output, task
        self._shards: list[Shard] = []
        self._rows: list[tuple[Any, ...]] = []
        self._bytes = self._count = 0

    def add(self, document: Document) -> None:
        text = utf8(document.text)
        values = (document.url or None, *map(document.fields.get, self._metadata))
        url, own_id, *kept = (None if value is None else utf8(value) for value in values)
        identifier = own_id or utf8(document.name) or f"{xxhash.xxh3_64_hexdigest(text)}-{self._task}-{self._count}"
        self._rows.append((identifier, text, url, document.web, *kept))
        self._count += 1
        self._bytes += len(text)
        if self._bytes >= SHARD_BYTES or len(self._rows) >= SHARD_DOCUMENTS:
            self.flush()

    def flush(self) -> list[Shard]:
        """Writes what is waiting, and returns all shards so far."""
        if self._rows:
            part = f"_{len(self._shards):05d}" if self._shards else ""
            table = pa.table(list(zip(*self._rows, strict=True)), schema=self._schema)
            self._shards.append(_write(self._output, f"documents/{self._task:06d}{part}.parquet", table, self._bytes))
            self._rows, self._bytes = [], 0
        return self._shards


def trim(task: tuple[str, StoredFile, int], output: Folder) -> list[Shard]:
    """Writes as many of a shard's first documents as fit in so many bytes, as a new shard."""
    name, file, room = task
    table = pq.ParquetFile(pa.BufferReader(file.read())).read()
    count = used = 0
    for text in table["text"]:
        if used + text.as_buffer().size > room:
            break
        count, used = count + 1, used + text.as_buffer().size
    return [_write(output, name.replace(".parquet", "_head.parquet"), table[:count], used)] if count else []


def _write(output: Folder, name: str, table: pa.Table, text_bytes: int) -> Shard:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", use_dictionary=False, write_statistics=False)
    output.write(name, sink.getvalue().to_pybytes())
    return {"name": name, "documents": len(table), "bytes": text_bytes}


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, as in a tweet that was cut inside an emoji.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
