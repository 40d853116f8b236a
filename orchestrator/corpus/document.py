"""A document on its way through the filters, and the outcome of a rule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.config.languages import UNKNOWN
from orchestrator.corpus.profiles import NEUTRAL, PROFILES, Profile
from orchestrator.corpus.words import Words, split_words


class Label(NamedTuple):
    language: str
    score: float


UNIDENTIFIED = Label(UNKNOWN, 0.0)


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


@dataclass(slots=True)
class Document:
    id: str
    """Its source's own id, if it has one, so two documents may have the same."""
    text: str
    """A filter may assign to it."""
    url: str | None = None
    source: str = ""
    label: Label | None = None
    """None until a filter asks for the language, so that it is identified on the text as edited so far."""
    line_labels: dict[str, Label] | None = None
    """By the text of the line, so that they survive the removal of other lines."""
    annotations: list[str] = field(default_factory=list)
    quality_score: float | None = None
    row: int = 0
    """Its place in its shard, which does not change when other documents go."""
    fields: dict[str, str | None] = field(default_factory=dict)
    """Its source's `keep_fields`."""
    web: bool = False
    """Whether it was taken from a web page. Known only while it is filtered."""
    identify: Callable[[str], Label] = field(default=lambda text: UNIDENTIFIED, repr=False, compare=False)
    _split: tuple[str, Words] | None = field(default=None, repr=False, compare=False)

    def identified(self) -> Label:
        if self.label is None:
            self.label = self.identify(self.text)
        return self.label

    @property
    def language(self) -> str:
        return self.identified().language

    @property
    def profile(self) -> Profile:
        return PROFILES.get(self.language, NEUTRAL)

    @property
    def words(self) -> Words:
        if self._split is None or self._split[0] != self.text:
            self._split = (self.text, split_words(self.text))
        return self._split[1]

    def forget_words(self) -> None:
        self._split = None
