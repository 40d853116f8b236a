"""The `commoncrawl` source, and its step that downloads the wanted pages into the store.

A published crawl never changes, so its name identifies it and planning needs no network.
"""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, islice
from typing import IO, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from orchestrator.config.corpus import (
    MULTILINGUAL,
    UNKNOWN,
    SourceContext,
    as_list,
    embedded_languages,
    iso_code,
    split_tag,
)
from orchestrator.config.section import Location
from orchestrator.corpus.sources import ARCHIVES, FileSource
from orchestrator.corpus.sources.records import (
    Damage,
    Drop,
    Options,
    Record,
    Tally,
    Truncated,
    Unreadable,
    check_damage,
)
from orchestrator.errors import InputError
from orchestrator.steps.job import WORK, Job
from orchestrator.steps.step import Step
from orchestrator.store.filesystem import retry_for, without_secrets
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.store.inputs import open_input
from orchestrator.store.remote import read_range


def _check_crawl_names(names: list[str]) -> list[str]:
    for name in names or [""]:
        if not re.fullmatch(r"CC-MAIN-\d{4}-\d\d", name):
            raise ValueError(f"{name!r:.60} is not the name of a crawl, such as CC-MAIN-2024-22")
    return list(dict.fromkeys(names))


class CommonCrawlSource(FileSource):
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
    allow_truncated: bool = False
    """Uses what is left of a file that is cut off, or too corrupt for its lost records to be counted."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.use_index and self.format == "wet":
            raise ValueError("has `use_index` with `format: wet`, but the index covers WARC files only")
        if (self.max_bytes or self.sample < 1) and not self.max_files:
            raise ValueError("would download a whole crawl before `sample` or `max_bytes` applies; set `max_files` too")
        return self

    def url_of(self, path: str) -> str:
        return f"{self.base_url.rstrip('/')}/{path}"

    def listing(self, crawl: str) -> str:
        """The path of the list of a crawl's files."""
        return f"crawl-data/{crawl}/{'cc-index-table' if self.use_index else self.format}.paths.gz"

    def holds_web_pages(self, urls: list[str]) -> bool:
        return True

    def needs(self, context: SourceContext) -> tuple[Step, ...]:
        def check() -> None:
            if self.use_index and not _languages(context):
                message = "needs `corpus.languages`, with only languages that CLD2 knows"
                raise InputError(message, context.key("use_index"))

        # A download takes days, so its fingerprint has only what can change it.
        unrelated = ("kind", "sample", "max_bytes", *["allow_truncated"] * (not self.allow_truncated))
        settings = self.identity("corpus.sources", without=unrelated)
        step = Step(
            name=f"commoncrawl-{context.index}",
            stage="corpus",
            kind="commoncrawl",
            version=1,
            settings=settings | {"corpus.languages": _languages(context)},
            build="orchestrator.corpus.sources.commoncrawl:download",
            downloads={context.key("base_url"): self.url_of(self.listing(self.commoncrawl[0]))},
            argument=context.index,
            check=check,
        )
        return (step,)

    def dropped_earlier(self, job: Job) -> list[Tally]:
        return [Tally.from_json([0, need.summary["dropped"], need.summary["examples"]]) for need in job.needs.values()]


def _languages(context: SourceContext) -> list[str]:
    """The languages to select by label. Empty if CLD2, which made the labels, lacks or confuses one."""
    wanted, sampled = set(context.corpus.language_codes), {split_tag(tag)[0] for tag in context.corpus.language_samples}
    labelled = wanted and wanted <= set(embedded_languages().values()) - {UNKNOWN, MULTILINGUAL, *sampled}
    return sorted(wanted) if labelled else []


OTHER_LANGUAGE = "language_label"

_IN_METADATA = re.compile(r'"code-iso-639-3"\s*:\s*"(\w+)"')


def label_of(fields: Mapping[str, str]) -> str:
    """As the index and WET files spell it, such as `nld,eng`. WARC files have it in a record of metadata."""
    stated = fields.get("warc-identified-content-language")
    return stated or ",".join(_IN_METADATA.findall(fields.get("languages-cld2", "")))


