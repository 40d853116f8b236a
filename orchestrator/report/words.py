"""A study's figures in words, for the terminal and the page."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any


def effect_name(effect: Mapping[str, Any]) -> str:
    changes = zip(effect["factors"], effect["levels"], effect["against"], strict=True)
    return " × ".join(f"{factor} {level} against {first}" for factor, level, first in changes)


def interval(estimate: Mapping[str, Any], signed: bool = False) -> str:
    """With enough digits to tell the ends apart."""
    width = 0 if estimate["low"] is None else estimate["high"] - estimate["low"]
    style = f"{'+' * signed}.{min(max(3, 1 - math.floor(math.log10(width))), 8) if width else 3}f"
    ends = "" if estimate["low"] is None else f" ({estimate['low']:{style}} to {estimate['high']:{style}})"
    return f"{estimate['mean']:{style}}{ends}"
