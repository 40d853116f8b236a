"""The `corpus` section, with the base classes of the sources and filters that it lists."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, Self, cast
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    JsonValue,
    SerializeAsAny,
    ValidationInfo,
    model_validator,
)

from orchestrator.config.section import AddedLater, Choice, How, Location, Section
from orchestrator.errors import did_you_mean

UNKNOWN = "und"
MULTILINGUAL = "mul"

# Withdrawn codes that identifiers still use, and varieties that CLD2 files under their language.
_STANDARD = {"iw": "he", "jw": "jv", "in": "id", "ji": "yi", "nb": "no", "fil": "tl", "zh-Hant": "zh"}


def standard_code(code: str) -> str:
    return _STANDARD.get(code, code)


def _read_code(value: Any) -> Any:
    # YAML 1.1 reads a bare `no` as false.
    return "no" if value is False else standard_code(value) if isinstance(value, str) else value


LanguageCode = Annotated[str, BeforeValidator(_read_code)]


def embedded_languages() -> dict[str, str]:
    """The codes that CLD2 can give, by the language's English name in lower case."""
    import pycld2

    names = set(pycld2.DETECTED_LANGUAGES)
    codes = {name.lower(): standard_code(code) for name, code in pycld2.LANGUAGES if name in names and code[:2] != "xx"}
    return codes | {"unknown": UNKNOWN, "multilingual": MULTILINGUAL}


def iso_code(code: str) -> str | None:
    """The shortest ISO 639 code for a language tag such as `nld` or `pt-BR`, or None if it is no valid tag."""
    import langcodes

    if not langcodes.tag_is_valid(code):
        return None
    return standard_code(langcodes.Language.get(code).prefer_macrolanguage().language or code)


class Language(Section):
    min_score: Share = 0.65
    """The lowest score at which a document counts as one of `corpus.languages`."""
    min_score_of: dict[LanguageCode, Share] = {}
    """Other thresholds for single languages, such as `{af: 0.4}`."""


class DocumentLanguage(Language):
    keep_unsure: bool | None = None
    """Keeps short and mixed texts unless they are clearly in another language. By default it does so for all but web
    pages, unless a threshold is set here or a published preset is listed.
    """
    label_lines: bool = False
    """Also stores the language and score of each line."""


class LanguageByLine(Language):
    min_score: Share = 0.6
    """The lowest confidence of a document: the mean score of its language's lines, over all its bytes."""
    min_line_score: Share = 0.8
    """A line with a lower score stays in the text, unidentified."""


class LinesInLanguage(Language):
    min_score: Share = 0.8
    """The lowest score at which a line is kept."""
    long_line_length: Count = 100
    """Lines of up to this many characters are removed."""


def _name_hub_model(value: Any) -> Any:
    is_name = isinstance(value, str) and re.fullmatch(r"\w[\w-]*/\w[\w.-]*(?<!\.bin)(?<!\.ftz)", value)
    if is_name and not os.path.exists(os.path.join(getattr(value, "base", ""), value.split("/")[0])):
        return f"hf://{value}/model.bin"
    return value


LanguageModel = Annotated[Location, BeforeValidator(_name_hub_model)]


Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0)]
Ratio = Annotated[float, Field(ge=0)]


class Junk(Section):
    min_content: Share | None = 0.1
    """The share of characters, white space aside, that are letters, digits or emoji."""
    max_unreadable: Share | None = 0.3
    """The share that are control characters, private-use characters or the replacement character U+FFFD."""
    max_repeated: Share | None = 0.9
    """The share that repeat the character before them, or that are in runs of ten words that came earlier."""


class GopherRepetition(Section):
    max_repeated_paragraphs: Share | None = 0.3
    """The share of paragraphs that repeat an earlier one."""
    max_repeated_paragraph_characters: Share | None = 0.2
    """The share of characters in those paragraphs."""
    max_repeated_lines: Share | None = 0.3
    """The share of lines that repeat an earlier one."""
    max_repeated_line_characters: Share | None = 0.2
    """The share of characters in those lines."""
    max_top_ngram: dict[Annotated[int, Field(ge=1, le=100)], Share] = {2: 0.2, 3: 0.18, 4: 0.16}
    """For each n, the share of characters that the commonest run of n words covers."""
    max_repeated_ngrams: dict[Annotated[int, Field(ge=1, le=100)], Share] = {
        5: 0.15,
        6: 0.14,
        7: 0.13,
        8: 0.12,
        9: 0.11,
        10: 0.1,
    }
    """For each n, the share of characters in runs of n words that repeat an earlier run."""


