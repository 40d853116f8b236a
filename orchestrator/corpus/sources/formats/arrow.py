"""Arrow's two formats: the file, which is also Feather, and the stream that `datasets.save_to_disk` writes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import nullcontext
from typing import IO, cast

import pyarrow as pa

from orchestrator.corpus.sources.compression import Forward
from orchestrator.corpus.sources.formats.base import Content, Format, Records
from orchestrator.corpus.sources.formats.columnar import BATCH_ROWS, CORRUPT, Columns
from orchestrator.corpus.sources.records import Damage, Truncated

_FILE = b"ARROW1\0\0"
# A marker, the length of the schema, and a small offset into that.
_STREAM = re.compile(rb"\xff{4}...\0.\0\0\0", re.DOTALL)


def is_arrow(head: bytes) -> bool:
    return head.startswith(_FILE) or bool(_STREAM.match(head))


def read_batches(file: IO[bytes], head: bytes) -> Iterator[pa.RecordBatch]:
    """Raises `Truncated`. Only the file format has to seek."""
    try:
        if head.startswith(_FILE):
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


def _read(content: Content) -> Records:
    forward = nullcontext(cast(IO[bytes], Forward(content.stream.read)))
    with content.seekable() if content.head.startswith(_FILE) else forward as file:
        rows = 0
        for batch in read_batches(file, content.head):
            columns = Columns(batch.schema, content.options)
            for start in range(0, len(batch), BATCH_ROWS):
                yield from columns.records(batch.slice(start, BATCH_ROWS), rows + start)
            rows += len(batch)


FORMAT = Format(lambda head, options: is_arrow(head), _read, is_text=False)
