"""What a format is given, and what it provides."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from orchestrator.sources.compression import Codec
from orchestrator.sources.records import Drop, Record
from orchestrator.sources.stream import Stream

Records = Iterator[Record | Drop]
Span = tuple[int, int]


@dataclass(frozen=True)
class Options:
    """The settings of a source that say how its files are read. `PathSource` describes them."""

    format: str = "auto"
    text_field: str = "text"
    split: str = "file"
    encoding: str | None = None
    id_field: str | None = None
    keep_fields: Sequence[str] = ()

    @property
    def metadata(self) -> list[str]:
        """The fields that are read beside the text: the id first, then those to keep."""
        return [self.id_field or "id", *self.keep_fields]


@dataclass(frozen=True)
class Content:
    """An open file, decompressed."""

    stream: Stream
    head: bytes
    """The start of the stream."""
    charset: str
    options: Options
    file: IO[bytes]
    """The file as it is stored, for formats that seek."""
    codec: Codec | None
    as_stored: bool
    """Whether the stream has the file's own bytes, neither decompressed nor transcoded."""
    span: Span | None = None
    """The part to read, if `Format.spans` cut the file. The stream already holds just that part."""


@dataclass(frozen=True)
class Format:
    matches: Callable[[bytes, Options], bool]
    """Recognises the start of a file."""
    read: Callable[[Content], Records]
    spans: Callable[[Content, int, int], list[Span]] = lambda content, size, target: []
    """Cuts a file of `size` bytes into byte ranges of about `target` that can be read apart, where that is possible."""
    is_text: bool = True
    """Whether the whole file has one character set."""
