"""The step as a whole: identity, damage, spreading work, and bounds."""

import gzip
import io
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

from orchestrator.config.schema import Config
from orchestrator.corpus.sources import extract as extraction
from orchestrator.corpus.sources.extract import load_records
from orchestrator.corpus.steps import source_steps
from orchestrator.errors import InputError
from tests.corpus.sources.helpers import configure, extract, extract_bytes, jsonl, tarred, warc_record
from tests.support.jobs import InProcess, build
from tests.support.training import execute

TEXTS = [f"{number} {random.Random(number).randbytes(400).hex()}" for number in range(1500)]


def settings_of(source, **corpus):
    return source_steps(configure(source, **corpus))[0].settings


def test_settings_hold_what_shapes_the_text_and_nothing_else():
    plain = settings_of("a")
    assert settings_of({"path": "b", "name": "n", "weight": 2}, data_seed=1, workers=3, max_damaged_share=1) == plain
    for change in ({"text_field": "t"}, {"split": "line"}, {"format": "csv"}, {"encoding": "cp1250"}, {"max_bytes": 9}):
        assert settings_of({"path": "a"} | change) != plain
    assert settings_of("a", extractor="precise") != plain
    assert settings_of({"path": "a", "sample": 0.5}) != settings_of({"path": "a", "sample": 0.5}, data_seed=1)


@pytest.mark.parametrize(
    ("source", "place", "message"),
    [
        ({"pth": "a"}, (), "did you mean 'path'"),
        ({"weight": 2}, (), "needs one of the keys"),
        ({"path": "a", "docstrings": True}, (), "two entries"),
        ({"path": "a", "text_feild": "b"}, ("text_feild",), "did you mean 'text_field'"),
        ({"path": "a", "encoding": "hex"}, ("encoding",), "not a known character set"),
        ({"docstrings": False}, ("docstrings",), "should be true"),
    ],
)
def test_mistakes_in_a_source(source, place, message):
    with pytest.raises(ValidationError, match=message) as error:
        configure(source)
    assert error.value.errors()[0]["loc"] == ("corpus", "sources", 0, *place)


