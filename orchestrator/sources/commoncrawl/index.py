"""Finds the wanted pages in a file of the columnar index."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.sources.commoncrawl.labels import OTHER_LANGUAGE, mentions
from orchestrator.sources.records import Unreadable
from orchestrator.sources.tally import Tally

Pointer = tuple[str, int, int]
"""The path of a WARC file, and the offset and length of a record in it."""

_LABEL = "content_languages"
_POINTER = ["warc_filename", "warc_record_offset", "warc_record_length"]


def matching_records(file: IO[bytes], languages: Collection[str], tally: Tally) -> Iterator[Pointer]:
    """Counts the other rows in `tally`."""
    if not file.seekable():
        raise Unreadable("its server answers no range requests, so the index is of no use", "use_index")
    try:
        index = pq.ParquetFile(file, pre_buffer=False)
        if missing := [name for name in (_LABEL, *_POINTER) if name not in index.schema_arrow.names]:
            raise Unreadable(f"it has no column {missing[0]}; older crawls have no labels", "use_index")
        for batch in index.iter_batches(columns=[_LABEL, *_POINTER], use_threads=False):
            labels = batch[_LABEL].cast(pa.string())
            wanted = [label for label in labels.unique().to_pylist() if label and mentions(label, languages)]
            rows = batch.filter(pc.is_in(labels, pa.array(wanted, pa.string())))
            tally.dropped[OTHER_LANGUAGE] += len(batch) - len(rows)
            yield from zip(*(rows[name].to_pylist() for name in _POINTER), strict=True)
    except (pa.ArrowException, OSError) as error:
        raise Unreadable(f"it is not a readable Parquet file: {error}", "base_url") from None
