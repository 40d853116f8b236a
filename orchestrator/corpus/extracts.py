"""Reads the documents that extraction left for a source."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.config.corpus import CorpusConfig
from orchestrator.config.sources import CommonCrawlSource, CrawlSource, PathSource, SourceConfig
from orchestrator.corpus.document import Document
from orchestrator.corpus.pieces import Piece
from orchestrator.corpus.steps import source_names
from orchestrator.steps.step import Result

_BATCH = 256
_WEB_FILE = re.compile(r"\.(warc|wet|arc|x?html?)(\.\w+)?$", re.IGNORECASE)


class Extract(NamedTuple):
    name: str
    fields: list[str]
    web: bool
    """Stands in for the column `web` in shards that were stored without it."""

    @classmethod
    def of(cls, corpus: CorpusConfig, index: int, result: Result) -> Extract:
        source = corpus.sources[index]
        fields = source.keep_fields if isinstance(source, PathSource) else []
        return cls(source_names(corpus)[index], fields, _holds_web_pages(source, result))

    def batches(self, piece: Piece) -> Iterator[list[Document]]:
        table = piece.read()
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


def _holds_web_pages(source: SourceConfig, result: Result) -> bool:
    if not isinstance(source, PathSource):
        return isinstance(source, CrawlSource | CommonCrawlSource)
    files = (file["url"] for file in result.manifest.get("inputs", ()))
    return source.format in ("warc", "arc", "html") or any(map(_WEB_FILE.search, files))
