"""A piece is what a worker reads in one go: a file, a span of one, or records copied out of one that has no spans."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import zstandard

from orchestrator.sources.formats.base import Span
from orchestrator.sources.records import Record
from orchestrator.store.folder import StoredFile
from orchestrator.store.inputs import InputFile

MIN_TASK_BYTES = 1 << 20
MAX_COPY_BYTES = 32 << 20
# Opening a file takes as long as reading this much of it.
_FILE_OVERHEAD_BYTES = 2048


@dataclass(frozen=True)
class Piece:
    number: int
    """The file's position in its source."""
    file: InputFile
    size: int
    first: bool = True
    span: Span | None = None
    copy: StoredFile | None = None


def task_bytes(files: list[InputFile]) -> int:
    """Tasks grow in both size and number with the input: about 30 of 2 MB for 50 MB, 4,000 of 250 MB for 1 TB."""
    return max(MIN_TASK_BYTES, math.isqrt(sum(file.size for file in files) << 16))


def pack(pieces: Iterable[Piece], target: int) -> list[list[Piece]]:
    """Groups pieces, in their order, into tasks of about `target` bytes."""
    tasks: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        if not tasks or piece.size > 2 * room:
            tasks.append([])
            room = target
        tasks[-1].append(piece)
        room -= piece.size + _FILE_OVERHEAD_BYTES
    return tasks


def dump_records(records: list[Record]) -> bytes:
    # Labels serve only to select pages, which has been done by now.
    index: list[tuple[object, ...]] = [
        (one.media, len(one.body), one.place, one.url, one.charset, {}, one.fields, one.web, one.name)
        for one in records
    ]
    return zstandard.compress(b"".join([json.dumps(index).encode(), b"\n", *(record.body for record in records)]), -1)


def load_records(copy: StoredFile) -> Iterator[Record]:
    data = zstandard.decompress(copy.read())
    at = data.index(b"\n") + 1
    for media, length, *rest in json.loads(data[:at]):
        yield Record(media, data[at : at + length], *rest)
        at += length
