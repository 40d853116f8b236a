"""File formats. A file's content alone decides how it is read, never its name."""

from __future__ import annotations

from contextlib import nullcontext
from typing import IO, cast

from orchestrator.corpus.sources import decoding
from orchestrator.corpus.sources.decoding import (
    DecompressionStats,
    ForwardReader,
    Stream,
    codec_of,
    decompress,
    look_ahead,
    read_chunks,
)
from orchestrator.corpus.sources.formats import columnar, jsonl, text, web
from orchestrator.corpus.sources.records import (
    PASSED_OVER,
    Content,
    Drop,
    FileFormat,
    Options,
    Record,
    Records,
    Span,
    Truncated,
    Unreadable,
)
from orchestrator.store.inputs import why_not_data

FORMATS: dict[str, FileFormat] = {
    "warc": web.WARC,
    "arc": web.ARC,
    "parquet": columnar.PARQUET,
    "arrow": columnar.ARROW,
    "binary": text.BINARY,
    "wikipedia": web.WIKIPEDIA,
    "html": web.HTML,
    "json": jsonl.JSON,
    "jsonl": jsonl.JSON,
    "csv": text.CSV,
    "text": text.TEXT,
}
"""The first that matches reads the file."""

MAX_ARCHIVE_DEPTH = 3
_HEAD_BYTES = 256 << 10


def read_records(file: IO[bytes], options: Options, span: Span | None = None, name: str = "") -> Records:
    """The records of a file, or of all files in an archive. Documents that are whole files are called `name`."""
    return records_of(*open_content(file, options, span, name))


def records_of(format: FileFormat, content: Content) -> Records:
    """Raises `Unreadable` where an unknown number of records is lost, unless the options allow that."""
    for record in _with_losses(format, content):
        yield record.unless_refused(content.options.allow_truncated) if isinstance(record, Truncated) else record


def _with_losses(format: FileFormat, content: Content) -> Records:
    """A file that lost an unknown number of records ends with one `Truncated`."""
    count, truncated = 0, None
    try:
        for record in format.read(content):
            count += 1
            yield record
    except Truncated as error:
        truncated = error
    if cause := content.decompression.beyond_counting(count):
        truncated = Truncated(cause)
    if truncated:
        yield truncated


def open_content(
    file: IO[bytes], options: Options, span: Span | None = None, name: str = ""
) -> tuple[FileFormat, Content]:
    magic, blocks = look_ahead(read_chunks(file), 16)
    stats = DecompressionStats()
    if codec := codec_of(magic):
        blocks = decompress(blocks, codec, stats)
    head, blocks = look_ahead(blocks, _HEAD_BYTES)
    marked = decoding.marked_charset(head)
    format = _format_of(head, marked, options)
    if span:
        stats = DecompressionStats(reaches_end=span[1] >= file.seek(0, 2))
        file.seek(span[0])
        blocks = read_chunks(file, span[1] - span[0])
        blocks = decompress(blocks, codec, stats) if codec else blocks

    charset, as_stored = "", not codec
    if format.is_text:
        if stated := marked or options.encoding:
            head, blocks = look_ahead(decoding.transcode(blocks, stated), _HEAD_BYTES)
        if old_mac := _has_cr_line_ends(head):
            head = head.replace(b"\r", b"\n")
            blocks = (block.replace(b"\r", b"\n") if isinstance(block, bytes) else block for block in blocks)
        charset = "utf-8" if stated else decoding.file_charset(head)
        as_stored = not (codec or stated or old_mac)
    return format, Content(Stream(blocks), head, charset, options, file, codec, as_stored, span, name, stats)


def _format_of(head: bytes, marked: str | None, options: Options) -> FileFormat:
    if _ARCHIVE.matches(head, options):  # `format` is that of the files inside.
        return _ARCHIVE
    # An empty file, such as Spark's _SUCCESS, is counted as empty whatever format the others have.
    if stated := FORMATS.get(options.format if head else "text"):
        return stated
    # Binary formats are full of zeros, and may pass for UTF-16.
    charset = None if columnar.PARQUET.matches(head, options) or columnar.is_arrow(head) else marked
    readable = head.decode(charset, "replace").encode() if charset else head
    return next(format for format in FORMATS.values() if format.matches(readable, options))


def _has_cr_line_ends(head: bytes) -> bool:
    """The first line decides, since a spreadsheet that ends its rows with CR still breaks a cell with LF."""
    return b"\r" in head[:-1].partition(b"\n")[0] and b"\r\n" not in head


def _read_archive(content: Content, depth: int = 1) -> Records:
    if depth > MAX_ARCHIVE_DEPTH:
        raise Unreadable(f"archives lie more than {MAX_ARCHIVE_DEPTH} deep in one another: unpack them")
    is_zip = decoding.is_zip(content.head)
    with content.seekable() if is_zip else nullcontext(cast(IO[bytes], ForwardReader(content.stream.read))) as file:
        for name, member in decoding.zip_members(file) if is_zip else decoding.tar_members(file):
            if reason := why_not_data(name):
                yield Drop(PASSED_OVER, f"it is {reason}", name)
                continue
            try:
                yield from _read_member(name, member, content, depth)
            except Unreadable as error:
                raise Unreadable(f"{name}: {error}", error.setting) from None
    content.stream.drain()  # A compressed archive's checksum comes after its last file.


def _read_member(name: str, member: IO[bytes], archive: Content, depth: int) -> Records:
    try:
        format, content = open_content(member, archive.options, name=f"{archive.name}/{name}".removeprefix("/"))
    except Truncated as error:
        yield Truncated(error.cause, name)
        return
    if format is _ARCHIVE:
        format = FileFormat(format.matches, lambda inner: _read_archive(inner, depth + 1))
    for record in _with_losses(format, content):
        record.place = f"{name}, {record.place}".removesuffix(", ")
        if isinstance(record, Record):
            record.position = ""  # It would recur in the next member.
        yield record


_ARCHIVE = FileFormat(
    lambda head, options: decoding.is_zip(head) or decoding.is_tar(head), _read_archive, is_text=False
)
