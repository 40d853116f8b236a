"""The entries of `corpus.filters`. A filter named here is the `apply` of `orchestrator/corpus/filters/<name>.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from orchestrator.config.edits import (
    Blocklist,
    Files,
    FixUnicode,
    MaskPersonalData,
    NoSettings,
    PythonFilter,
    QualityClassifier,
)
from orchestrator.config.languages import DocumentLanguage, Language, LanguageByLine, LinesInLanguage
from orchestrator.config.quality import (
    C4Quality,
    CharacterRatios,
    FinewebQuality,
    GopherQuality,
    GopherRepetition,
    Junk,
    LongLines,
)
from orchestrator.config.section import Choice, Section


class Annotations(Section):
    drop: list[Literal["tiny", "short_sentences", "header", "footer", "noisy", "adult"]] = []
    """Drops documents with any of these annotations. One that is both `tiny` and `noisy` is always dropped."""
    adult_lists: Files = []
    """Lists of domains and addresses, such as UT1's, whose pages are annotated `adult`."""


class Preset(Section):
    """A published series of filters, which are its fields. Each takes settings, or `null` to leave it out."""


class GopherPreset(Preset):
    gopher_repetition: GopherRepetition | None = GopherRepetition.model_construct()
    """Drops repetitive text."""
    gopher_quality: GopherQuality | None = GopherQuality.model_construct()
    """Drops text that is not prose."""


class C4Preset(Preset):
    c4_quality: C4Quality | None = C4Quality.model_construct()
    """Keeps the lines that are sentences."""
    word_blocklist: Blocklist | None = None
    """Drops pages with offensive words, once it is given a list of them."""


class C4InFineweb(C4Quality):
    sentence_lines_only: bool = False
    """Removes lines that do not end as a sentence does. FineWeb keeps them."""


class FinewebPreset(GopherPreset):
    c4_quality: C4InFineweb | None = C4InFineweb.model_construct()
    """Removes boilerplate lines."""
    fineweb_quality: FinewebQuality | None = FinewebQuality.model_construct()
    """Drops lists and pages with repeated lines."""


class OscarPreset(Preset):
    long_lines: LongLines | None = LongLines.model_construct()
    """Trims menus and footers."""
    language_by_line: LanguageByLine | None = LanguageByLine.model_construct()
    """Finds the language from those of the lines."""
    annotations: Annotations | None = Annotations.model_construct()
    """Adds quality warnings."""


class Oscar2019Preset(Preset):
    lines_in_language: LinesInLanguage | None = LinesInLanguage.model_construct()
    """Keeps the long lines whose language is certain."""


class FinbertPreset(Preset):
    character_ratios: CharacterRatios | None = CharacterRatios.model_construct()
    """Drops text with too many capitals, digits, marks or foreign letters."""


class Auto(Section):
    fineweb: FinewebPreset | None = FinewebPreset.model_construct()
    """For web pages: documents from HTML, WARC, WET and ARC files, and from crawls."""
    junk: Junk | None = Junk.model_construct()
    """For all other text."""