class GopherQuality(Section):
    min_words: Count | None = 50
    """The fewest words, not counting punctuation."""
    max_words: Count | None = 100_000
    """The most words."""
    min_word_length: Ratio | None = 3
    """The lowest mean word length in English. A language's profile scales it."""
    max_word_length: Ratio | None = 10
    """The highest mean word length in English. A language's profile scales it."""
    max_hashes: Ratio | None = 0.1
    """Hash signs for each word."""
    max_ellipses: Ratio | None = 0.1
    """Ellipses for each word."""
    max_bullet_lines: Share | None = 0.9
    """The share of lines that start with a bullet or a dash."""
    max_ellipsis_lines: Share | None = 0.3
    """The share of lines that end in an ellipsis."""
    min_alphabetic_words: Share | None = 0.8
    """The share of words that hold a letter. In English, punctuation marks count as words, as in FineWeb."""
    min_stop_words: Count | None = 2
    """How many different stop words must occur, in a language whose profile lists them."""


class C4Quality(Section):
    sentence_lines_only: bool = True
    """Removes lines that do not end as a sentence does."""
    min_line_words: Count = 3
    """Removes lines with fewer words."""
    max_word_length: Annotated[int, Field(ge=1)] = 1000
    """Removes lines that hold a longer word."""
    remove_lines_with: list[Annotated[str, Field(min_length=1)]] = [
        "terms of use",
        "privacy policy",
        "cookie policy",
        "uses cookies",
        "use of cookies",
        "use cookies",
    ]
    """Removes lines that hold one of these phrases, in any case. Lines that mention JavaScript always go."""
    drop_code: bool = True
    """Drops a document if a remaining line holds an opening brace."""
    min_sentences: Count | None = 5
    """The fewest sentences that must remain."""


class FinewebQuality(Section):
    min_sentence_lines: Share | None = 0.12
    """The share of lines that end in terminal punctuation."""
    max_short_lines: Share | None = 0.67
    """The share of lines that are short."""
    short_line_length: Count = 30
    """The most characters in a short line of English. A language's profile scales it."""
    max_repeated_line_characters: Share | None = 0.01
    """The share of characters in lines that repeat an earlier one."""
    max_newlines: Ratio | None = 0.3
    """Line breaks for each word."""


class CharacterRatios(Section):
    min_sentences: Count | None = 3
    """The fewest sentences."""
    max_sentences: Count | None = 1000
    """The most sentences."""
    max_upper_case: Share | None = 0.1
    """The share of characters that are capitals."""
    max_digits: Share | None = 0.05
    """The share of digits. A language's profile scales this limit and the next two."""
    max_punctuation: Share | None = 0.05
    """The share of punctuation marks."""
    max_foreign_letters: Share | None = 0.01
    """The share of letters outside the language's alphabet, where its profile gives one."""


class LongLines(Section):
    long_line_length: Count = 100
    """Lines of up to this many characters of English are trimmed from both ends. A language's profile scales it."""
    min_long_line_characters: Share | None = 0.6
    """The share of the remaining characters that must be in long lines."""


Files = Annotated[list[Location], BeforeValidator(lambda value: [value] if isinstance(value, str) else value), How]
"""One path, folder, glob or URL, or a list of them. The corpus step identifies them by their content."""


class NoSettings(Section):
    pass


class Blocklist(Section):
    lists: Files
    """Text files with one entry on each line, where `#` starts a comment."""


class MaskPersonalData(Section):
    email: str | None = "<email>"
    """What stands in for an e-mail address. `null` leaves them."""
    phone: str | None = "<phone>"
    """What stands in for a phone number."""
    ip: str | None = "<ip>"
    """What stands in for a public IP address."""
    iban: str | None = "<iban>"
    """What stands in for an international bank account number with a valid checksum."""
    card: str | None = "<card>"
    """What stands in for a payment card's number with a valid checksum."""


