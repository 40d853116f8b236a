"""A worker's part of a source's step: cuts large files, extracts each record's text and writes Parquet shards."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
import zstandard

from orchestrator.config.corpus import SourceContext
from orchestrator.corpus.sources import STREAMED
from orchestrator.corpus.sources.decoding import decode_page, decode_text, is_binary, marked_charset
from orchestrator.corpus.sources.formats.jsonl import parse_json
from orchestrator.corpus.sources.formats.web import payload
from orchestrator.corpus.sources.records import (
    EMPTY,
    NOT_TEXT,
    Drop,
    MissingField,
    Options,
    Record,
    Span,
    Tally,
    Unreadable,
    check_size,
)
from orchestrator.corpus.sources.sandbox import extract_in_sandbox
from orchestrator.errors import InputError
from orchestrator.steps.job import WORK, add_up
from orchestrator.steps.pages import Reference, store
from orchestrator.store.filesystem import without_secrets
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.store.inputs import InputFile


class ExtractedText(NamedTuple):
    text: str
    url: str | None
    fields: Mapping[str, str | None] = {}
    """Those of `Options.metadata` that its record has."""
    web: bool = False
    name: str = ""


@dataclass(frozen=True)
class Converter:
    extractor: str
    options: Options

    def __call__(self, record: Record) -> ExtractedText:
        """Raises `Drop` when the record gives no document."""
        text, url, fields, *_ = CONVERTERS[record.media](self, record)
        if not text or text.isspace():
            raise Drop(EMPTY)
        return ExtractedText(text, url, fields or record.fields, record.web, record.name)


def _page(record: Record) -> str:
    check_size(record.body)
    if is_binary(record.body) and not marked_charset(record.body):
        raise Drop(NOT_TEXT)
    return decode_page(record.body, record.charset)


def _markup(converter: Converter, record: Record) -> ExtractedText:
    extractor = converter.extractor if record.media == "html" else record.media
    return ExtractedText(
        _fast(record) if extractor == "fast" else extract_in_sandbox(extractor, _page(record)), record.url
    )


def _fast(record: Record) -> str:
    from orchestrator.corpus.sources.main_text import extract_fast  # It imports numba.

    check_size(page := record.body)
    if not (is_binary(page) or marked_charset(page) or b"\x1b" in page):  # ISO-2022 has escapes, and passes for UTF-8.
        with suppress(UnicodeError):
            return extract_fast(page)
    return extract_fast(_page(record))


CONVERTERS: dict[str, Callable[[Converter, Record], ExtractedText]] = {
    "text": lambda converter, record: ExtractedText(decode_text(record.body, record.charset), record.url),
    "json": lambda converter, record: ExtractedText(*parse_json(record, converter.options)),
    "http": lambda converter, record: converter(payload(record)),
    "plain": lambda converter, record: ExtractedText(_page(record).replace("\r\n", "\n").strip(), record.url),
    "html": _markup,
    "wikitext": _markup,
}
"""By `Record.media`. `text` comes from a file and is decoded strictly, and `plain` is text/plain from the web."""


MIN_TASK_BYTES = 1 << 20
MAX_COPY_BYTES = 32 << 20
# Opening a file takes as long as reading this much of it.
_FILE_OVERHEAD_BYTES = 2048


@dataclass(frozen=True)
class FilePart:
    number: int
    """The file's position in its source."""
    file: InputFile
    first: bool = True
    span: Span | None = None
    copy: StoredFile | None = None


def task_bytes(total: int) -> int:
    """Tasks grow in both size and number with the input: about 30 of 2 MB for 50 MB, 4,000 of 250 MB for 1 TB."""
    return max(MIN_TASK_BYTES, math.isqrt(total << 16))


def pack(sizes: Iterable[int], target: int) -> Iterator[int]:
    """Groups pieces, in their order, into tasks of about `target` bytes. Yields the first piece of each."""
    room = 0
    for number, size in enumerate(sizes):
        size = target if size == STREAMED else size
        if not number or size > 2 * room:
            yield number
            room = target
        room -= size + _FILE_OVERHEAD_BYTES


