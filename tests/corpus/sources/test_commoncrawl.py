"""Against a server on loopback, a bucket and a folder, all with Common Crawl's layout."""

import gzip
import io
import json
import tempfile
import time
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

import orchestrator
from orchestrator.corpus.sources.commoncrawl import mentions
from orchestrator.corpus.steps import source_steps
from orchestrator.errors import InputError, StoppedError
from orchestrator.store.filesystem import retry_for
from orchestrator.store.folder import Folder
from orchestrator.store.remote import Pace
from tests.corpus.sources.crawler.helpers import read_archives
from tests.corpus.sources.helpers import Dying, configure, extract, page, response, sentence, warc_record
from tests.corpus.sources.web import Reply, with_ranges
from tests.support.jobs import build
from tests.support.proxy import HTTP_FAULTS, FaultyProxy
from tests.support.shared import shared_data
from tests.support.training import execute

CRAWL, LATER = "CC-MAIN-2024-22", "CC-MAIN-2024-26"
LABELS = ["nld", "eng", "eng,nld", "deu", ""]
FILES = 4


def publish(crawl):
    """The files of a crawl, by path."""
    files, rows = {}, []
    for number in range(FILES):
        stem = f"crawl-data/{crawl}/segments/1715971057216.39/%s/CC-MAIN-20240517233122-{number:05d}.%s.gz"
        warc = wet = gzip.compress(warc_record(b"isPartOf: a crawl", "", "warcinfo", "application/warc-fields"))
        for position, label in enumerate(LABELS):
            url, text = f"http://example.org/{crawl}/{number}/{position}", sentence(f"{crawl}/{number}/{position}")
            found = json.dumps({"languages": [{"code-iso-639-3": code} for code in label.split(",") if code]})
            metadata = warc_record(f"languages-cld2: {found}\r\n".encode(), url, "metadata", "application/warc-fields")
            warc += gzip.compress(warc_record(b"GET / HTTP/1.1\r\n\r\n", url, "request"))
            member = gzip.compress(response(page(text), url=url))
            rows.append((label or None, stem % ("warc", "warc"), len(warc), len(member)))
            warc += member + gzip.compress(metadata)
            header = f"\r\nWARC-Identified-Content-Language: {label}" if label else ""
            wet += gzip.compress(warc_record(text.encode(), url, "conversion", f"text/plain{header}"))
        files |= {stem % ("warc", "warc"): warc, stem % ("wet", "warc.wet"): wet}
    columns = ["content_languages", "warc_filename", "warc_record_offset", "warc_record_length"]
    pq.write_table(pa.table(list(zip(*rows, strict=True)), columns), index := io.BytesIO(), row_group_size=8)
    for subset, content in (("crawldiagnostics", b"never read"), ("warc", index.getvalue())):
        files[f"cc-index/table/cc-main/warc/crawl={crawl}/subset={subset}/part-00000.c000.gz.parquet"] = content
    for listing, end in (("warc", ".warc.gz"), ("wet", ".wet.gz"), ("cc-index-table", ".parquet")):
        paths = "".join(f"{path}\n" for path in files if path.endswith(end))
        files[f"crawl-data/{crawl}/{listing}.paths.gz"] = gzip.compress(paths.encode())
    return files


PUBLISHED = publish(CRAWL) | publish(LATER)
FIRST = next(iter(PUBLISHED))


def texts(positions=range(5), files=range(FILES), crawls=(CRAWL,)):
    return [sentence(f"{crawl}/{file}/{position}") for crawl in crawls for file in files for position in positions]


@pytest.fixture
def mirror(site):
    return site({f"/{path}": with_ranges(content) for path, content in PUBLISHED.items()})


@pytest.fixture
def proxy(mirror):
    with FaultyProxy(mirror.url) as proxy:
        yield proxy


def download(mirror, languages=(), **source):
    return extract({"commoncrawl": CRAWL, "base_url": getattr(mirror, "url", mirror)} | source, languages=languages)


@pytest.mark.parametrize("format", ["warc", "wet"])
def test_other_languages_are_counted_and_unlabelled_pages_kept(mirror, format):
    assert download(mirror, format=format).texts == texts()
    dutch = download(mirror, ["nl"], format=format)
    assert (dutch.texts, dutch.dropped) == (texts([0, 2, 4]), {"language_label": 2 * FILES})
    assert download(mirror, ["nl", "und"], format=format).texts == texts()


def test_several_crawls_and_a_limit_on_files(mirror):
    assert download(mirror, commoncrawl=[CRAWL, LATER], max_files=2).texts == texts(files=[0, 2], crawls=[CRAWL, LATER])
    assert len(mirror.log) == 6


def test_the_index_fetches_only_the_matching_records(mirror, monkeypatch):
    monkeypatch.setattr("orchestrator.corpus.sources.commoncrawl._POINTERS_PER_TASK", 3)
    dutch = download(mirror, ["nl"], use_index=True)
    assert (dutch.texts, dutch.dropped) == (texts([0, 2]), {"language_label": 3 * FILES})
    spans = [request.headers["Range"][6:].split("-") for request in mirror.log if request.path.endswith(".warc.gz")]
    assert len(spans) == 2 * FILES and all(int(stop) - int(start) < 400 for start, stop in spans)


