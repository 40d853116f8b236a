"""The entries of `corpus.sources`."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from orchestrator.config.section import How, Section


class Source(Section):
    """What every kind of source has."""

    weight: Annotated[float, How, Field(gt=0)] = 1.0
    """How many times training sees this source in an epoch. It affects nothing before training."""
