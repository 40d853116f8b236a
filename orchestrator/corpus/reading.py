"""Reads the files that settings name, in any compression and character set that a source may have."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from orchestrator.corpus.inputs import Input
from orchestrator.sources.charsets import decode_text, is_binary
from orchestrator.sources.convert import Converter, Document
from orchestrator.sources.formats import Options, open_content, read_records
from orchestrator.sources.records import Drop, Unreadable
from orchestrator.store.inputs import open_input


@contextmanager
def opened(given: Input) -> Iterator[IO[bytes]]:
    try:
        with open_input(given.file.url, patiently=True) as stream:
            yield stream
    except (FileNotFoundError, PermissionError) as error:
        raise given.error(f"it cannot be opened: {error.strerror or error}") from None
    except Unreadable as error:
        raise given.error(str(error)) from None
    except Drop as drop:
        raise given.error(drop.cause) from None


def read_text(given: Input) -> str:
    with opened(given) as stream:
        _, content = open_content(stream, Options(format="text"))
        if is_binary(content.head):
            raise given.error("it is not a text file; an archive has to be unpacked first")
        text = decode_text(content.stream.read(sys.maxsize), content.charset)
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff"))


def read_entries(lists: list[Input]) -> Iterator[str]:
    """The lines of list files, without comments and blank lines."""
    lines = (line.strip() for given in lists for line in read_text(given).splitlines())
    entries = (line for line in lines if line and not line.startswith("#"))
    if (first := next(entries, None)) is None:
        raise lists[0].error("it has no entries, so it would block nothing")
    yield first
    yield from entries


def read_documents(given: Input, options: Options, extractor: str) -> Iterator[tuple[str, Document | Drop]]:
    """Each record's place in the file, with its text or the reason why it has none."""
    convert = Converter(extractor, options)
    with opened(given) as stream:
        for record in read_records(stream, options):
            try:
                outcome = record if isinstance(record, Drop) else convert(record)
            except Drop as drop:
                outcome = drop
            yield record.place, outcome
