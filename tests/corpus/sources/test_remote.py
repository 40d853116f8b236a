"""Files behind HTTP and S3, on servers at loopback."""

import gzip
import random
import socket

import pytest

import orchestrator
from orchestrator.errors import InputError, StoppedError
from orchestrator.store.filesystem import retry_for
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import InputFile, find_files, open_input
from orchestrator.store.remote import read_range
from tests.corpus.sources.helpers import extract, jsonl
from tests.corpus.sources.test_extract import TEXTS, as_parquet
from tests.corpus.sources.web import Reply, in_turn, with_ranges
from tests.support.proxy import HTTP_FAULTS
from tests.support.training import execute

FILES = {"data/a.jsonl.gz": gzip.compress(jsonl(TEXTS), 1), "data/b.parquet": as_parquet(500)}


@pytest.mark.parametrize("target", [40_000, 1 << 30], ids=["cut", "whole"])
@pytest.mark.parametrize("name", ["data/a.jsonl.gz", "data/b.parquet"])
@pytest.mark.parametrize("folder", ["ranges", "plain"])
@pytest.mark.slow
def test_http(site, folder, name, target, monkeypatch):
    monkeypatch.setattr("orchestrator.corpus.sources.extract.task_bytes", lambda files: target)
    server = site({f"/ranges/{name}": with_ranges(FILES[name]), f"/plain/{name}": FILES[name]})
    assert extract(f"{server.url}/{folder}/{name}").texts == TEXTS


@pytest.mark.parametrize("ranges", [True, False])
def test_any_run_of_faults_gives_the_same_bytes(behind_proxy, ranges):
    chance = random.Random(0)
    data = chance.randbytes(3 << 20)
    proxy = behind_proxy({"/file": with_ranges(data) if ranges else data})
    proxy.plan(chance.choices([*HTTP_FAULTS, None, None], k=60))
    while proxy.pending:
        with open_input(f"{proxy.url}/file") as stream:
            assert stream.seekable() == ranges and stream.read() == data
        start = chance.randrange(len(data))
        assert read_range(f"{proxy.url}/file", start, 200_000) == data[start : start + 200_000]
    assert set(proxy.injected) == set(HTTP_FAULTS)


def test_an_empty_file(site):
    assert open_input(f"{site({'/empty': with_ranges(b'')}).url}/empty").read() == b""


@pytest.fixture
def impatience(monkeypatch, short_pauses):
    monkeypatch.setattr("orchestrator.store.remote._FIRST_CONTACT_SECONDS", 0.1)
    monkeypatch.setattr("orchestrator.store.remote._FIRST_SILENCE_SECONDS", 0.3)
    monkeypatch.setattr("orchestrator.store.remote.BUSY_AT_FIRST_CONTACT_SECONDS", 0.2)


@pytest.mark.parametrize("use", [find_files, orchestrator.load])
@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        ("too_many", StoppedError, "does not answer: HTTP 429"),
        ("throttled", StoppedError, "does not answer: HTTP 403"),
        ("forbidden", InputError, "HTTP 403"),
        ("denied", InputError, "HTTP 403 AccessDenied"),
        ("not_implemented", InputError, "HTTP 501"),
        ("stall", InputError, "does not answer: timed out"),
        (None, InputError, "no file matches|HTTP 404"),
    ],
)
def test_a_server_that_gives_no_file_is_reported_with_the_cause(behind_proxy, impatience, use, fault, kind, cause):
    (proxy := behind_proxy({})).outage(60, fault)
    with pytest.raises(kind, match=cause):
        use(f"{proxy.url}/a")


def test_a_closed_port_is_a_wrong_address(impatience):
    with socket.socket() as closed, pytest.raises(InputError, match="does not answer: Connection refused"):
        closed.bind(("127.0.0.1", 0))
        find_files(f"http://127.0.0.1:{closed.getsockname()[1]}/a")


@pytest.mark.parametrize("fault", ["forbidden", "throttled", "slow_down"])
def test_a_known_address_that_stays_busy_is_a_resumable_stop(behind_proxy, fault):
    (proxy := behind_proxy({})).outage(60, fault)
    with retry_for(0.05), pytest.raises(StoppedError, match="/a does not answer: HTTP"):
        open_input(f"{proxy.url}/a", wait=True)


def test_configs_and_block_lists_ride_out_faults(behind_proxy, tmp_path):
    text = b"corpus: {sources: [a], filters: [{word_blocklist: {lists: list}}], dedup: []}"
    server = behind_proxy({"/list": b"# A comment.\ntwo\n", "/a": jsonl(["one", "two"]), "/c.yaml": text})
    server.plan(["slow_down", "cut_response", None] * 50)
    config = orchestrator.load(f"{server.url}/c.yaml", {"store": tmp_path})
    assert execute(config, "corpus").result("corpus").summary["dropped"] == {"word_blocklist.listed": 1}


def test_a_file_on_a_server_is_identified_by_its_etag_or_else_by_its_content(site, tmp_path):
    (tmp_path / "a").write_bytes(data := b"some text")
    tagged = {"ETag": '"tag"'}
    server = site({"/ranges": with_ranges(data), "/tagged": Reply(data, headers=tagged), "/bare": Reply([data])})
    digests = {"ranges": str(hash(data)), "tagged": "tag", "bare": find_files(f"{tmp_path}/a")[0].digest}
    for name, digest in digests.items():
        assert find_files(url := f"{server.url}/{name}") == [InputFile(url, len(data), digest)]


def test_throttling_after_a_read_is_not_taken_for_a_change(behind_proxy):
    sound = Reply(FILES["data/a.jsonl.gz"], headers={"ETag": "1"})
    server = behind_proxy({"/a": sound, "/b": in_turn(sound, sound, Reply(status=404))})
    server.plan([None, "slow_down", None, "slow_down", "forbidden", "throttled"], "/a")
    assert extract(f"{server.url}/a").texts == TEXTS
    with pytest.raises(InputError, match="changed while it was being read"):
        extract(f"{server.url}/b")


@pytest.mark.slow
def test_s3_through_throttling_and_cut_bodies(bucket, s3_proxy, short_pauses):
    for name in ("data/a.jsonl.gz", "data/b.parquet"):
        Folder(bucket).write(name, FILES[name])
    s3_proxy.plan(["slow_down", "throttled", "cut_response", None, "cut_request", "cut_response"], "GET [^?]*$")
    assert extract(f"{bucket}/data").texts == 2 * TEXTS
    assert not s3_proxy.pending
