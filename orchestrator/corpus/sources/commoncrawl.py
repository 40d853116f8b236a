"""The `commoncrawl` source. It is streamed, unless a step of its own copies the wanted pages into the store first.

A published crawl never changes, so its name identifies it and planning needs no network.
"""

from __future__ import annotations

import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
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
from orchestrator.config.section import How, Location
from orchestrator.corpus.sources import ARCHIVES, STREAMED, FileSource
from orchestrator.corpus.sources.records import (
    Damage,
    Drop,
    Options,
    Record,
    Records,
    Span,
    Tally,
    Truncated,
    Unreadable,
    check_damage,
)
from orchestrator.errors import InputError
from orchestrator.steps.job import WORK, Job
from orchestrator.steps.pages import Pages, paged, spread
from orchestrator.steps.step import Step
from orchestrator.store.filesystem import is_local, retry_for, without_secrets
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.store.inputs import InputFile, open_input
from orchestrator.store.remote import Pace, is_http, read_range

_OWN = ("https://data.commoncrawl.org", "s3://commoncrawl")
_FIRST_LABELLED = "CC-MAIN-2018-39"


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
    use_index: bool | None = None
    """Looks up the pages in `corpus.languages` in the columnar index, and downloads only those. By default it does so
    for a whole crawl from Common Crawl's own addresses, unless English is wanted or `keep_warc` is set.
    """
    keep_warc: Annotated[bool | None, How] = None
    """Copies the wanted pages into the store, so that another extractor downloads nothing again. By default only their
    text is kept, except in a run that has such a copy already.
    """
    base_url: Location = _OWN[0]
    """Where `crawl-data/` is: also `s3://commoncrawl`, a mirror or a folder."""
    requests_per_second: Annotated[float | None, Field(gt=0), How] = None
    """The most pages that all workers together ask for by range in a second. By default 100 from a web server, and
    1,000 from a bucket. Common Crawl can serve a few thousand, to all of its users together.
    """
    allow_truncated: bool = False
    """Uses what is left of a file that is cut off, or too corrupt for its lost records to be counted."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.use_index and self.format == "wet":
            raise ValueError("has `use_index` with `format: wet`, but the index covers WARC files only")
        if ((self.max_bytes and self.keep_warc) or self.sample < 1) and not self.max_files:
            raise ValueError("would download a whole crawl before `sample` or `max_bytes` applies; set `max_files` too")
        return self

    def url_of(self, path: str) -> str:
        return f"{self.base_url.rstrip('/')}/{path}"

    def reader(self, context: SourceContext) -> Mirror | Self:
        return self if self.keep_warc else self._mirror(context)

    def _mirror(self, context: SourceContext) -> Mirror:
        languages = _languages(context)
        is_whole = (
            not (self.max_files or self.keep_warc) and self.format == "warc" and self.base_url.rstrip("/") in _OWN
        )
        # English is nearly half of a crawl, which is quicker to stream than to ask for page by page.
        pays = is_whole and bool(languages) and "en" not in languages and min(self.commoncrawl) >= _FIRST_LABELLED
        return Mirror(
            self, context.key(), languages, pays if self.use_index is None else self.use_index, context.readers
        )

    def find_inputs(self, context: SourceContext) -> list[InputFile]:
        if self.use_index and not _languages(context):
            raise InputError("needs `corpus.languages`, with only languages that CLD2 knows", context.key("use_index"))
        return [] if self.keep_warc else [InputFile(crawl, 0, crawl) for crawl in self.commoncrawl]

    def fingerprint_settings(self, context: SourceContext) -> dict[str, Any]:
        settings = super().fingerprint_settings(context) | {"corpus.sources.use_index": self._mirror(context).use_index}
        if not self.keep_warc:  # The crawls are its inputs, so that it can grow by one.
            del settings["corpus.sources.commoncrawl"]
            settings["corpus.languages"] = _languages(context)
        return settings

    def preview(self, context: SourceContext) -> tuple[Any, list[InputFile]]:
        """The archives are streamed, since one file of the index is already too much to read."""
        mirror, nowhere, paths = self._mirror(context), Folder(""), []
        whole = replace(mirror, source=self.model_copy(update={"max_files": None}))
        for crawl in enumerate(self.commoncrawl):
            share = (
                len(mirror.list_files(crawl, nowhere)) / len(whole.list_files(crawl, nowhere)) if self.max_files else 1
            )
            archives = replace(whole, use_index=False).list_files(crawl, nowhere)
            paths += spread(archives, max(round(share * len(archives)), 1))
        return replace(mirror, use_index=False), [InputFile(self.url_of(path), STREAMED, "") for path in paths]

    def downloads(self, context: SourceContext) -> dict[str, str]:
        return {} if self.keep_warc else self._mirror(context).downloads

    def list_files(self, job: Job, inputs: list[InputFile]) -> tuple[Sequence[InputFile], list[Tally]]:
        from orchestrator.corpus.sources.listing import PagedFiles

        if self.keep_warc:
            return inputs, []
        context = SourceContext(job.config, job.step.argument)
        mirror, workers = self._mirror(context), context.corpus.workers
        paths = Pages(
            job.output.url, job.call("listing crawls", mirror.page_files, [file.digest for file in inputs]).value
        )
        if not mirror.use_index:
            return PagedFiles(self.url_of(""), paths), []
        found = job.spread("reading the index", partial(mirror.page_pointers, paths), len(paths), workers)
        lists = Pages(job.output.url, job.gather(found, workers).get(_POINTERS, []))
        return PagedFiles(f"{job.output.url}/", lists), [Tally.of(found.totals)]

    def holds_web_pages(self, urls: list[str]) -> bool:
        return True

    def needs(self, context: SourceContext) -> tuple[Step, ...]:
        if not self.keep_warc:
            return ()
        # A download takes days, so its fingerprint has only what can change it.
        unrelated = ("kind", "sample", "max_bytes", *["allow_truncated"] * (not self.allow_truncated))
        settings = self.identity("corpus.sources", without=unrelated)
        step = Step(
            name=f"commoncrawl-{context.index}",
            stage="corpus",
            kind="commoncrawl",
            version=1,
            settings=settings
            | {"corpus.languages": _languages(context), "corpus.sources.use_index": bool(self.use_index)},
            build="orchestrator.corpus.sources.commoncrawl:download",
            downloads=self._mirror(context).downloads,
            argument=context.index,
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
_POINTERS, _POINTERS_PER_TASK = f"{WORK}/pointers", 5000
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
    mirror = source._mirror(context)

    def run(phase: str, function: Any, tasks: list[Any]) -> list[Any]:
        return job.map(phase, function, list(enumerate(tasks)), workers=corpus.workers, unit="files") if tasks else []

    paths = [path for done in run("listing crawls", mirror.list_files, source.commoncrawl) for path in done.value]
    if mirror.use_index:
        outcomes = run("reading the index", mirror.look_up, paths)
        lists = [done.files[name] for done in outcomes for name in sorted(done.files)]
        mirror = replace(mirror, readers=min(corpus.workers or job.compute.cpus(), len(lists)))
        outcomes += run("downloading pages", mirror.copy_ranges, lists)
    else:
        outcomes = run("downloading", mirror.copy_file, paths)
    tallies = [Tally.from_json(done.value) for done in outcomes]
    total = Tally.sum(tallies)
    check_damage(total, tallies, corpus.max_damaged_share)
    return {"files": len(paths), "pages": total.kept, "dropped": dict(total.dropped), "examples": total.examples}


@dataclass(frozen=True)
class Mirror:
    source: CommonCrawlSource
    key: str
    languages: list[str]
    use_index: bool
    readers: int

    @property
    def downloads(self) -> dict[str, str]:
        return {f"{self.key}.base_url": self.source.url_of(self._listing(self.source.commoncrawl[0]))}

    def _listing(self, crawl: str) -> str:
        """The path of the list of a crawl's files."""
        return f"crawl-data/{crawl}/{'cc-index-table' if self.use_index else self.source.format}.paths.gz"

    def page_files(self, crawls: list[str], output: Folder) -> list[Any]:
        entries = ([path, STREAMED, ""] for crawl in crawls for path in self.list_files((0, crawl), output))
        return paged(entries, output, f"{WORK}/plans/files")

    def page_pointers(self, paths: Pages, number: int, output: Folder) -> dict[str, Any]:
        tally = Tally.from_json(self.look_up((number, paths[number][0]), output))
        lists = [[name, STREAMED, file.checksum] for name, file in sorted(output.written.items())]
        return {"totals": tally.totals(number), "lists": {_POINTERS: lists}}

    def records(self, file: InputFile, span: Span | None) -> Records:
        """Of a file of the crawl, or of a list of pointers."""
        if self.use_index:
            yield from map(_placed, self._fetch_ranges(StoredFile(file.url, file.size, file.digest)))
            return
        with self.open(file) as stream:
            yield from self.read(stream, file, span)

    @contextmanager
    def open(self, file: InputFile) -> Iterator[IO[bytes]]:
        with self._blaming(file.url.removeprefix(self.source.url_of(""))) as url, open_input(url, wait=True) as stream:
            yield stream

    def read(self, stream: IO[bytes], file: InputFile, span: Span | None) -> Records:
        return (self._by_label(record) for _, record in _records(stream, "", self.source.allow_truncated))

    def _by_label(self, record: Record | Drop) -> Record | Drop:
        label = self.languages and isinstance(record, Record) and label_of(record.labels)
        return Drop(OTHER_LANGUAGE) if label and not mentions(label, self.languages) else record

    def list_files(self, task: tuple[int, str], output: Folder) -> list[str]:
        source, crawl = self.source, task[1]
        with self._blaming(self._listing(crawl)) as url, retry_for(_LISTING_RETRY_SECONDS, if_busy=600):
            try:
                with open_input(url, wait=True) as stream:
                    paths = gzip.decompress(stream.read()).decode().split()
            except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeError) as error:
                raise Unreadable(f"it is not a list of files: {error}", "base_url") from None
        # The index also covers robots.txt files and failed requests.
        paths = [path for path in paths if not self.use_index or "/subset=warc/" in path]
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
                output.write(f"{_POINTERS}/{number}-{part:06d}", gzip.compress(json.dumps(batch).encode(), 1, mtime=0))
        return tally.to_json()

    def copy_ranges(self, task: tuple[int, StoredFile], output: Folder) -> list[Any]:
        return self._keep(self._fetch_ranges(task[1]), task[0], output)

    def _fetch_ranges(self, pointers: StoredFile) -> Iterator[Found]:
        url = self.source.base_url
        rate = self.source.requests_per_second or (100 if is_http(url) else math.inf if is_local(url) else 1000)
        fetch = partial(self._fetch_range, Pace(rate / self.readers))
        with ThreadPoolExecutor(_RANGE_REQUESTS_AT_ONCE) as threads:
            # In batches, so that one throttled request does not make all later answers pile up in memory.
            batches = _batches(iter(json.loads(gzip.decompress(pointers.read()))), 16 * _RANGE_REQUESTS_AT_ONCE)
            yield from (found for batch in batches for found in threads.map(fetch, batch))

    def _fetch_range(self, pace: Pace, pointer: Pointer) -> Found:
        path, offset, length = pointer
        with self._blaming(path) as url:
            where = f"{without_secrets(url)} at byte {offset}"
            data = read_range(url, offset, length, pace)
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
        for where, found in records:
            if isinstance(record := self._by_label(found), Drop):
                tally.drop(record, f"{where}, {record.place}")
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


def _placed(found: Found) -> Record | Drop:
    where, record = found
    record.place = where
    return record


def _records(stream: IO[bytes], where: str, allow_truncated: bool) -> Iterator[Found]:
    from orchestrator.corpus.sources.formats import read_records

    options = Options(format="warc", allow_truncated=allow_truncated)
    return ((where, record) for record in read_records(stream, options))


def _batches(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while batch := list(islice(items, size)):
        yield batch