def dump_records(records: list[Record]) -> bytes:
    # Labels serve only to select pages, which has been done by now.
    index: list[tuple[object, ...]] = [
        (one.media, len(one.body), one.place, one.url, one.charset, {}, one.fields, one.web, one.name, one.position)
        for one in records
    ]
    return zstandard.compress(b"".join([json.dumps(index).encode(), b"\n", *(record.body for record in records)]), -1)


def load_records(copy: StoredFile) -> Iterator[Record]:
    data = zstandard.decompress(copy.read())
    at = data.index(b"\n") + 1
    for media, length, *rest in json.loads(data[:at]):
        yield Record(media, data[at : at + length], *rest)
        at += length


SHARD_BYTES = 32 << 20
SHARD_DOCUMENTS = 200_000
_COLUMNS = {"id": pa.string(), "text": pa.string(), "url": pa.string(), "web": pa.bool_()}

Shard = dict[str, Any]
"""A reference to its file, with the number of `documents`, the `bytes` of text, and how many are `web` pages."""


class ShardWriter:
    """The documents of one task."""

    def __init__(self, output: Folder, stem: str, options: Options) -> None:
        self._metadata = options.metadata
        self._schema = pa.schema(_COLUMNS | dict.fromkeys(options.keep_fields, pa.string()))
        self._output, self._stem = output, stem
        self._shards: list[Shard] = []
        self._rows: list[tuple[Any, ...]] = []
        self._bytes = 0

    def add(self, document: ExtractedText, file: int, position: str) -> None:
        text = utf8(document.text)
        values = (document.url or None, *map(document.fields.get, self._metadata))
        url, own_id, *kept = (None if value is None else utf8(value) for value in values)
        identifier = own_id or utf8(document.name or f"{xxhash.xxh3_64_hexdigest(text)}-{file}-{position}")
        self._rows.append((identifier, text, url, document.web, *kept))
        self._bytes += len(text)
        if self._bytes >= SHARD_BYTES or len(self._rows) >= SHARD_DOCUMENTS:
            self.flush()

    def flush(self) -> list[Shard]:
        """Writes what is waiting, and returns all shards so far."""
        if self._rows:
            part = f"_{len(self._shards):05d}" if self._shards else ""
            table = pa.table(list(zip(*self._rows, strict=True)), schema=self._schema)
            self._shards.append(_write(self._output, f"{self._stem}{part}.parquet", table, self._bytes))
            self._rows, self._bytes = [], 0
        return self._shards


def trim(name: str, file: StoredFile, room: int, output: Folder) -> list[Shard]:
    """Writes as many of a shard's first documents as fit in so many bytes, as a new shard."""
    table = pq.ParquetFile(pa.BufferReader(file.read())).read()
    count = used = 0
    for text in table["text"]:
        if used + text.as_buffer().size > room:
            break
        count, used = count + 1, used + text.as_buffer().size
    return [_write(output, name, table[:count], used)] if count else []


def _write(output: Folder, name: str, table: pa.Table, text_bytes: int) -> Shard:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", use_dictionary=False, write_statistics=False)
    return store(output, name, sink.getvalue().to_pybytes()) | {
        "documents": len(table),
        "bytes": text_bytes,
        "web": table["web"].to_pylist().count(True),
    }


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, as in a tweet that was cut inside an emoji.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


# What a record takes in memory besides its body.
_RECORD_OVERHEAD_BYTES = 300


