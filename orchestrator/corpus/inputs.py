"""The files that cleaning reads beside the sources: models, lists, code, evaluation sets and earlier corpora.

Every path in the settings is found here, so any filter's files enter the fingerprint. Planning imports this module,
so it imports the readers late.
"""

from __future__ import annotations

import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import IO, TYPE_CHECKING, NamedTuple

from orchestrator.config.corpus import CorpusConfig
from orchestrator.corpus.sources.records import Drop, Options, Unreadable
from orchestrator.errors import InputError
from orchestrator.steps.pages import spread
from orchestrator.steps.step import FILE_LISTS, Result
from orchestrator.store.filesystem import scheme_of
from orchestrator.store.inputs import InputFile, choose_files, find_files, open_input

if TYPE_CHECKING:
    from orchestrator.corpus.sources.extract import ExtractedText

_NOT_FOR_CLEANING = re.compile(r"corpus\.(from|sources\.\d+\.(?!filters\.))")
_SHARDS_OF_A_SAMPLE = 16


class Input(NamedTuple):
    file: InputFile
    key: str
    """The setting that names it."""

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.file.url}: {cause}", self.key)


def find_inputs(corpus: CorpusConfig) -> list[InputFile]:
    # The key is part of the digest, since one list means something else under another setting.
    return [
        replace(file, digest=f"{key} {file.digest}")
        for key, place in _places(corpus).items()
        for file in _files_at(place, key)
    ]


def inputs_by_place(corpus: CorpusConfig, files: list[InputFile]) -> dict[str, list[Input]]:
    by_key = defaultdict(list)
    for file in files:
        key = file.digest.split()[0]
        by_key[key].append(Input(file, key))
    return {place: by_key[key] for key, place in _places(corpus).items()}


def select_inputs(corpus: CorpusConfig, files: list[InputFile]) -> list[InputFile]:
    """Of the inputs that an earlier release read, those that this one would."""
    return [
        file
        for key, place in _places(corpus).items()
        if (found := [file for file in files if file.digest.startswith(f"{key} ")])
        for file in _data_files(place, found)
    ]


def finished_corpus(url: str, key: str) -> Result:
    result = Result.open(url.rstrip("/"))
    if result is None or result.manifest.get("kind") != "corpus":
        raise InputError(f"{url} holds no finished corpus; `run --json` prints the url of one", key)
    return result


def _places(corpus: CorpusConfig) -> dict[str, str]:
    places = corpus.places("corpus")
    return {key: place for key, place in places.items() if not _NOT_FOR_CLEANING.match(key)}


def _files_at(place: str, key: str) -> list[InputFile]:
    may_be_corpus = re.search(r"\.(trusted|language_samples)\.", key) and not scheme_of(place).startswith("http")
    if key.startswith("corpus.dedup_against") or (may_be_corpus and Result.open(place.rstrip("/"))):
        corpus = finished_corpus(place, key)
        if key.startswith("corpus.dedup_against"):  # Its lists of files stand for the shards of a large one.
            stored = [
                file for name, file in sorted(corpus.top_files.items()) if name.startswith(("documents/", FILE_LISTS))
            ]
        else:
            stored = [*map(corpus.shard_file, spread(corpus.shards, _SHARDS_OF_A_SAMPLE))]
        return [InputFile(file.url, file.size, file.checksum) for file in stored]
    if not (files := _data_files(place, find_files(place, key))):
        raise InputError(f"{place} holds no data, only files such as a README. To read such a file, name it", key)
    return files


def _data_files(place: str, found: list[InputFile]) -> list[InputFile]:
    """As for a source, READMEs and the like are passed over. Held-out splits stay: decontamination needs them."""
    return [replace(file, name="") for file in choose_files(place, found, with_held_out=True).files]


@contextmanager
def opened(given: Input) -> Iterator[IO[bytes]]:
    try:
        with open_input(given.file.url, wait=True) as stream:
            yield stream
    except (FileNotFoundError, PermissionError) as error:
        raise given.error(f"it cannot be opened: {error.strerror or error}") from None
    except Unreadable as error:
        raise given.error(str(error)) from None
    except Drop as drop:
        raise given.error(drop.cause) from None


def read_text(given: Input) -> str:
    from orchestrator.corpus.sources.decoding import decode_text, is_binary
    from orchestrator.corpus.sources.formats import open_content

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


def read_texts(given: Input, options: Options, extractor: str, most: int) -> Iterator[str]:
    """Of the first records. A file that gives no text at all is an error."""
    failure, is_empty = None, True
    for place, outcome in islice(read_documents(given, options, extractor), most):
        if not isinstance(outcome, Drop):
            is_empty = False
            yield outcome.text
        elif outcome.cause:
            failure = failure or f"{place}: {outcome.cause}"
    if failure and is_empty:
        raise given.error(failure)


def read_documents(given: Input, options: Options, extractor: str) -> Iterator[tuple[str, ExtractedText | Drop]]:
    """Each record's place in the file, with its text or the reason why it has none."""
    from orchestrator.corpus.sources.extract import Converter
    from orchestrator.corpus.sources.formats import read_records

    convert = Converter(extractor, options)
    with opened(given) as stream:
        for record in read_records(stream, options):
            try:
                outcome = record if isinstance(record, Drop) else convert(record)
            except Drop as drop:
                outcome = drop
            yield record.place, outcome
