"""The `corpus` section."""

from __future__ import annotations

from typing import Annotated, Literal, cast

from pydantic import AfterValidator, Field, ValidationInfo

from orchestrator.config.dedup import Decontaminate, Dedup
from orchestrator.config.edits import Files
from orchestrator.config.filters import Filter, ListedFilter, single_filters
from orchestrator.config.languages import LanguageCode, LanguageModel, embedded_languages, iso_code
from orchestrator.config.section import How, Location, Section
from orchestrator.config.sources import Source
from orchestrator.errors import did_you_mean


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
