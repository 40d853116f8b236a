"""What a format is given, and what it provides."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from orchestrator.corpus.sources.compression import Codec, Losses, Stream
from orchestrator.corpus.sources.records import Damage, Drop, Record, Truncated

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
    allow_truncated: bool = False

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
    span: Span | None
    """The part to read, if `Format.spans` cut the file. The stream already holds just that part."""
    name: str
    """The file's name within its source, or nothing."""
    losses: Losses

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """For formats whose index is at the end: the file itself, or else a temporary copy of its content."""
        if self.as_stored and self.file.seekable():
            yield self.file
            return
        with tempfile.TemporaryFile() as copy:
            try:
                while block := self.stream.read(1 << 20):
                    copy.write(block)
            except Damage as damage:
                raise Truncated(damage.cause) from None
            yield copy


@dataclass(frozen=True)
class Format:
    matches: Callable[[bytes, Options], bool]
    """Recognises the start of a file."""
    read: Callable[[Content], Records]
    """Raises `Truncated` where the rest of the file is lost."""
    spans: Callable[[Content, int, int], list[Span]] = lambda content, size, target: []
    """Cuts a file of `size` bytes into byte ranges of about `target` that can be read apart, where that is possible."""
    is_text: bool = True
    """Whether the whole file has one character set."""
