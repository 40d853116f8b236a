"""The presets: published series of filters, and `auto`, which is the default."""

from __future__ import annotations

from collections.abc import Iterator

from orchestrator.config.corpus import Filter, ListedFilter
from orchestrator.corpus.filters.blocklists import WordBlocklist
from orchestrator.corpus.filters.language import LanguageByLine, LinesInLanguage
from orchestrator.corpus.filters.quality import (
    Annotations,
    C4Quality,
    CharacterRatios,
    FinewebQuality,
    GopherQuality,
    GopherRepetition,
    Junk,
    Keywords,
    LongLines,
)


class Preset(Filter):
    """A series of filters, which are its fields. Each takes settings, or `null` to leave it out."""

    is_published = True

    def expand(self, name: str, key: str, web: bool) -> Iterator[ListedFilter]:
        for field, member in self:
            if isinstance(member, Filter):
                yield from member.expand(field, f"{key}.{field}", web)


class GopherPreset(Preset):
    """Preset: the repetition and quality rules of Gopher's MassiveWeb."""

    gopher_repetition: GopherRepetition | None = GopherRepetition.model_construct()
    """Drops repetitive text."""
    gopher_quality: GopherQuality | None = GopherQuality.model_construct()
    """Drops text that is not prose."""


class C4Preset(Preset):
    """Preset: C4's rules for lines and pages."""

    c4_quality: C4Quality | None = C4Quality.model_construct()
    """Keeps the lines that are sentences."""
    word_blocklist: WordBlocklist | None = None
    """Drops pages with offensive words, once it is given a list of them."""


class C4InFineweb(C4Quality):
    sentence_lines_only: bool = False
    """Removes lines that do not end as a sentence does. FineWeb keeps them."""


class FinewebPreset(GopherPreset):
    """Preset: Gopher's, C4's and FineWeb's own rules, as FineWeb ran them."""

    c4_quality: C4InFineweb | None = C4InFineweb.model_construct()
    """Removes boilerplate lines."""
    fineweb_quality: FinewebQuality | None = FinewebQuality.model_construct()
    """Drops lists and pages with repeated lines."""
    keywords: Keywords | None = Keywords.model_construct()
    """Ours, for languages whose profile is derived: drops lists of keywords."""


class OscarPreset(Preset):
    """Preset: the documents of OSCAR 22.01 and 23.01, with annotations and multilingual documents."""

    long_lines: LongLines | None = LongLines.model_construct()
    """Trims menus and footers."""
    language_by_line: LanguageByLine | None = LanguageByLine.model_construct()
    """Finds the language from those of the lines."""
    annotations: Annotations | None = Annotations.model_construct()
    """Adds quality warnings."""


class Oscar2019Preset(Preset):
    """Preset: the lines of OSCAR 2019."""

    lines_in_language: LinesInLanguage | None = LinesInLanguage.model_construct()
    """Keeps the long lines whose language is certain."""


class FinbertPreset(Preset):
    """Preset: the document rules of the Finnish BERT."""

    character_ratios: CharacterRatios | None = CharacterRatios.model_construct()
    """Drops text with too many capitals, digits, marks or foreign letters."""


class AutoPreset(Filter):
    """The default: `fineweb` for web pages, and `junk` for all other text."""

    fineweb: FinewebPreset | None = FinewebPreset.model_construct()
    """For web pages: documents from HTML, WARC, WET and ARC files, and from crawls."""
    junk: Junk | None = Junk.model_construct()
    """For all other text."""

    def expand(self, name: str, key: str, web: bool) -> Iterator[ListedFilter]:
        field = "fineweb" if web else "junk"
        if member := getattr(self, field):
            yield from member.expand(field, f"{key}.{field}", web)