def mentions(label: str, languages: Collection[str]) -> bool:
    """Any of the three will do, since the label also counts the menus that extraction removes."""
    return any(_our_code(code.strip()) in languages for code in label.split(","))


@lru_cache(maxsize=1024)
def _our_code(code: str) -> str:
    return iso_code(code) or code


Pointer = tuple[str, int, int]
"""The path of a WARC file, and the offset and length of a record in it."""

_LABEL = "content_languages"
_POINTER = ["warc_filename", "warc_record_offset", "warc_record_length"]


def matching_records(file: IO[bytes], languages: Collection[str], tally: Tally) -> Iterator[Pointer]:
    """Counts the other rows in `tally`."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    if not file.seekable():
        raise Unreadable("its server answers no range requests, so the index is of no use", "use_index")
    try:
        index = pq.ParquetFile(file, pre_buffer=False)
        if missing := [name for name in (_LABEL, *_POINTER) if name not in index.schema_arrow.names]:
            raise Unreadable(f"it has no column {missing[0]}; older crawls have no labels", "use_index")
        for batch in index.iter_batches(columns=[_LABEL, *_POINTER], use_threads=False):
            labels = batch[_LABEL].cast(pa.string())
            wanted = [label for label in labels.unique().to_pylist() if label and mentions(label, languages)]
            rows = batch.filter(pc.is_in(labels, pa.array(wanted, pa.string())))
            tally.dropped[OTHER_LANGUAGE] += len(batch) - len(rows)
            yield from zip(*(rows[name].to_pylist() for name in _POINTER), strict=True)
    except (pa.ArrowException, OSError) as error:
        raise Unreadable(f"it is not a readable Parquet file: {error}", "base_url") from None


_ARCHIVE_BYTES = 64 << 20
_POINTERS_PER_TASK = 5000
_RANGE_REQUESTS_AT_ONCE = 8
# Shorter than for the archives, because an address that fails from the start is more likely wrong than busy.
_LISTING_RETRY_SECONDS = 60
_KEPT_HEADERS = ("WARC-Type", "WARC-Record-ID", "WARC-Date", "WARC-Target-URI", "WARC-Truncated", "Content-Type")

Found = tuple[str, Record | Drop]
"""A record, after the file that it comes from."""


def download(job: Job) -> dict[str, Any]:
    context = SourceContext(job.config, job.step.argument)
    source, corpus = context.source, context.corpus
    assert isinstance(source, CommonCrawlSource)
    mirror = _Mirror(source, context.key(), _languages(context))

    def run(phase: str, function: Any, tasks: list[Any]) -> list[Any]:
        return job.map(phase, function, list(enumerate(tasks)), workers=corpus.workers, unit="files") if tasks else []

    paths = [path for done in run("listing crawls", mirror.list_files, source.commoncrawl) for path in done.value]
    if source.use_index:
        outcomes = run("reading the index", mirror.look_up, paths)
        lists = [done.files[name] for done in outcomes for name in sorted(done.files)]
        outcomes += run("downloading pages", mirror.copy_ranges, lists)
    else:
        outcomes = run("downloading", mirror.copy_file, paths)
    tallies = [Tally.from_json(done.value) for done in outcomes]
    total = Tally.sum(tallies)
    check_damage(total, tallies, corpus.max_damaged_share)
    return {"files": len(paths), "pages": total.kept, "dropped": dict(total.dropped), "examples": total.examples}


@dataclass(frozen=True)
class _Mirror:
    source: CommonCrawlSource
    key: str
    languages: list[str]

    def list_files(self, task: tuple[int, str], output: Folder) -> list[str]:
        source, crawl = self.source, task[1]
        with self._blaming(source.listing(crawl)) as url, retry_for(_LISTING_RETRY_SECONDS):
            try:
                with open_input(url, wait=True) as stream:
                    paths = gzip.decompress(stream.read()).decode().split()
            except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeError) as error:
                raise Unreadable(f"it is not a list of files: {error}", "base_url") from None
        # The index also covers robots.txt files and failed requests.
        paths = [path for path in paths if not source.use_index or "/subset=warc/" in path]
        wanted = min(source.max_files or len(paths), len(paths))
        return [paths[number * len(paths) // wanted] for number in range(wanted)]

    def copy_file(self, task: tuple[int, str], output: Folder) -> list[Any]:
        number, path = task
        with self._blaming(path) as url, open_input(url, wait=True) as stream:
            return self._keep(_records(stream, without_secrets(url), self.source.allow_truncated), number, output)

    def look_up(self, task: tuple[int, str], output: Folder) -> list[Any]:
        (number, path), tally = task, Tally()
        with self._blaming(path) as url, open_input(url, wait=True) as stream:
            pointers = matching_records(stream, self.languages, tally)
            for part, batch in enumerate(_batches(pointers, _POINTERS_PER_TASK)):
                output.write(f"{WORK}/pointers/{number}-{part:06d}", gzip.compress(json.dumps(batch).encode(), 1))
        return tally.to_json()

    def copy_ranges(self, task: tuple[int, StoredFile], output: Folder) -> list[Any]:
        number, pointers = task
        with ThreadPoolExecutor(_RANGE_REQUESTS_AT_ONCE) as threads:
            # In batches, so that one throttled request does not make all later answers pile up in memory.
            batches = _batches(iter(json.loads(gzip.decompress(pointers.read()))), 16 * _RANGE_REQUESTS_AT_ONCE)
            found = (found for batch in batches for found in threads.map(self._fetch_range, batch))
            return self._keep(found, number, output)

    def _fetch_range(self, pointer: Pointer) -> Found:
        path, offset, length = pointer
        with self._blaming(path) as url:
            where = f"{without_secrets(url)} at byte {offset}"
            data = read_range(url, offset, length)
            # A range holds one record, so that is all that can be lost.
            records = _records(io.BytesIO(data), where, allow_truncated=True) if data else iter(())
            _, record = next(records, (where, Damage("there is no page where the index says", "record 1")))
            return where, Damage(record.cause, "record 1") if isinstance(record, Truncated) else record

    def _keep(self, records: Iterable[Found], number: int, output: Folder) -> list[Any]:
        from orchestrator.corpus.sources.formats.web import WarcWriter

        tally = Tally()
        wanted = self._select(records, tally)
        for part in count():
            archive = WarcWriter({"isPartOf": ", ".join(self.source.commoncrawl)})
            while len(archive.data) < _ARCHIVE_BYTES and (record := next(wanted, None)):
                fields = record.labels
                archive.add(
                    {name: fields[name.lower()] for name in _KEPT_HEADERS if name.lower() in fields}, record.body
                )
            if not archive.records:
                break
            output.write(f"{ARCHIVES}{number:08d}-{part:04d}.warc.gz", archive.data)
        return tally.to_json()

    def _select(self, records: Iterable[Found], tally: Tally) -> Iterator[Record]:
        for where, record in records:
            if isinstance(record, Drop):
                tally.drop(record, f"{where}, {record.place}")
            elif self.languages and (label := label_of(record.labels)) and not mentions(label, self.languages):
                tally.dropped[OTHER_LANGUAGE] += 1
            else:
                tally.kept += 1
                yield record

    @contextmanager
    def _blaming(self, path: str) -> Iterator[str]:
        """Yields the URL of `path`."""
        url = self.source.url_of(path)
        try:
            yield url
        except FileNotFoundError:
            cause, setting = "there is no such file; check the crawl's name and `base_url`", "commoncrawl"
        except PermissionError as error:
            cause, setting = f"it cannot be read: {error.strerror or error}", "base_url"
        except Unreadable as error:
            cause, setting = str(error), error.setting or "base_url"
        else:
            return
        raise InputError(f"{without_secrets(url)}: {cause}", f"{self.key}.{setting}")


def _records(stream: IO[bytes], where: str, allow_truncated: bool) -> Iterator[Found]:
    from orchestrator.corpus.sources.formats import read_records

    options = Options(format="warc", allow_truncated=allow_truncated)
    return ((where, record) for record in read_records(stream, options))


def _batches(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while batch := list(islice(items, size)):
        yield batch
