"""From the entries of `corpus.sources` to raw text in Parquet shards. Every record is kept or counted.

A source's module is imported with the config, so it imports the file formats late.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import IO

from orchestrator.config.corpus import Source
from orchestrator.corpus.sources.records import Options, Records, Span
from orchestrator.store.inputs import InputFile, open_input

ARCHIVES = "warc/"
"""Where in its output a step that fetches leaves its WARC files."""
STREAMED = -1
"""The size that stands for an unknown one. Such a file is read whole, by a task of its own."""


class FileSource(Source):
    """A source whose inputs are files in any of the built-in formats."""

    def open(self, file: InputFile) -> AbstractContextManager[IO[bytes]]:
        """The stream need not be able to seek."""
        return open_input(file.url, wait=True)

    def spans(self, file: InputFile, target: int) -> list[Span]:
        from orchestrator.corpus.sources.formats import open_content

        with self.open(file) as stream:
            format, content = open_content(stream, Options(**self.read_options()))
            return format.spans(content, file.size, target) if stream.seekable() else []

    def records(self, file: InputFile, span: Span | None) -> Records:
        with self.open(file) as stream:
            yield from self.read(stream, file, span)

    def read(self, stream: IO[bytes], file: InputFile, span: Span | None) -> Records:
        from orchestrator.corpus.sources.formats import read_records

        return read_records(stream, Options(**self.read_options()), span, file.name)
