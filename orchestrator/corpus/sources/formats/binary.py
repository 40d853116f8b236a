"""Files that hold no text, such as the images in a folder of saved pages, and containers that are not opened."""

from __future__ import annotations

from orchestrator.corpus.sources.charsets import is_binary
from orchestrator.corpus.sources.formats.base import Content, Format, Options, Records
from orchestrator.corpus.sources.records import NOT_TEXT, Drop, Unreadable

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


def _matches(head: bytes, options: Options) -> bool:
    # A few broken bytes further on are damage in a text file, so its first line has to look wrong too.
    first_line = head[: max(head.find(b"\n"), 0) or None]
    starts_as_text = len(first_line) > 12 and first_line.strip().decode(errors="surrogateescape").isprintable()
    return bool(_advice(head)) or head.startswith(b"%PDF-") or (is_binary(head) and not starts_as_text)


def _read(content: Content) -> Records:
    if advice := _advice(content.head):
        raise Unreadable(f"it {advice}")
    yield Drop(NOT_TEXT, "it is binary data in no known format", "byte 0")


FORMAT = Format(_matches, _read, is_text=False)