class FixUnicode(Section):
    normal_form: Literal["NFC", "NFKC"] | None = "NFC"
    """The Unicode normal form of the result."""


class QualityClassifier(Section):
    trusted: Files
    """Good text: a finished corpus, or files that a `path` source reads."""
    text_field: Annotated[str, Field(min_length=1)] = "text"
    """The field or column of those files that holds the text."""
    pareto: Annotated[float, Field(gt=0)] | None = 9
    """A document with score s is kept with chance (2 - s) to the power of minus this. `null` only stores the score."""
    min_score: Share | None = None
    """A plain threshold on the score."""


class PythonFilter(Section):
    function: str
    """`module:name`. It takes a document, and returns True to keep it, or False or a reason to drop it."""
    arguments: dict[str, JsonValue] = {}
    """Keyword arguments for the function."""
    file: Annotated[Location | None, How] = None
    """The module's source. By default, found beside the config, in the working directory or among those installed."""

    @model_validator(mode="before")
    @classmethod
    def _find_file(cls, data: Any) -> Any:
        data = {"function": data} if isinstance(data, str) else data
        function = data.get("function") if isinstance(data, dict) else None
        if not isinstance(function, str):
            return data
        if not re.fullmatch(r"\w+(\.\w+)*:\w+", function):
            raise ValueError(f"{function!r:.60} should be an import path such as my_filters:keep")
        return data | {"file": data.get("file") or _source_of(function.split(":")[0], getattr(function, "base", ""))}


def _source_of(module: str, base: str) -> str:
    stem = module.replace(".", "/")
    for folder in (base, "", *sys.path):
        for name in (f"{stem}.py", f"{stem}/__init__.py"):
            if os.path.isfile(path := os.path.join(folder, name)):
                return os.path.abspath(path)
    with suppress(ImportError, ValueError):  # An editable install is not on sys.path.
        if (spec := importlib.util.find_spec(module)) and spec.origin and spec.origin.endswith(".py"):
            return spec.origin
    raise ValueError(f"there is no {stem}.py beside the config, in the working directory or among installed modules")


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


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _check_seed(seed: str) -> str:
    parts = urlsplit(seed.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{seed!r:.80} should be a whole web address, such as https://example.org/")
    if "@" in parts.netloc:
        raise ValueError("has a user name or password, and the crawler does not log in")
    return seed.strip()


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r:.80} is not a regular expression: {error}") from None
    return pattern


def _check_agent(agent: str) -> str:
    if not re.fullmatch(r"[A-Za-z_-]+([/ ][ -~]*)?", agent):
        raise ValueError("should be ASCII and start with a name of letters, as in 'mybot/1.0 (+https://example.org/)'")
    return agent


class CrawlSettings(Section):
    seeds: Annotated[list[Annotated[str, AfterValidator(_check_seed)]], BeforeValidator(as_list)] = []
    """The pages or sitemaps to start from."""
    links: Annotated[Location | None, How] = None
    """A file, folder or glob that lists pages to fetch, whose own links are not followed. It has the fields `url` and
    `score` in CSV or JSON Lines, or is plain text with a URL and perhaps a score on each line.
    """
    min_score: float | None = None
    """The lowest score at which an entry of `links` is fetched. WebText asked for a Reddit karma of 3."""
    scope: Literal["host", "subdomains", "prefix", "any"] = "host"
    """Where links may lead: to the seeds' hosts, to their subdomains too, to the seeds' folders only, or anywhere."""
    exclude: Annotated[list[Annotated[str, AfterValidator(_check_pattern)]], BeforeValidator(as_list)] = []
    """Regular expressions. A URL in which one of them is found is not fetched."""
    max_depth: Annotated[int | None, Field(ge=0)] = None
    """How many links a page may be away from a seed. By default, any number."""
    max_pages: Annotated[int, Field(ge=1)] = 10_000
    """The crawl ends when it has stored this many pages."""
    max_pages_per_host: Annotated[int | None, Field(ge=1)] = None
    """The most pages to store of any one host."""
    max_seconds: Annotated[float | None, Field(gt=0)] = None
    """The crawl ends after this much time, and keeps what it has."""
    delay: Annotated[float | None, How, Field(ge=0)] = None
    """The seconds between a host's answer and the next request to it, unless its robots.txt asks for more. By default
    1, and 0 for a loopback address.
    """
    user_agent: Annotated[str, AfterValidator(_check_agent)] | None = None
    """How the crawler names itself. Its first word is the name that robots.txt can address: by default `orchestrator`.
    """
    allow_private: bool = False
    """Also fetches from loopback, private and other addresses that are not on the public internet."""
    snapshot: str | None = None
    """Any label, such as a date. A finished crawl is kept for ever, so change this to crawl the same sites again."""

    @model_validator(mode="after")
    def _check_starts(self) -> Self:
        if not self.seeds and not self.links:
            raise ValueError("needs `seeds` or `links`")
        if self.min_score is not None and not self.links:
            raise ValueError("has `min_score`, which has no effect without `links`")
        return self


