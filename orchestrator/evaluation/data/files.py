"""A user's file as text, and the records that readers make of it."""

from __future__ import annotations

import io
import re
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.config.section import did_you_mean
from orchestrator.errors import InputError
from orchestrator.sources.charsets import is_binary, marked_charset
from orchestrator.sources.compression import codec_of, decompress
from orchestrator.store.filesystem import without_secrets
from orchestrator.store.inputs import InputFile, open_input

MOST_BYTES = 1 << 30
"""Of one file, once unpacked. A task is held in memory."""


class Spot(NamedTuple):
    file: str
    line: int
    part: str = ""
    """Tells records apart where one line holds many."""

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}{f' ({self.part})' if self.part else ''}"

    def fault(self, message: str) -> InputError:
        return InputError(f"{self}: {message}")


@dataclass
class Record:
    fields: dict[str, Any]
    spot: Spot
    lines: list[int] = field(default_factory=list)
    """For a sentence with one word on a line, the line of each."""

    def find(self, column: str) -> Any:
        """In any case, or None. `a.b` reaches into a mapping, or into each mapping of a list."""
        if column in self.fields:
            return self.fields[column]
        if len(alike := [name for name in self.fields if name.lower() == column.lower()]) == 1:
            return self.fields[alike[0]]
        value: Any = self.fields
        for name in column.split("."):
            if isinstance(value, list) and all(isinstance(entry, dict) and name in entry for entry in value):
                value = [entry[name] for entry in value]
            else:
                value = value.get(name) if isinstance(value, dict) else None
        return value

    def __getitem__(self, column: str) -> Any:
        if (value := self.find(column)) is not None:
            return value
        if column in self.fields:
            raise self.spot.fault(f"'{column}' has no value")
        names = [f"{name:.40}" for name in self.fields][:30]
        hint = "If the file has no header, give its `format` or name its `columns`"
        raise self.spot.fault(f"there is no column '{column}'; {did_you_mean(column, names)}. {hint}")

    def require(self, columns: Iterable[str]) -> None:
        for column in columns:
            self[column]


@dataclass
class File:
    name: str
    data: bytes
    encoding: str | None = None

    @property
    def suffix(self) -> str:
        return re.sub(r"\.(gz|zst|bz2|xz)$", "", self.name.lower()).rpartition(".")[2]

    @cached_property
    def text(self) -> str:
        """With every line ending as a line feed."""
        encoding = marked_charset(self.data) or self.encoding or "utf-8"
        if encoding == "utf-8" and is_binary(self.data):
            raise InputError(f"{self.name} is not text. Unpack a ZIP file, and save a spreadsheet as CSV")
        try:
            # Python's csv module ends lines with \r\r\n on Windows, unless it is told not to.
            return re.sub(r"\r{1,2}\n|\r", "\n", self.data.decode(encoding))
        except UnicodeDecodeError as error:
            spot = Spot(self.name, self.data.count(b"\n", 0, error.start) + 1)
            raise spot.fault(f"it is not in {encoding}. Set the task's `encoding`, such as iso-8859-1") from None

    @cached_property
    def lines(self) -> list[str]:
        """Without the blank ones at the end. Unicode's other line breaks are part of a line."""
        lines = self.text.split("\n")
        while lines and not lines[-1].strip():
            lines.pop()
        return lines


def read_files(source: InputFile, encoding: str | None) -> Iterator[File]:
    """The file itself, or those in it if it is a tar archive."""
    name = without_secrets(source.url)
    data = _unpacked(name, source)
    if data[257:262] != b"ustar":
        yield File(name, data, encoding)
        return
    try:
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            for member in sorted(archive, key=lambda member: member.name):
                shown = member.isfile() and not member.name.rpartition("/")[2].startswith(".")
                if shown and not member.issparse() and (stream := archive.extractfile(member)):
                    yield File(f"{name}/{member.name}", stream.read(), encoding)
    except tarfile.TarError as error:
        raise InputError(f"{name} is damaged: {error}") from None


def _unpacked(name: str, source: InputFile) -> bytes:
    too_large = InputError(f"{name} holds more than {MOST_BYTES >> 30} GiB, the most that a task's file may")
    if source.size > MOST_BYTES:
        raise too_large
    try:
        with open_input(source.url, patiently=True) as stream:
            data = stream.read()
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or error}") from None
    if not source.is_unchanged():
        raise InputError(f"{name} has changed since this run began")
    if not (codec := codec_of(data)):
        return data
    unpacked = bytearray()
    for block in decompress(iter([data]), codec):
        if not isinstance(block, bytes):
            raise InputError(f"{name} is damaged: {block.cause}")
        unpacked += block
        if len(unpacked) > MOST_BYTES:
            raise too_large
    return bytes(unpacked)
