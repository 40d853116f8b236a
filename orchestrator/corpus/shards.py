"""Which documents make each shard of a corpus, and how many shards are as they were in the corpus that it grows from.

The shards of earlier corpora come first, so their text always survives, and then those of the sources in order.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import pyarrow as pa

from orchestrator.config.corpus import CorpusConfig
from orchestrator.corpus.document import Document, ShardSlice, slices_of
from orchestrator.corpus.steps import source_names
from orchestrator.steps.job import WORK
from orchestrator.steps.pages import Pages, locate, paged
from orchestrator.steps.step import Result, check_format
from orchestrator.store.folder import Folder

INDEX, INDEX_FORMAT = "index/shards.json", 1
"""For each shard its origin, its counts, and its files of keys and of copies: all that a corpus needs to grow."""
_BATCH = 256


class Extract(NamedTuple):
    name: str
    fields: list[str]
    web: bool
    """Stands in for the column `web` in shards that were stored without it."""

    @classmethod
    def of(cls, corpus: CorpusConfig, index: int, result: Result) -> Extract:
        source = corpus.sources[index]
        fields = source.read_options().get("keep_fields", [])
        urls = [file["url"] for file in result.manifest.get("inputs", ())]
        return cls(source_names(corpus)[index], fields, source.holds_web_pages(urls))

    def documents(self, table: pa.Table) -> Iterator[list[Document]]:
        for start in range(0, len(table), _BATCH):
            yield [
                Document(
                    values["id"],
                    values["text"],
                    values["url"],
                    self.name,
                    row=row,
                    fields={name: values[name] for name in self.fields},
                    web=values.get("web", self.web),
                )
                for row, values in enumerate(table.slice(start, _BATCH).to_pylist(), start)
            ]


@dataclass(frozen=True)
class Sources:
    earlier: list[Result]
    """The corpora of `dedup_against`."""
    results: list[Result]
    extracts: list[Extract]

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(name for extract in self.extracts for name in extract.fields))

    def plan(self, task: None, output: Folder) -> tuple[list[Any], int]:
        """The top of the list of all shards' origins, and how many of them are of earlier corpora."""
        origins = (origin for kind in ("earlier", "source") for origin in self._origins(kind))
        return paged(origins, output, f"{WORK}/plans/shards"), sum(1 for _ in self._origins("earlier"))

    def _origins(self, kind: str) -> Iterator[dict[str, Any]]:
        for index, result in enumerate(self.earlier if kind == "earlier" else self.results):
            for piece in slices_of(result, index):
                file = {
                    "name": piece.file.url.removeprefix(f"{result.url}/"),
                    "size": piece.file.size,
                    "bytes": piece.size,
                }
                yield {kind: index, "rows": [piece.rows.start, piece.rows.stop], "checksum": piece.file.checksum} | file

    def slice_of(self, origin: dict[str, Any]) -> ShardSlice:
        index, results = (origin["source"], self.results) if "source" in origin else (origin["earlier"], self.earlier)
        return ShardSlice(locate(results[index].url, origin), range(*origin["rows"]), origin["bytes"], index)


def index_of(corpus: Result) -> Pages:
    stored = json.loads(corpus.top_files[INDEX].read())
    check_format(corpus.top_files[INDEX].url, stored["format"], INDEX_FORMAT)
    return Pages(corpus.url, stored["shards"])


def count_unchanged(index: Pages, shards: Pages, newly_profiled: list[str], output: Folder) -> int:
    """Whatever matches something earlier is removed, so a shard stays as it was while all before it do."""

    def is_unchanged(pair: tuple[dict[str, Any], dict[str, Any]]) -> bool:
        old, origin = pair
        return old["origin"] == origin and not any(language in old["unprofiled"] for language in newly_profiled)

    return sum(1 for _ in takewhile(is_unchanged, zip(index, shards, strict=False)))
