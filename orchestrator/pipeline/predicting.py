"""`predict --input`: extracts a source as a corpus would, predicts on the cluster, and joins the parts into one file.

The work lies in a store of its own inside the run's folder, so it resumes as any step does. It goes when done.
"""

from __future__ import annotations

import hashlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

from pydantic import ValidationError

from orchestrator.config.corpus import Source
from orchestrator.config.schema import Config
from orchestrator.corpus.steps import source_steps
from orchestrator.errors import InputError
from orchestrator.evaluation.documents import Request, join_parts, predictions_step
from orchestrator.evaluation.stored import StoredModel
from orchestrator.pipeline.running import build_alone
from orchestrator.steps.job import Compute, Progress
from orchestrator.steps.process import interruptible
from orchestrator.steps.step import Result, Step
from orchestrator.store.filesystem import absolute, first_contact
from orchestrator.store.folder import Folder, checksum

STANDARD_STREAM = "-"
_JSON_LINES, _PARQUET = (".jsonl", ".ndjson"), ".parquet"


@dataclass(frozen=True)
class Predicting:
    model: StoredModel
    run: str
    source: Mapping[str, Any]
    """As an entry of `corpus.sources`."""
    output: str
    texts: Sequence[str] = ()
    """The task's first inputs, where they are the same for every document."""
    fields: Sequence[str] = ()
    """Where a document has the others."""
    keep: Sequence[str] = ()
    workers: int | None = None
    batch_size: int | None = None

    def execute(self, progress: Progress, cluster: Callable[[], AbstractContextManager[Compute]]) -> dict[str, Any]:
        """Returns the numbers of `documents`, of those that were `cut` or have `errors`, and of the `skipped`."""
        target = self._target()
        with tempfile.TemporaryFile() as piped:
            if self.source.get("path") == STANDARD_STREAM:
                shutil.copyfileobj(sys.stdin.buffer, piped)
            piped.seek(0)
            # Jobs that print have no file of their own to be told apart by.
            job = [self.source, self.model.trial.url, self.model.setup, self.texts, self.fields, self.keep]
            name = target or repr([*job, hashlib.file_digest(piped, "sha256").hexdigest()])
            work = Folder(self.run) / f"predicting/{checksum(name.encode())}"
            result = self._predict(target, piped, work, progress, cluster)
        with self._writing(target) as stream:
            join_parts(result, stream)
        work.remove("")
        return {"output": target} | result.summary

    def _predict(
        self,
        target: str | None,
        piped: IO[bytes],
        work: Folder,
        progress: Progress,
        cluster: Callable[[], AbstractContextManager[Compute]],
    ) -> Result:
        is_resumed = work.exists("output")
        try:
            with first_contact(f"{self.run} cannot be written, and the work is kept there until it is done"):
                work.write("output", (target or STANDARD_STREAM).encode())
            first, *others = self._attempts(self._stored_source(piped, work), work)
            if any(file.url == target for file in first[1].needs[0].find_inputs()):
                raise InputError(f"--output: {target} is one of the input's files")
            progress.begin("starting Ray")
            with cluster() as compute, interruptible():
                return _build_any([first, *others], compute, progress)
        except InputError:
            if not is_resumed:  # A mistyped command must not cost the work of days.
                work.remove("")
            raise

    def _target(self) -> str | None:
        if self.output == STANDARD_STREAM:
            return None
        if not self.output.lower().endswith((*_JSON_LINES, _PARQUET)):
            raise InputError(f"--output: {self.output} should end in .jsonl or .parquet")
        target = Folder(absolute(self.output))
        with first_contact(f"--output: {target.url} cannot be written"):  # Now, and not after hours.
            target.parent.write(probe := f".{target.name}.probe", b"")
            target.parent.remove(probe)
        return target.url

    def _stored_source(self, piped: IO[bytes], work: Folder) -> Mapping[str, Any]:
        if self.source.get("path") != STANDARD_STREAM:
            return self.source
        with work.writing("standard-input") as copy:
            piped.seek(0)
            shutil.copyfileobj(piped, copy)
        return {"split": "line", **self.source, "path": work.url_of("standard-input")}

    def _attempts(self, source: Mapping[str, Any], work: Folder) -> Iterator[tuple[Config, Step]]:
        """A task's one text is looked for as `text`, and then under the name that it had in training."""
        task = self.model.task
        columns = task.input_columns(self.model.layout)
        given, wanted = dict(zip(columns, self.texts, strict=False)), columns[len(self.texts) :]
        if not wanted or len(self.fields) not in (0, len(wanted)):
            raise InputError(
                f"this {task.kind} task reads {', '.join(columns)}. Give TEXT for any first ones that are the same for "
                "every document, and then --field for each of the others, or for none"
            )
        lone = [[source["text_field"]]] if "text_field" in source else [["text"], wanted]
        for fields in {
            tuple(one): None for one in ([self.fields] if self.fields else lone if len(wanted) == 1 else [wanted])
        }:
            main = source.get("text_field") or ("text" if "text" in fields else fields[0])
            config = self._config(source, work, main, [*fields, *self.keep])
            read = {column: "text" if field == main else field for column, field in zip(wanted, fields, strict=True)}
            request = Request(
                self.model, given, read, self.output.lower().endswith(_PARQUET), self.workers, self.batch_size
            )
            yield config, predictions_step(request, replace(source_steps(config)[0], stage="predict"))

    def _config(self, source: Mapping[str, Any], work: Folder, main: str, fields: list[str]) -> Config:
        try:
            config = Config.model_validate(
                {"store": work.url, "corpus": {"sources": [source], "workers": self.workers}}
            )
        except ValidationError as failure:
            problems = [": ".join([*map(str, error["loc"][3:]), error["msg"]]) for error in failure.errors()]
            raise InputError(f"--input: {'; '.join(problems)}") from None
        assert config.corpus
        entry: Source = config.corpus.sources[0]
        others = [field for field in fields if field not in (main, "id", "url")]
        if "web" in others or "text" in others:
            raise InputError("the fields `text` and `web` cannot be read beside another text")
        if "keep_fields" in type(entry).model_fields:
            kept = list(dict.fromkeys([*entry.read_options()["keep_fields"], *others]))
            config.corpus.sources[0] = entry.model_copy(update={"text_field": main, "keep_fields": kept})
        elif others:
            raise InputError(f"--input: this kind of source has no field '{others[0]}', only a text")
        return config

    @contextmanager
    def _writing(self, target: str | None) -> Iterator[IO[bytes]]:
        if target is None:
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
            return
        with Folder(target).parent.writing(Folder(target).name) as stream:
            yield stream


def _build_any(attempts: list[tuple[Config, Step]], compute: Compute, progress: Progress) -> Result:
    missing = []
    for config, step in attempts:
        try:
            return build_alone(config, step, compute, progress)
        except InputError as error:
            if not (error.key or "").endswith((".text_field", ".keep_fields")):
                raise
            missing.append(error)
    raise InputError(f"{missing[0]}. --field names the fields to read")
