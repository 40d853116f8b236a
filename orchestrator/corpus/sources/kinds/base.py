"""What a kind of source decides. The defaults read files, so a kind overrides only where it differs."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, Generic, TypeVar

from orchestrator.config.corpus import SourceConfig
from orchestrator.config.schema import Config
from orchestrator.corpus.sources.records import Tally
from orchestrator.steps.job import Job
from orchestrator.steps.step import Step
from orchestrator.store.inputs import InputFile, open_input

if TYPE_CHECKING:
    from orchestrator.corpus.sources.records import Options, Records, Span

ARCHIVES = "warc/"
"""Where in its output a step that fetches leaves its WARC files."""

Settings = TypeVar("Settings", bound=SourceConfig)


@dataclass(frozen=True)
class Kind(Generic[Settings]):
    config: Config
    index: int
    source: Settings
    notes: list[str] = field(default_factory=list)
    """What `find_inputs` has to tell the user."""

    def key(self, setting: str | None = None) -> str:
        """The dotted config key of this source, or of one of its settings."""
        return f"corpus.sources.{self.index}" + (f".{setting}" if setting else "")

    # On the driver.

    def settings(self) -> dict[str, Any]:
        """All that shapes the extracted text."""
        assert self.config.corpus
        seed = {"data_seed": self.config.data_seed} if self.source.sample < 1 else {}
        return self.source.identity("corpus.sources") | {"corpus.extractor": self.config.corpus.extractor} | seed

    def needs(self) -> tuple[Step, ...]:
        """Steps of this kind's own that come before extraction, such as one that fetches."""
        return ()

    def find_inputs(self) -> list[InputFile]:
        """What the fingerprint has to cover from outside the store."""
        return []

    def files(self, job: Job) -> list[InputFile]:
        """The files to read, in order: the inputs, and the archives that the steps of `needs` have left."""
        archives = (file for need in job.needs.values() for file in need.files_under(ARCHIVES))
        return job.inputs + [InputFile(file.url, file.size, file.checksum) for file in archives]

    def dropped_earlier(self, job: Job) -> Tally:
        """The records that the steps of `needs` have left out, which count as this source's too."""
        return Tally()

    # On workers.

    def open(self, file: InputFile) -> AbstractContextManager[IO[bytes]]:
        """The stream need not be able to seek."""
        return open_input(file.url, patiently=True)

    def reading(self) -> dict[str, Any]:
        """The fields of `formats.base.Options` that this kind sets."""
        return {}

    def options(self) -> Options:
        from orchestrator.corpus.sources.formats import Options

        return Options(**self.reading())

    def spans(self, file: InputFile, target: int) -> list[Span]:
        """Parts of about `target` bytes that `records` can read apart. With none, the file is copied in pieces."""
        from orchestrator.corpus.sources.formats import open_content

        with self.open(file) as stream:
            format, content = open_content(stream, self.options())
            return format.spans(content, file.size, target) if stream.seekable() else []

    def records(self, file: InputFile, span: Span | None) -> Records:
        from orchestrator.corpus.sources.formats import read_records

        with self.open(file) as stream:
            yield from read_records(stream, self.options(), span, file.name)
