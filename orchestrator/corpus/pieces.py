"""Cuts stored documents into the shards that one task can hold."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from orchestrator.corpus.document import read_table
from orchestrator.steps.step import Result
from orchestrator.store.folder import StoredFile

SHARD_BYTES = 16 << 20
SHARD_DOCUMENTS = 50_000


class Piece(NamedTuple):
    """The rows of a stored file that make one shard."""

    file: StoredFile
    rows: range
    size: int
    origin: int
    """The index of its source, or of its earlier corpus."""

    def read(self, columns: list[str] | None = None) -> pa.Table:
        table = read_table(self.file, columns)
        if len(table) > len(self.rows):  # A copy, so that the rest of the file is freed.
            table = table.take(np.arange(self.rows.start, self.rows.stop))
        return table


def pieces_of(result: Result, origin: int) -> Iterator[Piece]:
    for shard in result.summary["shards"]:
        rows, size = shard["documents"], shard["bytes"]
        count = min(rows, max(-(-size // SHARD_BYTES), -(-rows // SHARD_DOCUMENTS)))
        for start, stop in pairwise(rows * index // count for index in range(count + 1)):
            yield Piece(result.files[shard["name"]], range(start, stop), size // count, origin)
