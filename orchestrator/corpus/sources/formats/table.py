"""CSV and TSV with a header. A table is known by a header that names the text field, or that plainly is a header."""

from __future__ import annotations

import re
from collections.abc import Iterator

from orchestrator.corpus.sources.charsets import guess_charset
from orchestrator.corpus.sources.formats.base import Content, Format, Options, Records
from orchestrator.corpus.sources.records import Damage, Record, Truncated, Unreadable, describe_missing_field
from orchestrator.corpus.sources.tables import Layout, find_layout, match_name, read_rows

_SAMPLE_BYTES = 64 << 10
_TITLE_BYTES = 500
_MARKDOWN_RULE = re.compile(rb"[-:| ]*-[-:| ]*")


def _layout(head: bytes, options: Options) -> Layout | None:
    def known_names(cells: list[str]) -> int:
        others = {match_name(name, cells) for name in ("url", *options.metadata)} - {None}
        return 0 if match_name(options.text_field, cells) is None else 1 + len(others)

    sample = head[:_SAMPLE_BYTES]
    text = b"\n".join(sample.splitlines()).decode(guess_charset(sample) or "utf-8", "replace")
    return find_layout(text.split("\n"), known_names)


def _matches(head: bytes, options: Options) -> bool:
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


def _read(content: Content) -> Records:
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


FORMAT = Format(_matches, _read)
