"""The `corpus` section."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from orchestrator.config.section import How, Location, Section
from orchestrator.config.sources import Source


class CorpusConfig(Section):
    from_: Annotated[Location | None, How, Field(alias="from")] = None
    """The URL of a finished corpus, to use in place of building one."""
    sources: list[Source] = []
    """Where the text comes from."""
    extractor: Literal["precise", "fast"] = "precise"
    """How the main text is taken from a web page: with trafilatura, or about ten times faster with resiliparse."""
    max_damaged_share: Annotated[float, How, Field(ge=0, le=1)] = 0.05
    """A damaged record is counted and skipped. Above this share of a source's records, the run stops."""
    workers: Annotated[int | None, How, Field(ge=1)] = None
    """The number of Ray actors. By default, one for each CPU of the cluster."""
