"""The built-in filters, and `Check`, in which a filter reports what one of its rules found.

These modules are imported with the config, so they import NumPy and the compiled `words` late. Published rules have
their published thresholds, and `null` turns a rule off.
"""

from __future__ import annotations

from typing import Annotated, NamedTuple

from pydantic import Field

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0)]
Ratio = Annotated[float, Field(ge=0)]


class Check(NamedTuple):
    """What a rule found. `rule` is the name of its setting, where it has one."""

    rule: str
    passed: bool
    value: float | str | None = None
    threshold: float | str | None = None


def at_least(rule: str, value: float, threshold: float | None) -> Check:
    return Check(rule, threshold is None or value >= threshold, value, threshold)


def at_most(rule: str, value: float, threshold: float | None) -> Check:
    return Check(rule, threshold is None or value <= threshold, value, threshold)