@pytest.mark.parametrize("use_index", [False, True])
def test_throttling_and_cut_bodies_lose_and_repeat_nothing(proxy, short_pauses, use_index):
    proxy.stall_seconds = 0.01
    for where in ("paths.gz", ".parquet" if use_index else "00001.warc.gz", FIRST):
        proxy.plan(["forbidden", *HTTP_FAULTS], where)
    assert download(proxy, ["de"], use_index=use_index).texts == texts([3] if use_index else [3, 4])
    starts = [int(request.headers["Range"][6:].split("-")[0]) for request in proxy.log if FIRST in request.path]
    assert not proxy.pending and starts[0] == starts[-2] < starts[-1]


@pytest.mark.parametrize("where", ["paths.gz", ".parquet", ".warc.gz"])
def test_a_spell_of_403_is_ridden_out_politely(proxy, where):
    proxy.plan(["forbidden"], where)
    assert download(proxy, ["de"], use_index=True).texts == texts([3])
    (failed,) = (request for request in proxy.log if request.fault)
    again = [request.time for request in proxy.log if request.path == failed.path and request.time > failed.time]
    assert again[0] - failed.time >= 1
    assert all(request.headers["User-Agent"].startswith("orchestrator") for request in proxy.log)


def test_throttling_that_lasts_is_a_resumable_stop(proxy, short_pauses):
    proxy.outage(60, "throttled", ".warc.gz")
    with retry_for(0.05), pytest.raises(StoppedError, match="HTTP 403"):
        download(proxy)


@pytest.mark.parametrize("keep_warc", [False, True])
@pytest.mark.parametrize(("workers", "gap"), [(1, 0.025), (2, 0.05), (64, 0.05)])
def test_the_workers_that_have_a_task_share_the_rate(proxy, monkeypatch, keep_warc, workers, gap):
    monkeypatch.setattr("orchestrator.corpus.sources.commoncrawl._POINTERS_PER_TASK", 6)
    paces = []
    monkeypatch.setattr("orchestrator.corpus.sources.commoncrawl.Pace", lambda rate: paces.append(rate) or Pace(rate))
    source = {"commoncrawl": CRAWL, "base_url": proxy.url, "use_index": True, "keep_warc": keep_warc}
    config = configure(source | {"requests_per_second": 40}, languages=["nl", "en"], workers=workers)
    step = source_steps(config)[0]
    with tempfile.TemporaryDirectory() as store:
        build(step.needs[0] if keep_warc else step, config, store)
    assert paces == [1 / gap] * 2


def test_pages_are_asked_for_at_a_limited_rate_which_a_failure_halves(proxy):
    download(proxy, ["nl", "en"], use_index=True, keep_warc=False)
    *_, lookup = (request for request in proxy.log if request.path.endswith(".parquet"))
    assert proxy.count(".warc.gz") == 12 and proxy.log[-1].time - lookup.time >= 11 / 100
    pace, times = Pace(100), []
    with suppress(OSError), pace.request():
        failed_at = time.monotonic()
        raise OSError
    for _ in range(2):
        with pace.request():
            times.append(time.monotonic())
    assert times[0] - failed_at >= 1 and times[1] - failed_at >= 1.019


def test_from_s3_and_from_a_folder(any_store):
    for path, content in publish(CRAWL).items():
        Folder(any_store).write(path, content)
    assert download(any_store, ["de"], max_files=1).texts == texts([3, 4], [0])
    assert download(any_store, ["de"], use_index=True).texts == texts([3])


