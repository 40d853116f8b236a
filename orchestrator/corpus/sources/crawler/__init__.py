"""The `crawl` source: a polite crawler that works in rounds.

Hosts are hashed to partitions. In a round, one task for each partition loads its frontier from the store, fetches for
some seconds, and leaves a WARC file, its new frontier, and the links that it found for the other partitions.
"""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from orchestrator.config.corpus import SourceContext, as_list
from orchestrator.config.section import How, Location, Section
from orchestrator.corpus.sources import FileSource
from orchestrator.steps.step import Step
from orchestrator.store.inputs import find_files


def _check_seed(seed: str) -> str:
    parts = urlsplit(seed.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{seed!r:.80} should be a whole web address, such as https://example.org/")
    if "@" in parts.netloc:
        raise ValueError("has a user name or password, and the crawler does not log in")
    return seed.strip()


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r:.80} is not a regular expression: {error}") from None
    return pattern


def _check_agent(agent: str) -> str:
    if not re.fullmatch(r"[A-Za-z_-]+([/ ][ -~]*)?", agent):
        raise ValueError("should be ASCII and start with a name of letters, as in 'mybot/1.0 (+https://example.org/)'")
    return agent


class CrawlSettings(Section):
    seeds: Annotated[list[Annotated[str, AfterValidator(_check_seed)]], BeforeValidator(as_list)] = []
    """The pages or sitemaps to start from."""
    links: Annotated[Location | None, How] = None
    """A file, folder or glob that lists pages to fetch, whose own links are not followed. It has the fields `url` and
    `score` in CSV or JSON Lines, or is plain text with a URL and perhaps a score on each line.
    """
    min_score: float | None = None
    """The lowest score at which an entry of `links` is fetched. WebText asked for a Reddit karma of 3."""
    scope: Literal["host", "subdomains", "prefix", "any"] = "host"
    """Where links may lead: to the seeds' hosts, to their subdomains too, to the seeds' folders only, or anywhere."""
    exclude: Annotated[list[Annotated[str, AfterValidator(_check_pattern)]], BeforeValidator(as_list)] = []
    """Regular expressions. A URL in which one of them is found is not fetched."""
    max_depth: Annotated[int | None, Field(ge=0)] = None
    """How many links a page may be away from a seed. By default, any number."""
    max_pages: Annotated[int, Field(ge=1)] = 10_000
    """The crawl ends when it has stored this many pages."""
    max_pages_per_host: Annotated[int | None, Field(ge=1)] = None
    """The most pages to store of any one host."""
    max_seconds: Annotated[float | None, Field(gt=0)] = None
    """The crawl ends after this much time, and keeps what it has."""
    delay: Annotated[float | None, How, Field(ge=0)] = None
    """The seconds between a host's answer and the next request to it, unless its robots.txt asks for more. By default
    1, and 0 for a loopback address.
    """
    user_agent: Annotated[str, AfterValidator(_check_agent)] | None = None
    """How the crawler names itself. Its first word is the name that robots.txt can address: by default `orchestrator`.
    """
    allow_private: bool = False
    """Also fetches from loopback, private and other addresses that are not on the public internet."""
    snapshot: str | None = None
    """Any label, such as a date. A finished crawl is kept for ever, so change this to crawl the same sites again."""

    @model_validator(mode="after")
    def _check_starts(self) -> Self:
        if not self.seeds and not self.links:
            raise ValueError("needs `seeds` or `links`")
        if self.min_score is not None and not self.links:
            raise ValueError("has `min_score`, which has no effect without `links`")
        return self


class CrawlSource(FileSource):
    """Pages that our own crawler fetches."""

    crawl: CrawlSettings
    """Where to start, and how far to go."""

    @classmethod
    def origin(cls, settings: dict[str, Any]) -> Any:
        return settings["crawl"].get("seeds")

    def holds_web_pages(self, urls: list[str]) -> bool:
        return True

    def needs(self, context: SourceContext) -> tuple[Step, ...]:
        """The crawl is a step by itself, so that no change after it can cause another."""
        links = self.crawl.links
        crawl = Step(
            name=f"crawl-{context.index}",
            stage="corpus",
            kind="crawl",
            version=1,
            settings=self.crawl.identity("corpus.sources.crawl"),
            build="orchestrator.corpus.sources.crawler.rounds:build",
            find_inputs=lambda: find_files(links, context.key("crawl.links")) if links else [],
            argument=context.index,
            config_key=context.key(),
        )
        return (crawl,)
