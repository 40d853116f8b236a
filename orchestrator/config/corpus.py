"""The `corpus` section."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from orchestrator.config.section import How, Location, Section
from orchestrator.config.sources import Source


class CorpusConfig(Section):
    from_: Annotated[Location | None, How, Field(alias="from")] = None
    """The URL of a finished corpus, to use in place of building one."""
    sources: list[Source] = []
    """Where the text comes from."""
    workers: Annotated[int | None, How, Field(ge=1)] = None
    """The number of Ray actors. By default, one for each CPU of the cluster."""
