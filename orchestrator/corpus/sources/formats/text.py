"""Plain text, CSV and TSV, and the binary files that are none of these."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator

from orchestrator.corpus.sources.decoding import guess_charset, is_binary
from orchestrator.corpus.sources.records import (
    EMPTY,
    NOT_TEXT,
    Content,
    Damage,
    Drop,
    FileFormat,
    Options,
    Record,
    Records,
    Truncated,
    Unreadable,
    describe_missing_field,
)
from orchestrator.corpus.sources.tables import TableLayout, find_layout, match_name, read_rows

# Quality filters drop documents of over 100,000 words, so a book must not stay in one piece.
CUT_AT_BLANK_LINE_BYTES = 100_000
CUT_AT_ANY_LINE_BYTES = 400_000


def _read_text(content: Content) -> Records:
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


TEXT = FileFormat(lambda head, options: True, _read_text)


_SAMPLE_BYTES = 64 << 10
_TITLE_BYTES = 500
_MARKDOWN_RULE = re.compile(rb"[-:| ]*-[-:| ]*")


def _layout(head: bytes, options: Options) -> TableLayout | None:
    def known_names(cells: list[str]) -> int:
        others = {match_name(name, cells) for name in ("url", *options.metadata)} - {None}
        return 0 if match_name(options.text_field, cells) is None else 1 + len(others)

    sample = head[:_SAMPLE_BYTES]
    text = b"\n".join(sample.splitlines()).decode(guess_charset(sample) or "utf-8", "replace")
    return find_layout(text.split("\n"), known_names)


def _is_csv(head: bytes, options: Options) -> bool:
    if (layout := _layout(head, options)) is None:
        return False
    lines = head[:_SAMPLE_BYTES].splitlines()
    above, below = lines[: layout.line - 1], lines[layout.line :]
    is_markdown = any(map(_MARKDOWN_RULE.fullmatch, below[:1]))
    if is_markdown or sum(map(len, above)) > max(_TITLE_BYTES, sum(map(len, below))):  # Prose with a table in it.
        return False
    if not layout.is_known:  # It is taken for a table so that the error can list its columns.
        return layout.has_plain_names and layout.fit >= 0.9
    if len(layout.first) == 1:  # In prose, "Text" may be a heading.
        rows = b"\n".join(below).strip()
        is_exact = layout.line == 1 and layout.first == [options.text_field]
        return is_exact or (any(below[:1]) and b"\n" in rows and b"\n\n" not in rows)
    return layout.fit >= 0.5 or (layout.has_plain_names and layout.line == 1)


def _read_csv(content: Content) -> Records:
    options, charset = content.options, content.charset or "utf-8"
    layout = _layout(content.head, options)
    names = layout.first if layout else []
    if layout is None or not layout.is_known:
        missing = describe_missing_field(options.text_field, names)
        raise Unreadable(f"{missing} (if it is not a table, set `format: text`)", "text_field")
    wanted = {path: match_name(path, names) for path in (options.text_field, "url", *options.metadata)}
    if twice := [name for name in wanted.values() if name and names.count(name) > 1]:
        raise Unreadable(f"line {layout.line}: two columns are called '{twice[0]}'")
    columns = {path: names.index(name) for path, name in wanted.items() if name is not None}

    ends_in_line = is_damaged = False

    def lines() -> Iterator[str | Damage]:
        nonlocal ends_in_line
        # A bad byte passes through, so that it damages only its own row.
        for _, line in content.stream.numbered_lines():
            ends_in_line = isinstance(line, bytes) and not line.endswith(b"\n")
            yield line if isinstance(line, Damage) else line.rstrip(b"\r\n\x1a").decode(charset, "surrogateescape")

    for number, row in read_rows(lines(), layout):
        place, is_damaged = f"line {number}", isinstance(row, Damage) or len(row) <= columns[options.text_field]
        if isinstance(row, Damage):
            yield Damage(row.cause, place)
        elif len(row) <= columns[options.text_field] or any(map(str.strip, row[len(names) :])):
            yield Damage(f"it has {len(row)} fields, and the header has {len(names)}", place)
        elif number > layout.line:
            cells = {path: row[at].encode(charset, "surrogateescape") for path, at in columns.items() if at < len(row)}
            body = cells[options.text_field]
            fields = {
                path: _decode(cells[path], content.charset) for path in ("url", *options.metadata) if path in cells
            }
            yield Record("text", body, place, fields.get("url"), content.charset, fields=fields)
    if ends_in_line and is_damaged:
        raise Truncated("the file is cut off: it ends in the middle of a row", place)


def _decode(cell: bytes, charset: str) -> str | None:
    """`charset` is empty where the start of the file was all ASCII."""
    return cell.decode(charset or guess_charset(cell) or "ascii", "replace").strip() or None


CSV = FileFormat(_is_csv, _read_csv)


# These may well hold the user's text, so skipping them would lose it. By magic bytes.
_CONTAINERS = {
    b"7z\xbc\xaf": "is a 7z archive: unpack it",
    b"Rar!\x1a\x07": "is a RAR archive: unpack it",
    b"\x04\x22\x4d\x18": "is compressed with LZ4: unpack it",
    b"\xd0\xcf\x11\xe0\xa1\xb1": "is an office document: save it as text or CSV",
    b"SQLite format 3\0": "is an SQLite database: export its table as CSV",
    b"version https://git-lfs": "is a Git LFS pointer, not the data: run `git lfs pull`",
}


def _advice(head: bytes) -> str | None:
    return next((advice for magic, advice in _CONTAINERS.items() if head.startswith(magic)), None)


def _is_binary(head: bytes, options: Options) -> bool:
    # A few broken bytes further on are damage in a text file, so its first line has to look wrong too.
    first_line = head[: max(head.find(b"\n"), 0) or None]
    starts_as_text = len(first_line) > 12 and first_line.strip().decode(errors="surrogateescape").isprintable()
    return bool(_advice(head)) or head.startswith(b"%PDF-") or (is_binary(head) and not starts_as_text)


def _read_binary(content: Content) -> Records:
    if advice := _advice(content.head):
        raise Unreadable(f"it {advice}")
    yield Drop(NOT_TEXT, "it is binary data in no known format", "byte 0")


BINARY = FileFormat(_is_binary, _read_binary, is_text=False)
