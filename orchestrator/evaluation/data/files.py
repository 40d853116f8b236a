"""A user's file as text, and the records that readers make of it."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any, NamedTuple

from orchestrator.corpus.sources.choosing import HELD_OUT, choose_files, why_not_data
from orchestrator.corpus.sources.decoding import (
    codec_of,
    decompress,
    file_charset,
    is_binary,
    is_tar,
    is_zip,
    look_ahead,
    marked_charset,
    read_chunks,
    tar_members,
    zip_members,
)
from orchestrator.corpus.sources.records import Truncated, Unreadable
from orchestrator.corpus.sources.tables import MISSING, find_field
from orchestrator.errors import InputError, did_you_mean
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
        value = find_field(self.fields, column)
        return None if value is MISSING else value

    def __getitem__(self, column: str) -> Any:
        if (value := self.find(column)) is not None:
            return value
        if find_field(self.fields, column) is None:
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
        stated = marked_charset(self.data) or self.encoding
        if stated in (None, "utf-8") and is_binary(self.data):
            raise InputError(f"{self.name} is not text. Save a spreadsheet as CSV")
        try:
            encoding = stated or file_charset(self.data) or "utf-8"
            # Python's csv module ends lines with \r\r\n on Windows, unless it is told not to.
            return re.sub(r"\r{1,2}\n|\r", "\n", self.data.decode(encoding).removesuffix("\x1a"))
        except Unreadable as error:
            raise InputError(f"{self.name}: {error}") from None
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


def read_files(source: InputFile, encoding: str | None) -> list[File]:
    """The file itself, or those in it if it is a ZIP or tar archive."""
    name = without_secrets(source.url)
    try:
        with open_input(source.url, patiently=True) as stream:
            data = _unpacked(name, stream, MOST_BYTES)
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or error}") from None
    if not source.is_unchanged():
        raise InputError(f"{name} has changed since this run began")
    if not (is_zip(data) or is_tar(data)):
        return [File(name, data, encoding)]
    files, passed_over, room = {}, {}, MOST_BYTES
    try:
        for member, content in (zip_members if is_zip(data) else tar_members)(io.BytesIO(data)):
            if reason := why_not_data(member):
                passed_over[member] = reason
            if reason in (None, HELD_OUT):
                files[member] = File(f"{name}/{member}", _unpacked(name, content, room), encoding)
                room -= len(files[member].data)
    except (Truncated, Unreadable) as error:
        raise InputError(f"{name}: {getattr(error, 'cause', error)}") from None
    _check_one_split(name, passed_over, len(files))
    return [files[member] for member in sorted(files)]


def data_among(pattern: str, found: list[InputFile]) -> list[InputFile]:
    """Without a folder's README, licence and the like."""
    choice = choose_files(pattern, found)
    held_out = tuple(f"/{name}" for name, reason in choice.passed_over.items() if reason == HELD_OUT)
    _check_one_split(pattern, choice.passed_over, len(choice.files) + len(held_out))
    return choice.files or [file for file in found if file.url.endswith(held_out)]


def _check_one_split(place: str, passed_over: dict[str, str], files: int) -> None:
    held_out = [name for name, reason in passed_over.items() if reason == HELD_OUT]
    splits = {re.sub(r"\d+-of-.*", "", name) for name in held_out}
    if held_out and (len(splits) > 1 or files > len(held_out)):
        raise InputError(
            f"{place} holds several splits, of which one is {held_out[0]}: name one split's folder or files"
        )


def _unpacked(name: str, stream: IO[bytes], room: int) -> bytes:
    magic, blocks = look_ahead(read_chunks(stream), 16)
    data = bytearray()
    for block in decompress(blocks, codec) if (codec := codec_of(magic)) else blocks:
        if not isinstance(block, bytes):
            raise InputError(f"{name} is damaged: {block.cause}")
        data += block
        if len(data) > room:
            raise InputError(f"{name} holds more than {MOST_BYTES >> 30} GiB, the most that a task's file may")
    return bytes(data)