OWN_COLUMNS = (
    *("id", "text", "url", "web", "source", "language", "language_score"),
    *("line_languages", "line_scores", "annotations", "quality_score"),
)
"""The columns that extraction and cleaning write."""


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"'{name}' is not a known character set; examples are utf-8, cp1250 and shift_jis") from None
    return name


def _check_kept(names: list[str]) -> list[str]:
    for name in names:
        if not name.strip():
            raise ValueError("has an empty name")
        if name.lower() in ("id", "text", "url"):
            raise ValueError(f"has '{name}', which the corpus has as a column already: leave it out")
        if name.lower() in OWN_COLUMNS:
            raise ValueError(f"has '{name}', but the corpus writes a column of that name itself: rename the field")
    return list(dict.fromkeys(names))


class SourceConfig(Section):
    """What every kind of source has."""

    name: Annotated[str | None, How, Field(min_length=1)] = None
    """What the corpus calls this source in its `source` column. By default, `source-<index>`."""
    weight: Annotated[float, How, Field(gt=0)] = 1.0
    """How many times training sees this source in an epoch. It affects nothing before training."""
    sample: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the records to use, drawn from the whole source with `data_seed`."""
    max_bytes: Annotated[ByteSize | None, Field(ge=1)] = None
    """Use only the first this much text, measured before cleaning: a number of bytes, or a size such as `10GB`."""
    filters: Annotated[list[Filter] | None, How] = None
    """The filters for this source, in place of `corpus.filters`. An empty list runs none."""


class PathSource(SourceConfig):
    """Files of text or web pages. A bare string in `corpus.sources` stands for `path`."""

    path: Location
    """A file, folder, glob or URL."""
    format: Literal["auto", "warc", "arc", "parquet", "arrow", "json", "jsonl", "wikipedia", "html", "csv", "text"] = (
        "auto"
    )
    """By default, found from each file's content. `warc` includes WET, and `csv` includes TSV. For a ZIP or tar
    archive, it is the format of the files inside.
    """
    text_field: Annotated[str, Field(min_length=1)] = "text"
    """The field or column that holds the text, in JSON and in tables. `meta.body` names a field inside another."""
    id_field: Annotated[str, Field(min_length=1)] | None = None
    """The field that becomes a document's `id`. By default, the one called `id`, if there is one."""
    keep_fields: Annotated[list[str], BeforeValidator(as_list), AfterValidator(_check_kept)] = []
    """Further fields to carry into the corpus, as columns of strings with the same names."""
    split: Literal["file", "blank_line", "line"] = "file"
    """What ends a document in plain text. With `file`, only a very long file is cut, at blank lines."""
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    """The character set of plain text, JSON and CSV. By default, it is detected."""
    allow_truncated: bool = False
    """Uses what is left of a file that is cut off, or too corrupt for its lost records to be counted."""


def _check_libraries(value: Any) -> Any:
    if value is True or (isinstance(value, list) and value and all(isinstance(name, str) for name in value)):
        return value
    raise ValueError("should be true, or a list of installed libraries such as [torch, numpy]")


class DocstringsSource(SourceConfig):
    """The long docstrings of installed Python libraries: real text that needs no download."""

    docstrings: Annotated[bool | list[str], BeforeValidator(_check_libraries)]
    """`true` for every installed library, or a list of distribution names."""


class CrawlSource(SourceConfig):
    """Pages that our own crawler fetches."""

    crawl: CrawlSettings
    """Where to start, and how far to go."""


