"""The user's own files, on a disk or at a URL."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from orchestrator.config.sources import PathSource
from orchestrator.errors import InputError
from orchestrator.sources.kinds.base import Kind
from orchestrator.store.inputs import InputFile, find_files, open_input


class Path(Kind[PathSource]):
    def find_inputs(self) -> list[InputFile]:
        return find_files(self.source.path, self.key("path"), without=[self.config.store])

    def reading(self) -> dict[str, Any]:
        return self.source.model_dump(include={"format", "text_field", "id_field", "keep_fields", "split", "encoding"})

    @contextmanager
    def open(self, file: InputFile) -> Iterator[IO[bytes]]:
        try:
            with open_input(file.url, patiently=True) as stream:
                yield stream
            # Before the task leaves its receipt, so that no later run can resume from the wrong content.
            is_unchanged = file.is_unchanged()
        except (FileNotFoundError, PermissionError) as error:
            message = f"{file.url} cannot be opened by a worker on {os.uname().nodename}: {error.strerror or error}"
            raise InputError(message, self.key("path")) from None
        if not is_unchanged:
            raise InputError(f"{file.url} changed while it was being read; run again once it is complete", self.key())