def test_a_resumed_download_asks_for_nothing_twice(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.corpus.sources.commoncrawl._POINTERS_PER_TASK", 1)
    source = {"commoncrawl": CRAWL, "base_url": mirror.url, "use_index": True, "keep_warc": True}
    config, compute, result = configure(source, languages=["nl", "en"]), Dying(), None
    while not result:
        with suppress(KeyboardInterrupt):
            result = build(source_steps(config)[0].needs[0], config, tmp_path, compute)
    assert list(read_archives(file.url for file in result.files_under("")).values()) == [*map(page, texts([0, 1, 2]))]
    assert sum(path.endswith(".warc.gz") for path in mirror.paths) == 3 * FILES


def test_a_file_that_is_short_at_its_source_is_used_only_when_that_is_allowed(mirror):
    mirror.pages[f"/{FIRST}"] = with_ranges(PUBLISHED[FIRST][:-300])
    with pytest.raises(InputError, match="cut off"):
        download(mirror)
    downloaded = download(mirror, allow_truncated=True)
    assert downloaded.dropped == {"damaged": 1, "truncated": 1} and len(downloaded.texts) == len(texts()) - 1


@pytest.mark.parametrize(("format", "name"), [("warc", "whirlwind.warc.gz"), ("wet", "whirlwind.warc.wet.gz")])
def test_published_records(site, format, name):
    listing, content = f"/crawl-data/{CRAWL}/{format}.paths.gz", shared_data(f"web/formats/{name}").read_bytes()
    mirror = site({listing: gzip.compress(b"file"), "/file": content})
    assert "Escopete" in download(mirror, ["es"], format=format).texts[0]
    with pytest.raises(InputError, match="1 of its 1 records were dropped as language_label"):
        download(mirror, ["nl"], format=format)


def test_labels_are_mapped_to_our_codes():
    pairs = {"zho": "zh", "heb": "he", "nor": "no", "nno": "nn", "tgl": "tl", "jav": "jv", "fas": "fa", "ceb": "ceb"}
    assert all(mentions(f"eng,{label}", [code]) for label, code in pairs.items())
    assert not mentions("afr,?", ["nl"])


def test_a_finished_download_needs_no_network(mirror, tmp_path):
    file = tmp_path / "crawl.yaml"
    source = {"commoncrawl": CRAWL, "base_url": mirror.url, "keep_warc": True}
    file.write_text(json.dumps({"corpus": {"sources": [source], "filters": [], "dedup": []}}))
    execute(orchestrator.load(file, [f"store={tmp_path}", "corpus.extractor=fast"]))
    mirror.log.clear()
    # As in a config of the first release, which always kept them.
    changes = ["corpus.extractor=precise", "corpus.sources.0.keep_warc=null"]
    again = execute(orchestrator.load(file, [f"store={tmp_path}", *changes]))
    assert not mirror.log and again.result("corpus").summary["documents_out"] == len(texts())
    assert len(read_archives(tmp_path.glob("commoncrawl/*/warc/*"))) == len(texts())


@pytest.mark.parametrize("use_index", [False, True])
def test_only_text_is_kept_and_next_months_crawl_is_all_that_is_fetched(mirror, tmp_path, use_index):
    def build_from(*crawls):
        source = {"commoncrawl": crawls, "base_url": mirror.url, "use_index": use_index}
        config = configure(source, languages=["en"], filters=[], dedup=[])
        mirror.log.clear()
        return execute(config.model_copy(update={"store": str(tmp_path)}), "corpus")

    first = build_from(CRAWL).result("corpus").summary
    second = build_from(CRAWL, LATER).result("corpus").summary
    assert mirror.paths and all(LATER in path for path in mirror.paths)
    assert [second[key] for key in ("documents_in", "documents_out")] == [40, 2 * first["documents_out"]]
    assert not list(tmp_path.glob("**/*.gz"))


@pytest.mark.parametrize(
    ("source", "languages", "expected"),
    [
        ({}, ["nl"], True),
        ({"base_url": "s3://commoncrawl"}, ["nl", "de"], True),
        ({}, ["en"], False),
        ({}, [], False),
        ({"max_files": 9}, ["nl"], False),
        ({"commoncrawl": "CC-MAIN-2017-04"}, ["nl"], False),
        ({"base_url": "/mirror"}, ["nl"], False),
    ],
)
def test_the_index_is_used_by_default_where_it_exists_and_pays(source, languages, expected):
    (step,) = source_steps(configure({"commoncrawl": CRAWL} | source, languages=languages))
    assert step.settings["corpus.sources.use_index"] is expected


@pytest.mark.parametrize(
    ("pages", "source", "message", "key"),
    [
        ({}, {"commoncrawl": "CC-MAIN-2024-23"}, "2024-23/warc.paths.gz: there is no such file", "commoncrawl"),
        ({"warc.paths.gz": Reply(status=403)}, {}, "HTTP 403", "base_url"),
        ({"warc.paths.gz": b"<html>"}, {}, "not a list of files", "base_url"),
        ({".parquet": with_ranges(b"PAR1 and no more")}, {"use_index": True}, "not a readable Parquet", "base_url"),
        ({".parquet": b"PAR1"}, {"use_index": True}, "no range requests", "use_index"),
    ],
)
def test_a_wrong_name_or_mirror_is_an_input_error(mirror, short_pauses, monkeypatch, pages, source, message, key):
    monkeypatch.setattr("orchestrator.corpus.sources.commoncrawl._LISTING_RETRY_SECONDS", 0.05)
    mirror.pages.update({path: reply for end, reply in pages.items() for path in mirror.pages if path.endswith(end)})
    with pytest.raises(InputError, match=message) as failure:
        download(mirror, ["nl"], **source)
    assert failure.value.key == f"corpus.sources.0.{key}"


def test_config_errors():
    for source, message in [
        ({"commoncrawl": "2024-22"}, "not the name of a crawl"),
        ({"commoncrawl": []}, "not the name of a crawl"),
        ({"format": "wet", "use_index": True}, "WARC files only"),
        ({"max_bytes": "1GB", "keep_warc": True}, "set `max_files` too"),
    ]:
        with pytest.raises(ValidationError, match=message):
            configure({"commoncrawl": CRAWL} | source)
    with pytest.raises(InputError, match=r"needs `corpus\.languages`"):
        source_steps(configure({"commoncrawl": CRAWL, "use_index": True}))[0].find_inputs()
