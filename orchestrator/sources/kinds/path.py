"""The user's own files, on a disk or at a URL."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import IO, Any

from orchestrator.config.sources import PathSource
from orchestrator.errors import InputError
from orchestrator.sources.kinds.base import Kind
from orchestrator.sources.remote import RemoteFile, open_file
from orchestrator.store.filesystem import is_local
from orchestrator.store.inputs import InputFile, find_files


class Path(Kind[PathSource]):
    def find_inputs(self) -> list[InputFile]:
        return find_files(self.source.path, self.key("path"))

    def reading(self) -> dict[str, Any]:
        return self.source.model_dump(include={"format", "text_field", "split", "encoding"})

    @contextmanager
    def open(self, file: InputFile) -> Iterator[IO[bytes]]:
        try:
            stream = open_file(file.url)
        except (FileNotFoundError, PermissionError) as error:
            message = f"{file.url} cannot be opened by a worker on {os.uname().nodename}: {error.strerror or error}"
            raise InputError(message, self.key("path")) from None
        with stream:
            yield stream
        # Before the task leaves its receipt, so that no later run can resume from the wrong content.
        if not _is_unchanged(file):
            raise InputError(f"{file.url} changed while it was being read; run again once it is complete", self.key())


def _is_unchanged(file: InputFile) -> bool:
    try:
        if is_local(file.url):
            status = os.stat(file.url)
            return _still_matches(file, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return RemoteFile(file.url).identify() == [file]
    except FileNotFoundError:
        return False


@lru_cache(maxsize=64)
def _still_matches(file: InputFile, stamp: tuple[int, ...]) -> bool:
    """`stamp` keys the cache, so that a worker hashes a huge file once and not after each of its pieces."""
    return find_files(file.url) == [file]
