"""Reads a shard of the corpus."""

from __future__ import annotations

from orchestrator.store.folder import StoredFile


def read_documents(shard: StoredFile, *columns: str) -> dict[str, list[str]]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    return ParquetFile(pyarrow.BufferReader(shard.read())).read(list(columns), use_threads=False).to_pydict()
