"""The kinds of source. Importing one must stay cheap, because planning a run does so."""

from __future__ import annotations

from orchestrator.config.corpus import CommonCrawlSource, CrawlSource, DocstringsSource, PathSource, SourceConfig
from orchestrator.config.schema import Config
from orchestrator.corpus.sources.kinds.base import Kind
from orchestrator.corpus.sources.kinds.commoncrawl import CommonCrawl
from orchestrator.corpus.sources.kinds.crawl import Crawl
from orchestrator.corpus.sources.kinds.docstrings import Docstrings
from orchestrator.corpus.sources.kinds.path import Path

KINDS: dict[type[SourceConfig], type[Kind]] = {
    PathSource: Path,
    DocstringsSource: Docstrings,
    CrawlSource: Crawl,
    CommonCrawlSource: CommonCrawl,
}


def kind_of(config: Config, index: int) -> Kind:
    assert config.corpus
    source = config.corpus.sources[index]
    return KINDS[type(source)](config, index, source)
