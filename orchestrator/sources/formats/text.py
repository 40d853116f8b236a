"""Plain text: a document for each file, each run of lines, or each line."""

from __future__ import annotations

from orchestrator.sources.formats.base import Content, Format, Records
from orchestrator.sources.records import EMPTY, Damage, Drop, Record

# Quality filters drop documents of over 100,000 words, so a book must not stay in one piece.
CUT_AT_BLANK_LINE_BYTES = 100_000
CUT_AT_ANY_LINE_BYTES = 400_000


def _read(content: Content) -> Records:
    split = content.options.split
    at_blank_line = CUT_AT_BLANK_LINE_BYTES if split == "file" else 0
    at_any_line = 0 if split == "line" else CUT_AT_ANY_LINE_BYTES
    document, first, found = bytearray(), 0, False

    def finish() -> Record:
        body = bytes(document.replace(b"\r\n", b"\n").rstrip(b" \t\r\n\x1a"))
        document.clear()
        return Record("text", body, f"line {first}", charset=content.charset)

    for number, line in content.stream.numbered_lines():
        if isinstance(line, Damage):
            if document:
                yield finish()
            yield line
            found = True
        elif document or not line.isspace():
            first, found = first if document else number, True
            document += line
            if len(document) > (at_blank_line if line.isspace() else at_any_line):
                yield finish()
    if document:
        yield finish()
    if not found:
        yield Drop(EMPTY)


FORMAT = Format(lambda head, options: True, _read)
