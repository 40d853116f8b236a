"""Files that hold no text, such as the images in a folder of saved pages, and containers that are not opened."""

from __future__ import annotations

from orchestrator.sources.charsets import is_binary
from orchestrator.sources.formats.base import Content, Format, Options, Records
from orchestrator.sources.records import NOT_TEXT, Drop, Unreadable

# These may well hold the user's text, so skipping them would lose it. By (offset, magic bytes).
_CONTAINERS = {
    (0, b"PK\x03\x04"): "is a ZIP archive or an office document: unpack it, or save it as text or CSV",
    (257, b"ustar"): "is a tar archive: unpack it",
    (0, b"7z\xbc\xaf"): "is a 7z archive: unpack it",
    (0, b"ARROW1"): "is an Arrow file: save it as Parquet",
    (0, b"version https://git-lfs"): "is a Git LFS pointer, not the data: run `git lfs pull`",
}


def _advice(head: bytes) -> str | None:
    return next((advice for (offset, magic), advice in _CONTAINERS.items() if head.startswith(magic, offset)), None)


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
