"""Plain text: a document for each file, each run of lines, or each line."""

from __future__ import annotations

import codecs
from collections.abc import Iterator

from orchestrator.corpus.sources.formats.base import Content, Format, Records
from orchestrator.corpus.sources.records import EMPTY, Damage, Drop, Record

# Quality filters drop documents of over 100,000 words, so a book must not stay in one piece.
CUT_AT_BLANK_LINE_BYTES = 100_000
CUT_AT_ANY_LINE_BYTES = 400_000


def _read(content: Content) -> Records:
    split = content.options.split
    at_blank_line = CUT_AT_BLANK_LINE_BYTES if split == "file" else 0
    at_any_line = 0 if split == "line" else CUT_AT_ANY_LINE_BYTES
    document, first, count, found = bytearray(), 0, 0, False

    def finish() -> Record:
        nonlocal count
        count += 1
        body = bytes(document.replace(b"\r\n", b"\n").rstrip(b" \t\r\n\x1a"))
        document.clear()
        name = content.name and (content.name if count == 1 else f"{content.name}#{count}")
        return Record("text", body, f"line {first}", charset=content.charset, name=name)

    for number, line, goes_on in _lines(content):
        if isinstance(line, Damage):
            if document:
                yield finish()
            yield line
            found = True
        elif document or not line.isspace():
            first, found = first if document else number, True
            document += line
            if goes_on or len(document) > (at_blank_line if line.isspace() else at_any_line):
                yield finish()
    if document:
        yield finish()
    if not found:
        yield Drop(EMPTY)


def _lines(content: Content) -> Iterator[tuple[int, bytes | Damage, bool]]:
    """Numbers and lines. A very long line comes in pieces, which say whether it goes on."""
    stream, number = content.stream, 1
    while True:
        try:
            line = stream.readline(CUT_AT_ANY_LINE_BYTES)
        except Damage as damage:
            yield number, Damage(damage.cause, f"line {number}"), False
            number += 1
            continue
        if not line:
            return
        if goes_on := len(line) == CUT_AT_ANY_LINE_BYTES and not line.endswith(b"\n"):
            end = _end_of_piece(line, content.charset)
            stream.unread(line[end:])
            line = line[:end]
        yield number, line, goes_on
        number += not goes_on


def _end_of_piece(line: bytes, charset: str) -> int:
    """After a sentence, or else after a word, or else after a whole character."""
    for mark in (b". ", "。".encode(), b" "):
        if (at := line.rfind(mark, len(line) // 2)) >= 0:
            return at + len(mark)
    decoder = codecs.getincrementaldecoder(charset or "utf-8")("ignore")
    decoder.decode(line)
    return len(line) - len(decoder.getstate()[0])


FORMAT = Format(lambda head, options: True, _read)