def _check_crawl_names(names: list[str]) -> list[str]:
    for name in names or [""]:
        if not re.fullmatch(r"CC-MAIN-\d{4}-\d\d", name):
            raise ValueError(f"{name!r:.60} is not the name of a crawl, such as CC-MAIN-2024-22")
    return list(dict.fromkeys(names))


class CommonCrawlSource(SourceConfig):
    """Common Crawl's archives. With `corpus.languages`, pages that it labels otherwise are rejected at once."""

    commoncrawl: Annotated[list[str], BeforeValidator(as_list), AfterValidator(_check_crawl_names)]
    """The name of a crawl, such as `CC-MAIN-2024-22`, or a list of names."""
    format: Literal["warc", "wet"] = "warc"
    """The pages themselves, or Common Crawl's own text of them, which has the menus too."""
    max_files: Annotated[int | None, Field(ge=1)] = None
    """Use only this many files of each crawl, spread evenly over its list. With `use_index`, files of the index."""
    use_index: bool = False
    """Looks up the pages in `corpus.languages` in the columnar index, and downloads only those."""
    base_url: Location = "https://data.commoncrawl.org"
    """Where `crawl-data/` is: also `s3://commoncrawl`, a mirror or a folder."""
    allow_truncated: Annotated[bool, AddedLater(False)] = False
    """Uses what is left of a file that is cut off, or too corrupt for its lost records to be counted."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.use_index and self.format == "wet":
            raise ValueError("has `use_index` with `format: wet`, but the index covers WARC files only")
        if (self.max_bytes or self.sample < 1) and not self.max_files:
            raise ValueError("would download a whole crawl before `sample` or `max_bytes` applies; set `max_files` too")
        return self


SOURCE_CONFIGS: dict[str, type[SourceConfig]] = {
    "path": PathSource,
    "docstrings": DocstringsSource,
    "crawl": CrawlSource,
    "commoncrawl": CommonCrawlSource,
}
"""Each kind of source, by the key that selects it."""


def _choose_kind(entry: Any) -> Any:
    if isinstance(entry, str):
        entry = {"path": entry}
    if isinstance(entry, SourceConfig):
        return entry
    if not isinstance(entry, dict):
        raise ValueError(f"should be a path, or a mapping with one of the keys {', '.join(SOURCE_CONFIGS)}")
    kinds = [key for key in SOURCE_CONFIGS if key in entry]
    if len(kinds) > 1:
        raise ValueError(f"has both '{kinds[0]}' and '{kinds[1]}': make them two entries of the list")
    if kinds:
        return SOURCE_CONFIGS[kinds[0]].model_validate(entry)
    known = {name for config in SOURCE_CONFIGS.values() for name in config.model_fields}
    if unknown := [key for key in entry if key not in known]:
        raise ValueError(f"'{unknown[0]}' is not a kind of source; {did_you_mean(unknown[0], SOURCE_CONFIGS)}")
    raise ValueError(f"needs one of the keys {', '.join(SOURCE_CONFIGS)}")


Source = Annotated[SerializeAsAny[SourceConfig], BeforeValidator(_choose_kind)]


class Spans(Section):
    sentences: Annotated[int, Field(ge=1, le=100)] = 3
    """The number of sentences in a span."""


class MinHash(Section):
    words: Annotated[int, Field(ge=1, le=100)] = 5
    """Documents are compared as sets of runs of this many words."""
    bands: Annotated[int, Field(ge=1, le=64)] = 14
    """Two documents are copies when all hashes of any one band agree. More bands remove more."""
    hashes_per_band: Annotated[int, Field(ge=1, le=64)] = 8
    """At Jaccard similarity s, a band agrees with chance s to the power of this number."""


class Dedup(Choice):
    url: NoSettings | None = None
    """Documents with the same address."""
    exact: NoSettings | None = None
    """Documents with the same text."""
    minhash: MinHash | None = None
    """Documents with nearly the same text."""
    line: NoSettings | None = None
    """Lines that occur earlier in the corpus."""
    paragraph: NoSettings | None = None
    """Paragraphs, set apart by blank lines, that occur earlier in the corpus."""
    span: Spans | None = None
    """Runs of sentences that occur earlier in the corpus, as in C4."""


class Decontaminate(Section):
    against: Annotated[Files, Field(min_length=1)]
    """Evaluation files: JSON, JSON Lines, Parquet, CSV, TSV or plain text. All text in them counts."""
    words: Annotated[int, Field(ge=1, le=100)] = 13
    """A run of this many words that also occurs in those files is cut out."""
    margin: Annotated[int, Field(ge=0)] = 200
    """This many characters on both sides go with it, and so does a piece that is left shorter than this."""
    max_pieces: Annotated[int, Field(ge=0)] = 10
    """A document that falls into more pieces is dropped. With 0, every document with a match is."""
    max_documents: Annotated[int, Field(ge=1, le=10_000)] = 10
    """A run that occurs in more documents than this is a stock phrase, and stays."""


def _check_language(code: str, info: ValidationInfo) -> str:
    if info.data.get("language_model"):  # Its labels are checked when it is loaded.
        return code
    known = embedded_languages()
    if code in known.values():
        return code
    standard = known.get(code.lower()) or iso_code(code)
    if standard and standard not in known.values():
        raise ValueError(
            f"{code!r:.60} is a valid language code, but the embedded detector, CLD2, lacks that language. Set "
            "corpus.language_model to a fastText model that has it, such as cis-lmu/glotlid, or keep all text with "
            "`languages: []`"
        )
    advice = did_you_mean(standard or code, sorted(set(known.values())))
    raise ValueError(f"{code!r:.60} is not a known language code; {advice}")


def _check_compared(corpora: list[str], info: ValidationInfo) -> list[str]:
    if corpora and info.data.get("dedup") == []:
        raise ValueError("has no effect while corpus.dedup is empty")
    return corpora


class CorpusConfig(Section):
    from_: Annotated[Location | None, How, Field(alias="from")] = None
    """The URL of a finished corpus, to use in place of building one."""
    sources: list[Source] = []
    """Where the text comes from."""
    extractor: Literal["precise", "fast"] = "precise"
    """How the main text is taken from a web page: with trafilatura, or about four times faster with our own rules."""
    language_model: Annotated[LanguageModel | None, How] = None
    """A fastText model to identify languages with: a path, a URL or a hub name. By default, the embedded CLD2."""
    languages: list[Annotated[LanguageCode, AfterValidator(_check_language)]] = []
    """The languages to keep, as ISO 639 codes such as `nl`. An empty list keeps all."""
    filters: list[Filter] = cast(list[Filter], ["auto"])
    """Presets or single filters, in order, for sources that have no `filters` of their own. An entry is a name, or
    `{name: {setting: value}}`.
    """
    dedup: list[Dedup] = cast(list[Dedup], ["exact", "minhash"])
    """The kinds of copies to remove, in order. The copy that comes first in the sources survives."""
    dedup_against: Annotated[Files, AfterValidator(_check_compared)] = []
    """The URLs of finished corpora. Whatever `dedup` finds to be a copy of their text is removed too."""
    decontaminate: Decontaminate | None = None
    """Cuts out text that overlaps with evaluation sets, after deduplication."""
    shuffle_lines: bool = False
    """Shuffles all lines of each source and language at the very end, so that no two neighbours are related."""
    max_damaged_share: Annotated[float | None, How, Field(ge=0, le=1)] = None
    """A damaged record is counted and skipped. Above this share of a source's records, the run stops. By default 5%,
    though up to five damaged records pass in a source that is mostly sound, and a mostly damaged file always stops it.
    """
    workers: Annotated[int | None, How, Field(ge=1)] = None
    """The number of Ray actors. By default, one for each CPU of the cluster."""

    def filters_for(self, source: int | None, *, web: bool) -> list[ListedFilter]:
        """What runs on the web pages, or the other text, of the source with this index. None is any other text."""
        if source is None or (own := self.sources[source].filters) is None:
            return single_filters(self.filters, "corpus.filters", web=web)
        return single_filters(own, f"corpus.sources.{source}.filters", web=web)

    def all_filters(self) -> list[ListedFilter]:
        """Every filter that may run on some document, once for each place that lists it."""
        sources = range(len(self.sources)) or [None]
        runs = (self.filters_for(source, web=web) for source in sources for web in (True, False))
        return list({listed.key: listed for filters in runs for listed in filters}.values())
