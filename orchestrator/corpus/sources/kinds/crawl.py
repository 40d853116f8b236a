"""Pages from our own crawler. The crawl is a step by itself, so that nothing after it can cause another."""

from __future__ import annotations

from orchestrator.config.corpus import CrawlSource
from orchestrator.corpus.sources.kinds.base import Kind
from orchestrator.steps.step import Step
from orchestrator.store.inputs import InputFile, find_files


class Crawl(Kind[CrawlSource]):
    def needs(self) -> tuple[Step, ...]:
        crawl = Step(
            name=f"crawl-{self.index}",
            stage="corpus",
            kind="crawl",
            version=1,
            settings=self.source.crawl.identity("corpus.sources.crawl"),
            build="orchestrator.corpus.sources.crawler.rounds:build",
            find_inputs=self._find_links,
            argument=self.index,
            config_key=self.key(),
        )
        return (crawl,)

    def _find_links(self) -> list[InputFile]:
        links = self.source.crawl.links
        return find_files(links, self.key("crawl.links")) if links else []
