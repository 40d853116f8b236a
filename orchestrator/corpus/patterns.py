"""Patterns that several filters share. Each starts only at a boundary and is bounded, so none takes quadratic time."""

from __future__ import annotations

import re

from orchestrator.corpus.characters import UNSPACED_RANGES

# Chinese and Thai put no space before an address, so their letters cannot be part of one.
_ALPHANUMERIC = rf"[^\W{UNSPACED_RANGES}]"
_LOCAL = rf"(?:{_ALPHANUMERIC}|[.%+-])"

URL = re.compile(r"(?:https?://|\bwww\.)[^\s<>\"]*[^\s<>\".,;:!?)\]،]", re.IGNORECASE)
EMAIL = re.compile(rf"(?<!{_LOCAL}){_LOCAL}{{1,64}}+@(?:(?:{_ALPHANUMERIC}|-){{1,63}}+\.){{1,8}}[A-Za-z]{{2,24}}")
MENTION = re.compile(r"(?<![\w@])@\w{1,50}")
