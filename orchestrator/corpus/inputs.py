"""The files that cleaning reads beside the sources: models, lists, code, evaluation sets and earlier corpora.

Every path in the settings is found here, so a new filter's files enter the fingerprint without further ado.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from orchestrator.config.corpus import CorpusConfig
from orchestrator.errors import InputError
from orchestrator.steps.result import Result
from orchestrator.store.filesystem import scheme_of
from orchestrator.store.inputs import InputFile, find_files

_NOT_FOR_CLEANING = re.compile(r"corpus\.(from|sources\.\d+\.(?!filters\.))")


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


def finished_corpus(url: str, key: str) -> Result:
    result = Result.open(url.rstrip("/"))
    if result is None or result.manifest.get("kind") != "corpus":
        raise InputError(f"{url} holds no finished corpus; `run --json` prints the url of one", key)
    return result


def _places(corpus: CorpusConfig) -> dict[str, str]:
    places = corpus.places("corpus")
    return {key: place for key, place in places.items() if not _NOT_FOR_CLEANING.match(key)}


def _files_at(place: str, key: str) -> list[InputFile]:
    may_be_corpus = ".trusted." in key and not scheme_of(place).startswith("http")
    if key.startswith("corpus.dedup_against") or (may_be_corpus and Result.open(place.rstrip("/"))):
        stored = finished_corpus(place, key).files_under("documents/")
        return [InputFile(file.url, file.size, file.checksum) for file in stored]
    return find_files(place, key)
