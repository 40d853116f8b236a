"""The `corpus` section, with the base classes of the sources and filters that it lists."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self, cast

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationInfo,
    model_serializer,
)

from orchestrator import registry
from orchestrator.config.section import Choice, Component, How, Location, Section, error_at
from orchestrator.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from orchestrator.config.schema import Config
    from orchestrator.corpus.document import Document
    from orchestrator.corpus.filtering import Context
    from orchestrator.corpus.filters import Check
    from orchestrator.corpus.sources.records import Records, Span, Tally
    from orchestrator.steps.job import Job
    from orchestrator.steps.step import Step
    from orchestrator.store.inputs import InputFile


UNKNOWN = "und"
MULTILINGUAL = "mul"

# Withdrawn codes that identifiers still use, and varieties that CLD2 files under their language.
_STANDARD = {"iw": "he", "jw": "jv", "in": "id", "ji": "yi", "nb": "no", "fil": "tl"}


def standard_code(code: str) -> str:
    return _STANDARD.get(code, code.removesuffix("-Hant"))


def _read_code(value: Any) -> Any:
    # YAML 1.1 reads a bare `no` as false.
    if not isinstance(value, str):
        return "no" if value is False else value
    code, script = split_tag(value)
    return shortest_code(code) + (f"_{script}" if script else "")


def split_tag(tag: str) -> tuple[str, str]:
    """The language and the script, if any, of a tag such as `sr_Latn` or `sr-Latn`."""
    found = re.fullmatch(r"([a-z]{2,3})[-_]([A-Za-z]{4})", tag)
    return (found[1], found[2].title()) if found else (tag, "")


def shortest_code(code: str) -> str:
    return (len(code) == 3 and iso_code(code)) or standard_code(code)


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


def _name_hub_model(value: Any) -> Any:
    is_name = isinstance(value, str) and re.fullmatch(r"\w[\w-]*/\w[\w.-]*(?<!\.bin)(?<!\.ftz)", value)
    if is_name and not os.path.exists(os.path.join(getattr(value, "base", ""), value.split("/")[0])):
        return f"hf://{value}/model.bin"
    return value


LanguageModel = Annotated[Location, BeforeValidator(_name_hub_model)]


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Files = Annotated[list[Location], BeforeValidator(as_list), How]
"""One path, folder, glob or URL, or a list of them. The corpus step identifies them by their content."""


class Filter(Component):
    """An entry of `corpus.filters`, written as `name` or `{name: {setting: value}}`."""

    group = "filter"
    identifies_language: ClassVar[bool] = False
    """Whether it takes the place of the `language` filter, which otherwise runs first."""
    is_published: ClassVar[bool] = False
    """Whether it is a published preset. Those were all run behind a threshold on the language's score."""
    profiled_as: ClassVar[str] = ""
    """The name under which a language's profile has thresholds for it, if it has any."""

    kind: Annotated[str | None, How, Field(exclude=True)] = None  # None for a member of a preset.

    def apply(self, document: Document, context: Context) -> Iterable[Check] | None:
        """Yields a `Check` for each of its rules, if it has any. The first that fails drops the document.

        It may also assign to `document.text`, which is never blank when it is called.
        """
        raise NotImplementedError

    def check(self, key: str, get_context: Callable[[], Context]) -> None:
        """Raises InputError, before any work is done, for what validating the settings cannot find."""
        for setting, info in type(self).model_fields.items():
            if info.is_required() and getattr(self, setting) == []:
                message = f"is empty, so {key.rpartition('.')[2]} could do nothing: name a file, or leave it out"
                raise InputError(message, f"{key}.{setting}")

    def redact(self, text: str) -> str:
        """Hides in a sampled reject what it would have hidden, had the document got that far."""
        return text

    def expand(self, name: str, key: str, web: bool) -> Iterator[ListedFilter]:
        """The single filters that it stands for on a web page, or on other text."""
        yield ListedFilter(name, self, key)

    def resolved(self, lenient: bool) -> Self:
        """With the defaults that depend on the text. `lenient`: it is no web page, and no published preset runs."""
        return self

    def with_thresholds(self, derived: Mapping[str, float]) -> Self:
        """With these in place of its defaults. A rule such as `max_top_ngram.2` is an entry of a setting."""
        changes: dict[str, Any] = {}
        for rule, threshold in derived.items():
            setting, _, entry = rule.partition(".")
            if (value := getattr(self, setting)) == type(self).model_fields[setting].default:
                changes[setting] = changes.get(setting, value) | {int(entry): threshold} if entry else threshold
        return self.model_copy(update=changes)

    @property
    def name(self) -> str:
        """As drop reasons spell it. That of `module:Class` is the class."""
        return str(self.kind).rpartition(":")[2]

    def identity(self, prefix: str, *, without: Iterable[str] = ()) -> dict[str, Any]:
        if not self.kind:
            return super().identity(prefix, without=without)
        return {f"{prefix}.{self.kind}".lstrip("."): super().identity("", without=without)}

    def places(self, prefix: str = "") -> dict[str, str]:
        return super().places(f"{prefix}.{self.kind}" if self.kind else prefix)

    @model_serializer(mode="wrap")
    def _with_ignored(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {self.kind: handler(self)} if self.kind else handler(self)


def _choose_filter(entry: Any) -> Any:
    if isinstance(entry, Filter):
        return entry
    if isinstance(entry, str):
        registry.find("filter", entry)
        entry = {entry: None}
    if not isinstance(entry, dict) or len(entry) != 1:
        raise ValueError("should be one name, or one name with its settings under it: {name: {key: value}}")
    ((name, settings),) = entry.items()
    try:
        chosen = registry.find("filter", name)
    except ValueError as error:
        raise error_at(str(name), settings, str(error)) from None
    if settings is None and (required := [key for key, info in chosen.fields_by_key().items() if info.is_required()]):
        raise ValueError(f"needs its setting `{required[0]}`: {{{name}: {{{required[0]}: ...}}}}")
    # Validated under its name, so that an error's key has that too.
    named = TypeAdapter(dict[str, chosen])  # type: ignore[valid-type]
    found: Filter = named.validate_python({name: {} if settings is None else settings})[name]
    return found.model_copy(update={"kind": str(name)})


FilterEntry = Annotated[SerializeAsAny[Filter], BeforeValidator(_choose_filter)]


class ListedFilter(NamedTuple):
    name: str
    filter: Filter
    key: str
    """Where the config sets it."""


def _single_filters(entries: Sequence[Filter], key: str, *, web: bool) -> list[ListedFilter]:
    """The filters that run on a web page, or on other text, in order and with presets expanded."""
    filters = [
        listed
        for index, entry in enumerate(entries)
        for listed in entry.expand(entry.name, f"{key}.{index}.{entry.kind}", web)
    ]
    if not any(listed.filter.identifies_language for listed in filters):
        filters.insert(0, ListedFilter("language", registry.find("filter", "language")(), "corpus.languages"))
    lenient = not web and not any(entry.is_published for entry in entries)
    return [listed._replace(filter=listed.filter.resolved(lenient)) for listed in filters]


@dataclass(frozen=True)
class SourceContext:
    """Where in which config a source is listed."""

    config: Config
    index: int
    notes: list[str] = field(default_factory=list)
    """What `find_inputs` has to tell the user."""
    readers: int = 1
    """How many workers are reading the source at once."""

    @property
    def corpus(self) -> CorpusConfig:
        assert self.config.corpus
        return self.config.corpus

    @property
    def source(self) -> Source:
        return self.corpus.sources[self.index]

    def key(self, setting: str | None = None) -> str:
        """The dotted config key of the source, or of one of its settings."""
        return f"corpus.sources.{self.index}" + (f".{setting}" if setting else "")


class Source(Component):
    """An entry of `corpus.sources`. A source of your own needs only `find_inputs` and `records`."""

    group = "source"
    expects_other_languages: ClassVar[bool] = True
    """Most of a crawl is in other languages than `corpus.languages`, so that is no cause for a warning."""

    kind: str | None = None
    """`module:Class` or an entry point's name. A built-in source is chosen by its own key, such as `path`."""

    name: Annotated[str | None, How, Field(min_length=1)] = None
    """What the corpus calls this source in its `source` column. By default, `source-<index>`."""
    weight: Annotated[float, How, Field(gt=0)] = 1.0
    """How many times training sees this source in an epoch. It affects nothing before training."""
    sample: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the records to use, drawn from the whole source with `data_seed`."""
    max_bytes: Annotated[ByteSize | None, Field(ge=1)] = None
    """Use only the first this much text, measured before cleaning: a number of bytes, or a size such as `10GB`."""
    filters: Annotated[list[FilterEntry] | None, How] = None
    """The filters for this source, in place of `corpus.filters`. An empty list runs none."""

    def find_inputs(self, context: SourceContext) -> list[InputFile]:
        """The files, or whatever else `records` reads, in order. Their sizes and digests enter the fingerprint."""
        return []

    def records(self, file: InputFile, span: Span | None) -> Records:
        """On a worker: a `Record` for each document of one input, or a `Drop` with the reason why there is none."""
        raise NotImplementedError

    def spans(self, file: InputFile, target: int) -> list[Span]:
        """On a worker: parts of about `target` bytes that `records` can read apart. With none, it is read whole."""
        return []

    def reader(self, context: SourceContext) -> Any:
        """What has `records` and `spans`, where those depend on more than the source's own settings."""
        return self

    def list_files(self, job: Job, inputs: list[InputFile]) -> tuple[Sequence[InputFile], list[Tally]]:
        """What `records` reads, where an input stands for many files, and the records that this leaves out."""
        return inputs, []

    def preview(self, context: SourceContext) -> tuple[Any, list[InputFile]]:
        """A reader and its files, found quickly. Their digests may be left empty."""
        return self, self.find_inputs(context)

    def downloads(self, context: SourceContext) -> dict[str, str]:
        """By config key, a URL that it reads though it is no input."""
        return {}

    def read_options(self) -> dict[str, Any]:
        """The fields of `records.Options` that it sets, such as `text_field` and `keep_fields`."""
        return {}

    def needs(self, context: SourceContext) -> tuple[Step, ...]:
        """Steps that fetch before extraction. The WARC files that they leave under `warc/` are read as inputs."""
        return ()

    def dropped_earlier(self, job: Job) -> list[Tally]:
        """The records that those steps have left out, which count as this source's too."""
        return []

    def fingerprint_settings(self, context: SourceContext) -> dict[str, Any]:
        """All that shapes the extracted text."""
        seed = {"data_seed": context.config.data_seed} if self.sample < 1 else {}
        return self.identity("corpus.sources") | {"corpus.extractor": context.corpus.extractor} | seed

    def select(self, found: list[InputFile], context: SourceContext) -> list[InputFile]:
        """Of the inputs that an earlier release read, those that this one would."""
        return found

    def holds_web_pages(self, urls: list[str]) -> bool:
        """From the URLs of its inputs, for shards that an earlier release stored without the column `web`."""
        return False

    @classmethod
    def origin(cls, settings: dict[str, Any]) -> Any:
        """What a report says the text came from, given the settings in a run's lock."""
        return settings.get(source_kind(settings))


def source_kind(entry: dict[str, Any]) -> str:
    if entry.get("kind"):
        return str(entry["kind"])
    names = registry.names("source")
    kinds = [name for name in names if name in entry]
    if len(kinds) > 1:
        raise ValueError(f"has both '{kinds[0]}' and '{kinds[1]}': make them two entries of the list")
    if kinds:
        return kinds[0]
    known = {key for name in registry.BUILT_IN["source"] for key in registry.find("source", name).model_fields}
    if unknown := [key for key in entry if key not in known]:
        raise ValueError(f"'{unknown[0]}' is not a kind of source; {did_you_mean(unknown[0], names)}")
    raise ValueError(f"needs one of the keys {', '.join(names)}")


def _choose_source(entry: Any) -> Any:
    if isinstance(entry, Source):
        return entry
    if isinstance(entry, str):
        entry = {"path": entry}
    if not isinstance(entry, dict):
        raise ValueError(f"should be a path, or a mapping with one of the keys {', '.join(registry.names('source'))}")
    return registry.find("source", source_kind(entry)).model_validate(entry)


SourceEntry = Annotated[SerializeAsAny[Source], BeforeValidator(_choose_source)]


class NoSettings(Section):
    pass


class SpanSettings(Section):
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
    span: SpanSettings | None = None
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


def _check_tag(tag: str) -> str:
    if not iso_code(split_tag(tag)[0]) or not re.fullmatch("[a-z]{2,3}(_[A-Za-z]{4})?", tag):
        raise ValueError(f"{tag!r:.60} is no ISO 639 code. For a variety that has none, take one of qaa to qtz")
    return tag


def _check_language(tag: str, info: ValidationInfo) -> str:
    from langcodes.data_dicts import ALL_SCRIPTS

    code, script = split_tag(tag)
    if script and script not in ALL_SCRIPTS:
        raise ValueError(f"'{script}' is no ISO 15924 script; {did_you_mean(script, sorted(ALL_SCRIPTS))}")
    known = embedded_languages()
    sampled = [split_tag(other)[0] for other in info.data.get("language_samples", [code])]
    if info.data.get("language_model") or code in [*known.values(), *sampled]:  # A model's labels are checked later.
        return tag
    standard = known.get(code.lower()) or iso_code(code)
    if standard and standard not in known.values():
        raise ValueError(
            f"{code!r:.60} is a valid language code, but the embedded detector, CLD2, lacks that language. Give "
            f"some of its text as `corpus.language_samples: {{{code}: FILE}}`, set corpus.language_model to a fastText "
            "model that has it, such as cis-lmu/glotlid, or keep all text with `languages: []`"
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
    sources: list[SourceEntry] = []
    """Where the text comes from."""
    extractor: Literal["precise", "fast"] = "fast"
    """How the main text is taken from a web page: by our own rules, or many times more slowly by trafilatura."""
    language_model: Annotated[LanguageModel | None, How] = None
    """A fastText model to identify languages with: a path, a URL or a hub name. By default, the embedded CLD2."""
    language_samples: Annotated[dict[Annotated[LanguageCode, AfterValidator(_check_tag)], Files], How] = {}
    """By language, about 200 kB of its text. A detector is trained for each, to tell it from its neighbours."""
    languages: list[Annotated[LanguageCode, AfterValidator(_check_language)]] = []
    """The languages to keep: ISO 639-1 or 639-3 codes, with a script if need be, such as `nl` or `srp_Latn`. An empty
    list keeps all.
    """
    profiles: Literal["auto", "derived", "built_in"] = "auto"
    """Where the filters get a language's stop words and thresholds. `derived` takes them from the sources. `auto` does
    so for all but English, for which the published thresholds were set.
    """
    profiles_from: Annotated[Location | None, How] = None
    """The `profiles.json` of a corpus, or an edited copy. The languages in it are not derived again."""
    filters: list[FilterEntry] = cast(list[Filter], ["auto"])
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

    @property
    def language_codes(self) -> list[str]:
        """`languages` without their scripts."""
        return list(dict.fromkeys(split_tag(tag)[0] for tag in self.languages))

    def filters_for(self, source: int | None, *, web: bool) -> list[ListedFilter]:
        """What runs on the web pages, or the other text, of the source with this index. None is any other text."""
        if source is None or (own := self.sources[source].filters) is None:
            return _single_filters(self.filters, "corpus.filters", web=web)
        return _single_filters(own, f"corpus.sources.{source}.filters", web=web)

    def all_filters(self) -> list[ListedFilter]:
        """Every filter that may run on some document, once for each place that lists it."""
        sources = range(len(self.sources)) or [None]
        runs = (self.filters_for(source, web=web) for source in sources for web in (True, False))
        return list({listed.key: listed for filters in runs for listed in filters}.values())