def test_planning_imports_nothing_heavy():
    code = "import sys, orchestrator.corpus.steps; print({'numpy', 'pyarrow', 'lxml', 'resiliparse'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_ids_are_unique_and_do_not_depend_on_the_path(tmp_path):
    for name in ("one/a", "one/b", "two/x", "two/y"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(jsonl(["same", "same"]))
    one = extract(tmp_path / "one")
    assert one == extract(tmp_path / "two")
    assert (len({row["id"] for row in one.rows}), len(one.summary["shards"])) == (4, 1)


@pytest.mark.parametrize(
    ("good", "bad", "share", "stops"),
    [(2, 1, None, False), (1, 2, None, True), (200, 10, None, False), (100, 10, None, True), (2, 1, 0.05, True),
     (1000, 1, 0, True), (1, 20, 1, False)],
)  # fmt: skip
def test_the_share_of_damage(tmp_path, good, bad, share, stops):
    (path := tmp_path / "data").write_bytes(jsonl(["a"] * good) + b"{oops\n" * bad)
    corpus = {} if share is None else {"max_damaged_share": share}
    if stops:
        with pytest.raises(InputError, match=f"{path}, line {good + 1}: it is not valid JSON") as error:
            extract(path, **corpus)
        assert error.value.key == "corpus.max_damaged_share"
    else:
        assert extract(path, **corpus).dropped == {"damaged": bad}


def test_a_file_of_garbage_is_not_hidden_by_a_large_source(tmp_path):
    (tmp_path / "good").write_bytes(jsonl(["a"] * 1000))
    (tmp_path / "bad").write_bytes(jsonl(["a"]) + b"{oops\n" * 10)
    with pytest.raises(InputError, match="10 of the 11 records of this file"):
        extract(tmp_path)


def test_a_file_that_changes_leaves_nothing_to_resume_from(tmp_path):
    (path := tmp_path / "data").write_bytes(jsonl(["old"]))

    class Changing(InProcess):
        def map(self, *arguments):
            path.write_bytes(jsonl(["new"]))
            return super().map(*arguments)

    config = configure(str(path))
    with pytest.raises(InputError, match="changed while it was being read"):
        build(source_steps(config)[0], config, tmp_path / "store", Changing())
    assert not list(tmp_path.glob("store/**/receipts/reading*/*"))


def as_parquet(rows_in_group):
    pq.write_table(pa.table({"text": TEXTS}), sink := io.BytesIO(), row_group_size=rows_in_group)
    return sink.getvalue()


def as_wet():
    kinds = (f"conversion\r\nWARC-Record-ID: <urn:n:{number}>" for number in range(len(TEXTS)))
    return [warc_record(text.encode(), kind=next(kinds), content_type="text/plain") for text in TEXTS]


HUGE = {
    "jsonl": (lambda: jsonl(TEXTS), False),
    "jsonl.gz": (lambda: gzip.compress(jsonl(TEXTS), 1), True),
    "csv": (lambda: "\n".join(["text", *TEXTS]).encode(), True),
    "parquet": (lambda: as_parquet(50), False),
    "parquet-one-group": (lambda: as_parquet(None), True),
    "wet.gz": (lambda: b"".join(map(gzip.compress, as_wet())), False),
    "wet-without-ids": (lambda: b"".join(gzip.compress(one.replace(b"Record-ID", b"X")) for one in as_wet()), True),
    "wet-one-member": (lambda: gzip.compress(b"".join(as_wet()), 1), True),
}


@pytest.fixture
def small_tasks(monkeypatch):
    monkeypatch.setattr("orchestrator.corpus.sources.extract.task_bytes", lambda total: 40_000)


@pytest.mark.parametrize("name", HUGE)
def test_one_huge_file_spreads_over_many_tasks(name, small_tasks, monkeypatch):
    make, is_copied = HUGE[name]
    loaded = []
    monkeypatch.setattr(
        "orchestrator.corpus.sources.extract.load_records", lambda c: loaded.append(c) or load_records(c)
    )
    result = extract_bytes(make())
    assert (result.texts, result.dropped) == (TEXTS, {})
    assert len(result.summary["shards"]) >= 10
    assert bool(loaded) == is_copied


@pytest.mark.parametrize("name", [*HUGE, "tar"])
def test_copies_in_a_huge_file_have_ids_of_their_own_wherever_it_is_cut(name, monkeypatch):
    monkeypatch.setitem(globals(), "TEXTS", TEXTS[:200] * 3)
    data = tarred({"a": jsonl(TEXTS), "b": jsonl(TEXTS)}) if name == "tar" else HUGE[name][0]()
    found = []
    for size in (10_000, 25_000, 1 << 30):
        monkeypatch.setattr("orchestrator.corpus.sources.extract.task_bytes", lambda total, size=size: size)
        found.append(extract_bytes(data))
    cut, recut, whole = ([row["id"] for row in result.rows] for result in found)
    assert cut == recut == whole and len(set(whole)) == len(whole) >= 600
    assert len(found[0].summary["shards"]) > len(found[2].summary["shards"])


@pytest.mark.parametrize(("pack", "place"), [(bytes, "line 21 after byte 800550"), (gzip.compress, "line 1001")])
def test_damage_in_a_huge_file_is_placed(pack, place, small_tasks):
    assert len(jsonl(TEXTS[:980])) == 800550
    with pytest.raises(InputError, match=f"{place}: it is not valid JSON"):
        extract_bytes(pack(jsonl(TEXTS[:1000]) + b"{oops\n" + jsonl(TEXTS[1000:])), {"max_damaged_share": 0})


def test_a_task_with_much_text_writes_several_shards(monkeypatch):
    monkeypatch.setattr(extraction, "SHARD_BYTES", 100_000)
    result = extract_bytes(jsonl(TEXTS))
    assert result.texts == TEXTS
    assert max(shard["bytes"] for shard in result.summary["shards"]) < 101_000


def test_a_sample_follows_the_seed():
    first, again, other = (extract_bytes(jsonl(TEXTS), {"data_seed": seed}, sample=0.2) for seed in (1, 1, 2))
    assert first == again
    assert first.texts != other.texts
    assert 250 < len(first.texts) < 350
    assert set(first.dropped) == {"not_sampled"}


def test_a_size_cap_keeps_the_first_documents_and_stops_reading(small_tasks):
    result = extract_bytes(jsonl(TEXTS), max_bytes="200KB")
    count = len(result.texts)
    assert result.texts == TEXTS[:count]
    assert sum(map(len, TEXTS[:count])) <= 200_000 < sum(map(len, TEXTS[: count + 1]))
    assert result.summary["documents_in"] < len(TEXTS) / 2


def test_a_folder_that_holds_the_store_does_not_feed_on_it(tmp_path):
    (tmp_path / "a.txt").write_text("Some text.")
    corpus = {"sources": [str(tmp_path)], "filters": [], "dedup": []}
    config = Config.model_validate({"store": str(tmp_path / "store"), "corpus": corpus})
    assert [execute(config, "corpus").stages["corpus"]["cached"] for _ in range(2)] == [False, True]
