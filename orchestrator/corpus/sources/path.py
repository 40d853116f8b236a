"""The `path` source: the user's own files, on a disk or at a URL."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from orchestrator.config.corpus import SourceContext, as_list
from orchestrator.config.section import Location
from orchestrator.corpus.sources import FileSource
from orchestrator.corpus.sources.records import Options, Records, Span, Truncated, Unreadable
from orchestrator.errors import InputError
from orchestrator.store.inputs import FileSelection, InputFile, choose_files, find_files

_PACKED = re.compile(r"\.(t?gz|zst|bz2|xz|zip|tar|parquet|arrow)$", re.IGNORECASE)
_SHORTEST_PACKED_BYTES = 9
_WEB_FILE = re.compile(r"\.(warc|wet|arc|x?html?)(\.\w+)?$", re.IGNORECASE)
_MAY_BE_SOURCES = re.compile(
    r"corpus\.sources\.\d+\.path|.*\.trusted(\.\d+)?|corpus\.language_samples\..*|knowledge\.anchors(\.\d+)?"
)
"""The settings whose files may be meant to be trained on too."""
OWN_COLUMNS = (
    *("id", "text", "url", "web", "source", "language", "language_score"),
    *("line_languages", "line_scores", "annotations", "quality_score", "cluster_size"),
)
"""The columns that extraction and cleaning write."""


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"'{name}' is not a known character set; examples are utf-8, cp1250 and shift_jis") from None
    return name


def _check_kept(names: list[str]) -> list[str]:
    for name in names:
        if not name.strip():
            raise ValueError("has an empty name")
        if name.lower() in ("id", "text", "url"):
            raise ValueError(f"has '{name}', which the corpus has as a column already: leave it out")
        if name.lower() in OWN_COLUMNS:
            raise ValueError(f"has '{name}', but the corpus writes a column of that name itself: rename the field")
    return list(dict.fromkeys(names))


class PathSource(FileSource):
    """Files of text or web pages. A bare string in `corpus.sources` stands for `path`."""

    expects_other_languages = False

    path: Location
    """A file, folder, glob or URL."""
    format: Literal["auto", "warc", "arc", "parquet", "arrow", "json", "jsonl", "wikipedia", "html", "csv", "text"] = (
        "auto"
    )
    """By default, found from each file's content. `warc` includes WET, and `csv` includes TSV. For a ZIP or tar
    archive, it is the format of the files inside.
    """
    text_field: Annotated[str, Field(min_length=1)] = "text"
    """The field or column that holds the text, in JSON and in tables. `meta.body` names a field inside another."""
    id_field: Annotated[str, Field(min_length=1)] | None = None
    """The field that becomes a document's `id`. By default, the one called `id`, if there is one."""
    keep_fields: Annotated[list[str], BeforeValidator(as_list), AfterValidator(_check_kept)] = []
    """Further fields to carry into the corpus, as columns of strings with the same names."""
    split: Literal["file", "blank_line", "line"] = "file"
    """What ends a document in plain text. With `file`, only a very long file is cut, at blank lines."""
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    """The character set of plain text, JSON and CSV. By default, it is detected."""
    allow_truncated: bool = False
    """Uses what is left of a file that is cut off, or too corrupt for its lost records to be counted."""

    def find_inputs(self, context: SourceContext) -> list[InputFile]:
        return self._find(context, hashed=True)

    def preview(self, context: SourceContext) -> tuple[Any, list[InputFile]]:
        return self, self._find(context, hashed=False)

    def _find(self, context: SourceContext, hashed: bool) -> list[InputFile]:
        found = find_files(self.path, context.key("path"), without=[context.config.store], hashed=hashed)
        chosen = self._choose(found, context)
        if not chosen.files:
            message = f"{self.path} holds no data, only {chosen.describe()}. To read such a file, name it"
            raise InputError(message, context.key("path"))
        if chosen.passed_over:
            context.notes[:] = [f"Passed over in {context.key()}: {chosen.describe()}. To read such a file, name it"]
        return chosen.files

    def select(self, found: list[InputFile], context: SourceContext) -> list[InputFile]:
        return self._choose(found, context).files

    def _choose(self, found: Sequence[InputFile], context: SourceContext) -> FileSelection:
        """Leaves out what is no data, and what the config names for another use, such as a task's test set."""
        in_use = {key: place for key, place in context.config.places().items() if not _MAY_BE_SOURCES.fullmatch(key)}
        return choose_files(self.path, found, in_use)

    def holds_web_pages(self, urls: list[str]) -> bool:
        return self.format in ("warc", "arc", "html") or any(map(_WEB_FILE.search, urls))

    def read_options(self) -> dict[str, Any]:
        return self.model_dump(include=set(Options.__dataclass_fields__))

    def records(self, file: InputFile, span: Span | None) -> Records:
        # What a failed download leaves is too short to show its format, so the name has to.
        if file.size < _SHORTEST_PACKED_BYTES and _PACKED.search(file.url):
            cut_off = Truncated(f"the file is cut off: it has only {file.size} bytes")
            return iter([cut_off.unless_refused(self.allow_truncated)])
        return super().records(file, span)

    @contextmanager
    def open(self, file: InputFile) -> Iterator[IO[bytes]]:
        try:
            with super().open(file) as stream:
                yield stream
            # Before the task is recorded as done, so that no later run can resume from the wrong content.
            is_unchanged = not file.digest or file.is_unchanged()
        except (FileNotFoundError, PermissionError) as error:
            cause = f"it cannot be opened by a worker on {os.uname().nodename}: {error.strerror or error}"
            raise Unreadable(cause, "path") from None
        if not is_unchanged:
            raise Unreadable("it changed while it was being read; run again once it is complete")
