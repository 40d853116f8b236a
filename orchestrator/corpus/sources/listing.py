"""The files of a source. Where they are many, one input stands for them all, and the driver never holds their list.

A child process then finds them and leaves the list in a temporary file, which the step copies into the store.
"""

from __future__ import annotations

import gzip
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from orchestrator.config.corpus import SourceContext
from orchestrator.corpus.sources import ARCHIVES
from orchestrator.corpus.sources.path import PathSource
from orchestrator.corpus.sources.records import Tally
from orchestrator.errors import OrchestratorError
from orchestrator.steps.job import WORK, Job
from orchestrator.steps.pages import Pages, paged
from orchestrator.steps.step import EXTENDED, Result
from orchestrator.store.filesystem import is_local, retry_for
from orchestrator.store.folder import Folder, checksum
from orchestrator.store.inputs import InputFile
from orchestrator.store.listing import Listing
from orchestrator.store.s3 import is_s3

MANY_FILES = 1000
LISTING = f"{WORK}/listing-1.json.gz"
_MARK = "listing:"


def is_listing(digest: str) -> bool:
    return digest.startswith(_MARK)


def summarised(files: Sequence[InputFile], url: str) -> list[InputFile]:
    """The files themselves if they are few, or else one input whose digest covers theirs and whose name their names."""
    if len(files) <= MANY_FILES:
        return list(files)
    contents, names = (
        [pick(file) for file in files] for pick in (lambda one: (one.size, one.digest), lambda one: one.name)
    )
    digest, name = (checksum(json.dumps(values).encode()) for values in (contents, names))
    return [InputFile(url, 0, f"{_MARK}{len(files)}:{digest}", name)]


def find_source_inputs(context: SourceContext) -> list[InputFile]:
    source = context.source
    if not isinstance(source, PathSource) or not (is_local(source.path) or is_s3(source.path)):
        return source.find_inputs(context)
    is_large = False
    with suppress(Exception), retry_for(1):  # Finding the files says what is wrong.
        is_large = Listing(source.path).root().holds_more_than(MANY_FILES)
    if not is_large:
        return source.find_inputs(context)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    request = pickle.dumps((context, _scratch().name, MANY_FILES))
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__], input=request, stdout=subprocess.PIPE, env=environment, check=True
    )
    if isinstance(answer := pickle.loads(child.stdout), OrchestratorError):
        raise answer
    inputs, context.notes[:] = answer
    return inputs


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="orchestrator-")


def _saved(scratch: str, listing: InputFile) -> Path:
    return Path(scratch, checksum(repr(listing).encode()))


def _root(context: SourceContext) -> str:
    assert isinstance(context.source, PathSource)
    return Listing(context.source.path).root().url


def _list(context: SourceContext, scratch: str) -> tuple[list[InputFile], list[str]]:
    files, root = context.source.find_inputs(context), _root(context)
    inputs = summarised(files, root)
    if is_listing(inputs[0].digest):
        entries = [[file.url.removeprefix(root), file.size, file.digest, file.name] for file in files]
        _saved(scratch, inputs[0]).write_bytes(gzip.compress(json.dumps(entries).encode(), 1, mtime=0))
    return inputs, context.notes


@dataclass(frozen=True)
class PagedFiles(Sequence[InputFile]):
    prefix: str
    entries: Pages
    """Each has what follows the prefix in a file's URL, and the other fields of an `InputFile`."""

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        name, *rest = self.entries[index]
        return InputFile(self.prefix + name, *rest)

    def __iter__(self) -> Iterator[InputFile]:
        return (InputFile(self.prefix + name, *rest) for name, *rest in self.entries)


def files_to_read(job: Job, context: SourceContext) -> tuple[Sequence[InputFile], list[Tally], Result | None]:
    """The files, the records that listing them has left out, and the earlier result that has all before them."""
    inputs, parent = [file for file in job.inputs if file.name != EXTENDED], job.parent
    earlier = (
        [InputFile(**entry) for entry in parent.manifest["inputs"] if entry.get("name") != EXTENDED] if parent else []
    )
    if not (inputs and is_listing(inputs[0].digest)):
        archives = (file for need in job.needs.values() for file in need.files_under(ARCHIVES))
        inputs = inputs[len(earlier) :] + [InputFile(file.url, file.size, file.checksum) for file in archives]
        return *context.source.list_files(job, inputs), parent
    if not job.output.exists(LISTING):
        with _saved(_scratch().name, inputs[0]).open("rb") as saved, job.output.writing(LISTING) as copy:
            shutil.copyfileobj(saved, copy)
    top, has_grown = job.call("listing", partial(_page, parent.summary["files"] if parent else 0), earlier).value
    return PagedFiles(_root(context), Pages(job.output.url, top)), [], parent if has_grown else None


def _page(count: int, earlier: list[InputFile], output: Folder) -> tuple[list[Any], bool]:
    """Leaves out the first `count` files, if they are the earlier ones."""
    entries = json.loads(gzip.decompress(output.read(LISTING)))
    start = summarised([InputFile(*entry) for entry in entries[:count]], "")
    has_grown = [(one.size, one.digest, one.name) for one in start] == [
        (one.size, one.digest, one.name) for one in earlier
    ]
    return paged(entries[count if has_grown else 0 :], output, f"{WORK}/plans/files"), has_grown


if __name__ == "__main__":
    *arguments, MANY_FILES = pickle.load(sys.stdin.buffer)
    try:
        found: Any = _list(*arguments)
    except OrchestratorError as error:
        found = error
    pickle.dump(found, sys.stdout.buffer)
