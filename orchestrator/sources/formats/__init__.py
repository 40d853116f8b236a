"""File formats. A file's content alone decides how it is read, never its name."""

from __future__ import annotations

from typing import IO

from orchestrator.sources import charsets
from orchestrator.sources.compression import codec_of, decompress, look_ahead, read_chunks
from orchestrator.sources.formats import arc, binary, html, jsonl, parquet, table, text, warc, wikipedia
from orchestrator.sources.formats.base import Content, Format, Options, Span
from orchestrator.sources.stream import Stream

FORMATS: dict[str, Format] = {
    "warc": warc.FORMAT,
    "arc": arc.FORMAT,
    "parquet": parquet.FORMAT,
    "binary": binary.FORMAT,
    "wikipedia": wikipedia.FORMAT,
    "html": html.FORMAT,
    "jsonl": jsonl.FORMAT,
    "csv": table.FORMAT,
    "text": text.FORMAT,
}
"""The first that matches reads the file."""

_HEAD_BYTES = 256 << 10


def open_content(file: IO[bytes], options: Options, span: Span | None = None) -> tuple[Format, Content]:
    magic, blocks = look_ahead(read_chunks(file), 16)
    if codec := codec_of(magic):
        blocks = decompress(blocks, codec)
    head, blocks = look_ahead(blocks, _HEAD_BYTES)
    marked = charsets.marked_charset(head)
    readable = head.decode(marked, "replace").encode() if marked else head
    matching = (format for format in FORMATS.values() if format.matches(readable, options))
    # An empty file, such as Spark's _SUCCESS, is counted as empty whatever format the others have.
    format = FORMATS.get(options.format if head else "text") or next(matching)
    if span:
        file.seek(span[0])
        blocks = read_chunks(file, span[1] - span[0])
        blocks = decompress(blocks, codec) if codec else blocks

    charset, as_stored = "", not codec
    if format.is_text:
        if stated := marked or options.encoding:
            head, blocks = look_ahead(charsets.transcode(blocks, stated), _HEAD_BYTES)
        if old_mac := _has_cr_line_ends(head):
            head = head.replace(b"\r", b"\n")
            blocks = (block.replace(b"\r", b"\n") if isinstance(block, bytes) else block for block in blocks)
        charset = "utf-8" if stated else charsets.guess_charset(head)
        as_stored = not (codec or stated or old_mac)
    return format, Content(Stream(blocks), head, charset, options, file, codec, as_stored, span)


def _has_cr_line_ends(head: bytes) -> bool:
    """The first line decides, since a spreadsheet that ends its rows with CR still breaks a cell with LF."""
    return b"\r" in head[:-1].partition(b"\n")[0] and b"\r\n" not in head