@dataclass(frozen=True)
class ExtractionWorker:
    context: SourceContext
    target: int
    """The size of a task, in stored bytes."""

    @cached_property
    def reader(self) -> Any:
        return self.context.source.reader(self.context)

    @property
    def options(self) -> Options:
        return Options(**self.context.source.read_options())

    def cut(self, whole: FilePart, output: Folder) -> dict[str, Any]:
        """Finds spans that can be read in place, or else copies the records, unconverted, into pieces."""
        tally = Tally()
        copies: list[Reference] = []
        with self._blaming(whole):
            spans = self.reader.spans(whole.file, self.target)
            if len(spans) > 1 and max(stop - start for start, stop in spans) <= 10 * self.target:
                return {"spans": spans, "copies": []}
            for batch in self._batches(self._selected(whole, tally)):
                copies.append(store(output, f"{WORK}/pieces/{whole.number}-{len(copies)}", dump_records(batch)))
        return {"spans": [], "copies": copies, "totals": _totals(whole, tally, -1, is_whole=False)}

    def extract(self, number: int, pieces: Iterable[FilePart], folder: str, output: Folder) -> dict[str, Any]:
        writer, totals = ShardWriter(output, f"{folder}/{number:06d}", self.options), dict[str, Any]()
        for piece in pieces:
            tally = self._extract_piece(piece, writer)
            add_up(totals, _totals(piece, tally, number, is_whole=not (piece.span or piece.copy)))
        shards = writer.flush()
        return {"totals": totals | shard_totals(shards), "lists": {folder: shards}}

    def _extract_piece(self, piece: FilePart, writer: ShardWriter) -> Tally:
        convert = Converter(self.context.corpus.extractor, self.options)
        tally, missing = Tally(), None
        with self._blaming(piece):
            for record in load_records(piece.copy) if piece.copy else self._selected(piece, tally):
                try:
                    writer.add(document := convert(record), piece.number, record.position)
                    tally.fields.update(document.fields)
                    tally.kept += 1
                except Drop as drop:
                    where = _where(piece, record.place, record.url)
                    tally.drop(drop, where)
                    if isinstance(drop, MissingField):
                        missing = missing or f"{where}: {drop.cause}"
        if missing and piece.first and not tally.kept:
            raise InputError(missing, self.context.key("text_field"))
        return tally

    def _selected(self, piece: FilePart, tally: Tally) -> Iterator[Record]:
        """The records that are worth converting. The others are counted."""
        # The validation split hashes the same text. Under the same seed, a small sample would be held out whole.
        share, seed = self.context.source.sample, xxhash.xxh3_64_intdigest(b"sample", self.context.config.data_seed)
        span = f"{piece.span[0]}." if piece.span else ""
        for number, record in enumerate(self.reader.records(piece.file, piece.span), 1):
            if isinstance(record, Drop):
                tally.drop(record, _where(piece, record.place))
            elif share < 1 and xxhash.xxh3_64_intdigest(record.body, seed) >= share * 2**64:
                tally.dropped["not_sampled"] += 1
            else:
                record.position = record.position or f"{span}{number}"
                yield record

    def _batches(self, records: Iterator[Record]) -> Iterator[list[Record]]:
        batch, size = [], 0
        for record in records:
            batch.append(record)
            size += len(record.body) + _RECORD_OVERHEAD_BYTES
            if size >= min(3 * self.target, MAX_COPY_BYTES):  # Text is stored in about a third of its size.
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    @contextmanager
    def _blaming(self, piece: FilePart) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            raise InputError(f"{piece.file.url}: {error}", self.context.key(error.setting)) from None


def shard_totals(shards: list[Shard]) -> dict[str, int]:
    return {key: sum(shard[key] for shard in shards) for key in ("documents", "bytes", "web")}


def _totals(piece: FilePart, tally: Tally, task: int, is_whole: bool) -> dict[str, Any]:
    """Each file is checked for damage by itself. One that several tasks share has to be added up first."""
    totals = tally.totals((piece.number << 32) + task)
    if not is_whole:
        return {"tally": totals, "shared_files": {str(piece.number): totals}}
    return {"tally": totals, "damaged_files": [[piece.number, tally.to_json()]] * tally.is_mostly_damage}


def _where(piece: FilePart, place: str, url: str | None = None) -> str:
    # Lines and records are counted as they are read, so a span cannot know how many came before it.
    origin = f" after byte {piece.span[0]}" if piece.span and not piece.first and place[:3] in ("lin", "rec") else ""
    return f"{without_secrets(piece.file.url)}, {place}{origin}".removesuffix(", ") + (f" ({url:.200})" if url else "")
