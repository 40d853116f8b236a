"""The entries of `corpus.sources`."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SerializeAsAny, model_validator

from orchestrator.config.crawl import CrawlSettings, as_list
from orchestrator.config.filters import Filter
from orchestrator.config.section import AddedLater, How, Location, Section
from orchestrator.errors import did_you_mean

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
