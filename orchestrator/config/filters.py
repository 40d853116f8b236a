"""The entries of `corpus.filters`. A filter named here is the `apply` of `orchestrator/corpus/filters/<name>.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import Field

from orchestrator.config.choice import Choice
from orchestrator.config.languages import Language
from orchestrator.config.quality import C4Quality, FinewebQuality, GopherQuality, GopherRepetition
from orchestrator.config.section import Section


class Preset(Section):
    """A published series of filters, which are its fields. Each takes settings, or `null` to leave it out."""


class GopherPreset(Preset):
    gopher_repetition: GopherRepetition | None = Field(default={})
    """Drops repetitive text."""
    gopher_quality: GopherQuality | None = Field(default={})
    """Drops text that is not prose."""


class C4Preset(Preset):
    c4_quality: C4Quality | None = Field(default={})
    """Keeps the lines that are sentences."""


class C4InFineweb(C4Quality):
    sentence_lines_only: bool = False
    """Removes lines that do not end as a sentence does. FineWeb keeps them."""


class FinewebPreset(GopherPreset):
    c4_quality: C4InFineweb | None = Field(default={})
    """Removes boilerplate lines."""
    fineweb_quality: FinewebQuality | None = Field(default={})
    """Drops lists and pages with repeated lines."""


class Filter(Choice):
    fineweb: FinewebPreset | None = None
    """Preset: Gopher's, C4's and FineWeb's own rules, as FineWeb ran them."""
    gopher: GopherPreset | None = None
    """Preset: the repetition and quality rules of Gopher's MassiveWeb."""
    c4: C4Preset | None = None
    """Preset: C4's rules for lines and pages."""
    language: Language | None = None
    """Keeps the documents in `corpus.languages`. It runs first unless a language filter is listed."""
    gopher_repetition: GopherRepetition | None = None
    """Drops text with many repeated lines, paragraphs or phrases."""
    gopher_quality: GopherQuality | None = None
    """Drops text that is too short, too long, or unlike prose."""
    c4_quality: C4Quality | None = None
    """Removes lines that are not sentences, and drops code and placeholder text."""
    fineweb_quality: FinewebQuality | None = None
    """Drops lists and pages with repeated lines."""


class ListedFilter(NamedTuple):
    name: str
    settings: Section
    key: str
    """Where the config sets it."""


def single_filters(entries: Sequence[Filter]) -> list[ListedFilter]:
    """The filters that run, in order, with presets spelled out."""
    filters = list(_spell_out(entries))
    if not any(isinstance(listed.settings, Language) for listed in filters):
        filters.insert(0, ListedFilter("language", Language(), "corpus.languages"))
    return filters


def _spell_out(entries: Sequence[Filter]) -> Iterator[ListedFilter]:
    for index, entry in enumerate(entries):
        key = f"corpus.filters.{index}.{entry.name}"
        if isinstance(entry.settings, Preset):
            yield from (ListedFilter(name, member, f"{key}.{name}") for name, member in entry.settings if member)
        else:
            yield ListedFilter(entry.name, entry.settings, key)
