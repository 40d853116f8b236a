"""The user's own files, on a disk or at a URL."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

from orchestrator.config.corpus import PathSource
from orchestrator.corpus.sources.choosing import FileSelection, choose_files
from orchestrator.corpus.sources.kinds.base import Kind
from orchestrator.corpus.sources.records import Truncated
from orchestrator.errors import InputError
from orchestrator.store.inputs import InputFile, find_files, open_input

if TYPE_CHECKING:
    from orchestrator.corpus.sources.records import Records, Span

_PACKED = re.compile(r"\.(t?gz|zst|bz2|xz|zip|tar|parquet|arrow)$", re.IGNORECASE)
_SHORTEST_PACKED_BYTES = 9
_MAY_BE_SOURCES = re.compile(r"corpus\.sources\.\d+\.path|.*\.trusted(\.\d+)?|knowledge\.anchors(\.\d+)?")
"""The settings whose files may be meant to be trained on too."""


class Path(Kind[PathSource]):
    def find_inputs(self) -> list[InputFile]:
        choice = self.choose(find_files(self.source.path, self.key("path"), without=[self.config.store]))
        if not choice.files:
            message = f"{self.source.path} holds no data, only {choice.describe()}. To read such a file, name it"
            raise InputError(message, self.key("path"))
        if choice.passed_over:
            self.notes[:] = [f"Passed over in {self.key()}: {choice.describe()}. To read such a file, name it"]
        return choice.files

    def choose(self, found: Sequence[InputFile]) -> FileSelection:
        """Leaves out what is no data, and what the config names for another use, such as a task's test set."""
        places = self.config.places()
        in_use = {key: place for key, place in places.items() if not _MAY_BE_SOURCES.fullmatch(key)}
        return choose_files(self.source.path, found, in_use)

    def reading(self) -> dict[str, Any]:
        return self.source.model_dump(
            include={"format", "text_field", "id_field", "keep_fields", "split", "encoding", "allow_truncated"}
        )

    def records(self, file: InputFile, span: Span | None) -> Records:
        # What a failed download leaves is too short to show its format, so the name has to.
        if file.size < _SHORTEST_PACKED_BYTES and _PACKED.search(file.url):
            cut_off = Truncated(f"the file is cut off: it has only {file.size} bytes")
            return iter([cut_off.unless_refused(self.source.allow_truncated)])
        return super().records(file, span)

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
