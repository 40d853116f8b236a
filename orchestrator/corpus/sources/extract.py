"""Builds a source's step: cuts its files into tasks, extracts each record's text and writes Parquet shards."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
import zstandard

from orchestrator.config.corpus import SourceContext
from orchestrator.corpus.sources import ARCHIVES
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
    check_damage,
    check_size,
)
from orchestrator.corpus.sources.sandbox import extract_in_sandbox
from orchestrator.errors import InputError
from orchestrator.steps.job import WORK, Job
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
    return ExtractedText(extract_in_sandbox(extractor, _page(record)), record.url)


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
    size: int
    first: bool = True
    span: Span | None = None
    copy: StoredFile | None = None


def task_bytes(files: list[InputFile]) -> int:
    """Tasks grow in both size and number with the input: about 30 of 2 MB for 50 MB, 4,000 of 250 MB for 1 TB."""
    return max(MIN_TASK_BYTES, math.isqrt(sum(file.size for file in files) << 16))


def pack(pieces: Iterable[FilePart], target: int) -> list[list[FilePart]]:
    """Groups pieces, in their order, into tasks of about `target` bytes."""
    tasks: list[list[FilePart]] = []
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


SHARD_BYTES = 32 << 20
SHARD_DOCUMENTS = 200_000
_COLUMNS = {"id": pa.string(), "text": pa.string(), "url": pa.string(), "web": pa.bool_()}

Shard = dict[str, Any]
"""`name`, `documents`, `bytes` of text, and how many are `web` pages."""


class ShardWriter:
    """The documents of one task."""

    def __init__(self, output: Folder, task: int, options: Options) -> None:
        self._metadata = options.metadata
        self._schema = pa.schema(_COLUMNS | dict.fromkeys(options.keep_fields, pa.string()))
        self._output, self._task = output, task
        self._shards: list[Shard] = []
        self._rows: list[tuple[Any, ...]] = []
        self._bytes = self._count = 0

    def add(self, document: ExtractedText) -> None:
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
    return {"name": name, "documents": len(table), "bytes": text_bytes, "web": table["web"].to_pylist().count(True)}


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

    @property
    def options(self) -> Options:
        return Options(**self.context.source.read_options())

    def cut(self, whole: FilePart, output: Folder) -> dict[str, Any]:
        """Finds spans that can be read in place, or else copies the records, unconverted, into pieces."""
        tally = Tally()
        copies: list[str] = []
        with self._blaming(whole):
            spans = self.context.source.spans(whole.file, self.target)
            if len(spans) > 1 and max(stop - start for start, stop in spans) <= 10 * self.target:
                return {"spans": spans, "copies": [], "tally": tally.to_json()}
            for batch in self._batches(self._selected(whole, tally)):
                copies.append(f"{WORK}/pieces/{whole.number}-{len(copies)}")
                output.write(copies[-1], dump_records(batch))
        return {"spans": [], "copies": copies, "tally": tally.to_json()}

    def extract(self, task: tuple[int, list[FilePart]], output: Folder) -> dict[str, Any]:
        number, pieces = task
        writer = ShardWriter(output, number, self.options)
        tallies = [self._extract_piece(piece, writer).to_json() for piece in pieces]
        return {"shards": writer.flush(), "tallies": tallies}

    def _extract_piece(self, piece: FilePart, writer: ShardWriter) -> Tally:
        convert = Converter(self.context.corpus.extractor, self.options)
        tally, missing = Tally(), None
        with self._blaming(piece):
            for record in load_records(piece.copy) if piece.copy else self._selected(piece, tally):
                try:
                    writer.add(document := convert(record))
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
        for record in self.context.source.records(piece.file, piece.span):
            if isinstance(record, Drop):
                tally.drop(record, _where(piece, record.place))
            elif share < 1 and xxhash.xxh3_64_intdigest(record.body, seed) >= share * 2**64:
                tally.dropped["not_sampled"] += 1
            else:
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


def _where(piece: FilePart, place: str, url: str | None = None) -> str:
    # Lines and records are counted as they are read, so a span cannot know how many came before it.
    origin = f" after byte {piece.span[0]}" if piece.span and not piece.first and place[:3] in ("lin", "rec") else ""
    return f"{piece.file.url}, {place}{origin}".removesuffix(", ") + (f" ({url:.200})" if url else "")


_FIRST_ROUND_TASKS = 4


def build(job: Job) -> dict[str, Any]:
    context = SourceContext(job.config, job.step.argument)
    corpus, source = context.corpus, context.source
    for note in job.step.notes:
        job.progress.note(note)
    archives = (file for need in job.needs.values() for file in need.files_under(ARCHIVES))
    files = job.inputs + [InputFile(file.url, file.size, file.checksum) for file in archives]
    reading = _ExtractionDriver(job, ExtractionWorker(context, task_bytes(files)), corpus.workers)
    wholes = [FilePart(number, file, file.size) for number, file in enumerate(files)]
    if (cap := source.max_bytes) is None:
        reading.extract(pack(reading.cut(wholes), reading.worker.target))
    else:
        reading.extract_until(wholes, cap)

    by_file = [Tally.sum(tallies) for tallies in reading.tallies.values()]
    total = Tally.sum([*source.dropped_earlier(job), *by_file])
    check_damage(total, by_file, corpus.max_damaged_share)
    shards = reading.shards if cap is None else _cap(job, reading.shards, cap)
    kept = sum(shard["documents"] for shard in shards)
    total.dropped["over_max_bytes"], total.kept = total.kept - kept, kept
    if not kept:
        raise InputError(_describe_nothing(total, files[0].url if len(files) == 1 else "this source"), context.key())
    _check_fields(context, reading.worker.options, total.fields)
    for reason, example in total.examples.items():
        job.progress.note(
            f"Skipped {total.dropped[reason]:,} of {total.records:,} records as {reason}, first {example}"
        )
    dropped = dict(sorted((+total.dropped).items()))
    return {"documents_in": total.records, "documents_out": kept, "dropped": dropped, "shards": shards}


class _ExtractionDriver:
    def __init__(self, job: Job, worker: ExtractionWorker, workers: int | None) -> None:
        self.job, self.worker, self.workers = job, worker, workers
        self.tallies: dict[int, list[Tally]] = defaultdict(list)
        self.shards: list[Shard] = []
        self._tasks_done = 0

    def cut(self, wholes: list[FilePart], label: str = "") -> list[FilePart]:
        large = [whole for whole in wholes if whole.size > 2 * self.worker.target]
        parts: dict[int, list[FilePart]] = {}
        outcomes = self._map(f"cutting large files{label}", self.worker.cut, large, [whole.size for whole in large])
        for whole, done in zip(large, outcomes, strict=True):
            spans, copies = done.value["spans"], [done.files[name] for name in done.value["copies"]]
            number, file = whole.number, whole.file
            self.tallies[number].append(Tally.from_json(done.value["tally"]))
            parts[number] = [FilePart(number, file, stop - start, not start, (start, stop)) for start, stop in spans]
            parts[number] += [
                FilePart(number, file, self.worker.target, copy is copies[0], copy=copy) for copy in copies
            ]
        return [piece for whole in wholes for piece in parts.get(whole.number, [whole])]

    def extract(self, tasks: list[list[FilePart]], label: str = "") -> None:
        numbered = list(enumerate(tasks, self._tasks_done))
        self._tasks_done += len(tasks)
        sizes = [sum(piece.size for piece in task) for task in tasks]
        for task, done in zip(tasks, self._map(f"reading{label}", self.worker.extract, numbered, sizes), strict=True):
            self.shards += done.value["shards"]
            for piece, tally in zip(task, done.value["tallies"], strict=True):
                self.tallies[piece.number].append(Tally.from_json(tally))

    def extract_until(self, wholes: list[FilePart], cap: int) -> None:
        """Reads in growing rounds until there is enough text, so that the rest of a large source is never opened."""
        for tasks in _rounds(pack(wholes, self.worker.target), 1):
            group = [whole for task in tasks for whole in task]
            pieces = self.cut(group, f" from file {group[0].number + 1}")
            for batch in _rounds(pack(pieces, self.worker.target), max(_FIRST_ROUND_TASKS, self._tasks_done)):
                self.extract(batch, f" from part {self._tasks_done + 1}")
                if sum(shard["bytes"] for shard in self.shards) >= cap:
                    return

    def _map(self, phase: str, function: Any, tasks: list[Any], sizes: list[int]) -> list[Any]:
        return self.job.map(phase, function, tasks, workers=self.workers, sizes=sizes, unit="bytes") if tasks else []


def _rounds(tasks: list[list[FilePart]], size: int) -> Iterator[list[list[FilePart]]]:
    while tasks:
        yield tasks[:size]
        tasks, size = tasks[size:], 2 * size


def _cap(job: Job, shards: list[Shard], room: int) -> list[Shard]:
    """The shards that hold the first `room` bytes of text. The others are removed."""
    for index, shard in enumerate(shards):
        if shard["bytes"] > room:
            head = job.call("trimming", trim, (shard["name"], job.output.written[shard["name"]], room)).value
            for surplus in shards[index:]:
                job.output.remove(surplus["name"])
                del job.output.written[surplus["name"]]
            return shards[:index] + head
        room -= shard["bytes"]
    return shards


def _check_fields(context: SourceContext, options: Options, found: set[str]) -> None:
    """A field may be missing from some records. One that none has is misspelt."""
    for setting, names in {"id_field": [options.id_field], "keep_fields": options.keep_fields}.items():
        if missing := [name for name in names if name and name not in found]:
            raise InputError(f"no document of this source has the field '{missing[0]}'", context.key(setting))


def _describe_nothing(total: Tally, what: str) -> str:
    if not total.records:
        return f"{what} holds no documents"
    reason, count = total.dropped.most_common(1)[0]
    example = f" ({total.examples[reason]})" if reason in total.examples else ""
    return f"{what} gives no text: {count:,} of its {total.records:,} records were dropped as {reason}{example}"