class Filter(Choice):
    auto: Auto | None = None
    """The default: `fineweb` for web pages, and `junk` for all other text."""
    fineweb: FinewebPreset | None = None
    """Preset: Gopher's, C4's and FineWeb's own rules, as FineWeb ran them."""
    gopher: GopherPreset | None = None
    """Preset: the repetition and quality rules of Gopher's MassiveWeb."""
    c4: C4Preset | None = None
    """Preset: C4's rules for lines and pages."""
    oscar: OscarPreset | None = None
    """Preset: the documents of OSCAR 22.01 and 23.01, with annotations and multilingual documents."""
    oscar2019: Oscar2019Preset | None = None
    """Preset: the lines of OSCAR 2019."""
    finbert: FinbertPreset | None = None
    """Preset: the document rules of the Finnish BERT."""
    language: DocumentLanguage | None = None
    """Keeps the documents in `corpus.languages`. It runs first unless this or one of the next two is listed."""
    language_by_line: LanguageByLine | None = None
    """The same, but a document's language is that of most of its bytes, or `mul` if several share them."""
    lines_in_language: LinesInLanguage | None = None
    """Keeps only the long lines that are in `corpus.languages`."""
    junk: Junk | None = None
    """Drops what is no text in any genre: bare symbols, undecodable bytes, and one thing repeated over and over."""
    gopher_repetition: GopherRepetition | None = None
    """Drops text with many repeated lines, paragraphs or phrases."""
    gopher_quality: GopherQuality | None = None
    """Drops text that is too short, too long, or unlike prose."""
    c4_quality: C4Quality | None = None
    """Removes lines that are not sentences, and drops code and placeholder text."""
    fineweb_quality: FinewebQuality | None = None
    """Drops lists and pages with repeated lines."""
    character_ratios: CharacterRatios | None = None
    """Drops text with too many capitals, digits, marks or foreign letters."""
    long_lines: LongLines | None = None
    """Trims short lines from both ends, and drops text that is mostly short lines."""
    annotations: Annotations | None = None
    """Stores OSCAR's quality warnings in the `annotations` column."""
    url_blocklist: Blocklist | None = None
    """Drops pages from listed domains, their subdomains and listed addresses."""
    word_blocklist: Blocklist | None = None
    """Drops text that holds a listed word or phrase."""
    quality_classifier: QualityClassifier | None = None
    """Keeps text that resembles a trusted corpus, as GPT-3's filter did."""
    mask_personal_data: MaskPersonalData | None = None
    """Replaces e-mail addresses, phone numbers, IP addresses, and bank account and card numbers."""
    fix_unicode: FixUnicode | None = None
    """Repairs text that was decoded wrongly, and removes control characters."""
    normalize_tweets: NoSettings | None = None
    """Lower-cases and puts tags for addresses, users, numbers and hashtags, as AlBERTo did."""
    normalize_arabic: NoSettings | None = None
    """Strips diacritics and tatweel, and puts placeholders for addresses and users, as AraBERT did."""
    python: PythonFilter | None = None
    """Calls a function of your own: `{python: "my_filters:keep"}`."""


class ListedFilter(NamedTuple):
    name: str
    settings: Section
    key: str
    """Where the config sets it."""


def single_filters(entries: Sequence[Filter], key: str, *, web: bool) -> list[ListedFilter]:
    """The filters that run on a web page, or on other text, in order and with presets spelled out."""
    filters = [
        listed
        for index, entry in enumerate(entries)
        for listed in _spell_out(ListedFilter(entry.name, entry.settings, f"{key}.{index}.{entry.name}"), web)
    ]
    if not any(isinstance(listed.settings, Language) for listed in filters):
        filters.insert(0, ListedFilter("language", DocumentLanguage(), "corpus.languages"))
    # The published presets were all run behind a threshold on the language's score.
    lenient = not web and not any(isinstance(entry.settings, Preset) for entry in entries)
    return [listed._replace(settings=_settled(listed.settings, lenient)) for listed in filters]


def _spell_out(listed: ListedFilter, web: bool) -> Iterator[ListedFilter]:
    if not isinstance(listed.settings, Auto | Preset):
        yield listed
        return
    for name, member in listed.settings:
        if member and (isinstance(listed.settings, Preset) or web == (name == "fineweb")):
            yield from _spell_out(ListedFilter(name, member, f"{listed.key}.{name}"), web)


def _settled(settings: Section, lenient: bool) -> Section:
    if not isinstance(settings, DocumentLanguage) or settings.keep_unsure is not None:
        return settings
    has_threshold = bool(settings.min_score_of) or settings.min_score != Language().min_score
    return settings.model_copy(update={"keep_unsure": lenient and not has_threshold})
