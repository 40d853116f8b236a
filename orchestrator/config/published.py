"""The `published` section, in which a recipe says what it follows."""

from __future__ import annotations

from orchestrator.config.section import Section


class PublishedConfig(Section):
    title: str
    """The published model's name."""
    citation: str
    """Its paper and its code."""
    data: str = ""
    """The text that it was trained on."""
    parameters: int | None = None
    """Its number of parameters, at the recipe's size."""
    scores: dict[str, float] = {}
    """What its authors report, in percent unless the name says otherwise."""
    unconfirmed: list[str] = []
    """The recipe's values that could not be checked in the authors' paper or code."""
    differences: list[str] = []
    """Where the recipe knowingly departs from them."""
