"""Common Crawl. A published crawl never changes, so its name identifies it and planning needs no network."""

from __future__ import annotations

from orchestrator.config.corpus import MULTILINGUAL, UNKNOWN, CommonCrawlSource, embedded_languages
from orchestrator.corpus.sources.kinds.base import Kind
from orchestrator.corpus.sources.records import Tally
from orchestrator.errors import InputError
from orchestrator.steps.job import Job
from orchestrator.steps.step import Step


class CommonCrawl(Kind[CommonCrawlSource]):
    def languages(self) -> list[str]:
        """The languages to select by label. None if one is unknown to CLD2, which made the labels."""
        assert self.config.corpus
        wanted = set(self.config.corpus.languages)
        labelled = wanted and wanted <= set(embedded_languages().values()) - {UNKNOWN, MULTILINGUAL}
        return sorted(wanted) if labelled else []

    def needs(self) -> tuple[Step, ...]:
        settings = self.source.identity("corpus.sources", without=("sample", "max_bytes"))
        download = Step(
            name=f"commoncrawl-{self.index}",
            stage="corpus",
            kind="commoncrawl",
            version=1,
            settings=settings | {"corpus.languages": self.languages()},
            build="orchestrator.corpus.sources.commoncrawl_download:build",
            argument=self.index,
            check=self._check,
        )
        return (download,)

    def dropped_earlier(self, job: Job) -> Tally:
        (download,) = job.needs.values()
        return Tally.from_json([0, download.summary["dropped"], download.summary["examples"]])

    def _check(self) -> None:
        if self.source.use_index and not self.languages():
            raise InputError("needs `corpus.languages`, with only languages that CLD2 knows", self.key("use_index"))
