"""Files behind HTTP, S3 and hf://, on servers at loopback."""

import gzip
import hashlib
import json
import os
import random
import re
import socket
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from pathlib import Path
from urllib.parse import unquote, urlsplit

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
from tests.support.training import execute

FILES = {"data/a.jsonl.gz": gzip.compress(jsonl(TEXTS), 1), "data/b.parquet": as_parquet(500), "README.md": b"A card."}


def describe(name):
    return {"type": "file", "path": name, "size": len(FILES[name]), "oid": hashlib.sha1(FILES[name]).hexdigest()}


class Hub(BaseHTTPRequestHandler):
    """One dataset, at the addresses that the Hugging Face Hub uses. Files under /plain/ come without ranges."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name = next((name for name in FILES if path.endswith(name)), None)
        if "/resolve/main/" in path:  # As if there had been a push since the files were listed.
            self.answer(b"Other text than was planned.")
        elif "/tree/" in path:
            folder = path.partition("/tree/")[2].partition("/")[2].strip("/")
            entries = [describe(name) for name in FILES if os.path.dirname(name) == folder]
            folders = [] if folder else [{"type": "directory", "path": "data", "oid": "0" * 40}]
            self.answer(json.dumps(entries + folders).encode())
        elif name and path.startswith("/plain/"):
            self.answer(FILES[name])
        elif name:
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            body = FILES[name][int(span[1]) : int(span[2]) + 1] if span else FILES[name]
            headers = {"ETag": describe(name)["oid"], "Accept-Ranges": "bytes"}
            if span:
                headers["Content-Range"] = f"bytes {span[1]}-{int(span[1]) + len(body) - 1}/{len(FILES[name])}"
            self.answer(body, 206 if span else 200, headers)
        else:
            self.answer(json.dumps({"id": "owner/set", "sha": "1" * 40}).encode())

    do_HEAD = do_GET

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("target", [40_000, 1 << 30], ids=["cut", "whole"])
@pytest.mark.parametrize("name", ["data/a.jsonl.gz", "data/b.parquet"])
@pytest.mark.parametrize("folder", ["ranges", "plain"])
@pytest.mark.slow
def test_http(server, folder, name, target, monkeypatch):
    monkeypatch.setattr("orchestrator.corpus.sources.extract.task_bytes", lambda files: target)
    assert extract(f"{server}/{folder}/{name}").texts == TEXTS


@pytest.mark.slow
def test_a_hugging_face_dataset_is_read_at_the_commit_that_was_planned(server, tmp_path):
    # In a process of its own, because huggingface_hub reads its address once, on import.
    code = (
        "from tests.corpus.sources.helpers import extract; print(len(extract('hf://datasets/owner/set/data/*').texts))"
    )
    environment = {"HF_ENDPOINT": server, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    assert int(
        subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[3], env=environment)
    ) == 2 * len(TEXTS)


@pytest.mark.parametrize("ranges", [True, False])
def test_any_run_of_faults_gives_the_same_bytes(site, short_pauses, ranges):
    chance = random.Random(0)
    data = chance.randbytes(3 << 20)

    def unreliably(request):
        whole = with_ranges(data)(request) if ranges else Reply(data)
        return chance.choice([whole, Reply(status=503), *(replace(whole, cut_at=at) for at in (0, 100, 700_000))])

    server = site({"/file": unreliably})
    for _ in range(3):
        with open_input(f"{server.url}/file") as stream:
            assert stream.seekable() == ranges and stream.read() == data
        start = chance.randrange(len(data))
        assert read_range(f"{server.url}/file", start, 200_000) == data[start : start + 200_000]
    assert len(server.log) > 15


def test_an_empty_file_and_a_server_that_stays_busy(site, short_pauses):
    server = site({"/empty": with_ranges(b""), "/busy": Reply(status=503)})
    assert open_input(f"{server.url}/empty").read() == b""
    with retry_for(0.05), pytest.raises(StoppedError, match="/busy does not answer: HTTP 503"):
        open_input(f"{server.url}/busy", wait=True)


@pytest.fixture
def impatience(monkeypatch, short_pauses):
    monkeypatch.setattr("orchestrator.store.remote._FIRST_CONTACT_SECONDS", 0.1)
    monkeypatch.setattr("orchestrator.store.remote._FIRST_SILENCE_SECONDS", 1)


@pytest.mark.parametrize("use", [find_files, orchestrator.load])
@pytest.mark.slow
def test_a_server_that_gives_no_file_is_reported_with_the_cause(site, impatience, use):
    server = site({"/busy": Reply(status=429, headers={"Retry-After": "3600"}), "/secret": Reply(status=403)})
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        causes = {
            f"{server.url}/busy": "does not answer: HTTP 429",
            f"{server.url}/secret": "HTTP 403",
            f"{server.url}/absent": "no file matches|HTTP 404",
            f"http://127.0.0.1:{silent.getsockname()[1]}/a": "does not answer: timed out",
            f"http://127.0.0.1:{closed.getsockname()[1]}/a": "does not answer: Connection refused",
        }
        for url, cause in causes.items():
            with pytest.raises(InputError, match=cause):
                use(url)


def test_configs_and_block_lists_ride_out_faults(site, short_pauses, tmp_path):
    def flaky(data):
        replies = cycle([Reply(status=503), Reply(data, cut_at=3), Reply(data)])
        return lambda request: next(replies)

    server = site({"/list": flaky(b"# A comment.\ntwo\n"), "/a": flaky(jsonl(["one", "two"]))})
    server.pages["/c.yaml"] = flaky(b"corpus: {sources: [a], filters: [{word_blocklist: {lists: list}}], dedup: []}")
    config = orchestrator.load(f"{server.url}/c.yaml", {"store": tmp_path})
    assert execute(config, "corpus").result("corpus").summary["dropped"] == {"word_blocklist.listed": 1}


def test_a_file_on_a_server_is_identified_by_its_etag_or_else_by_its_content(site, tmp_path):
    (tmp_path / "a").write_bytes(data := b"some text")
    tagged = {"ETag": '"tag"'}
    server = site({"/ranges": with_ranges(data), "/tagged": Reply(data, headers=tagged), "/bare": Reply([data])})
    digests = {"ranges": str(hash(data)), "tagged": "tag", "bare": find_files(f"{tmp_path}/a")[0].digest}
    for name, digest in digests.items():
        assert find_files(url := f"{server.url}/{name}") == [InputFile(url, len(data), digest)]


def test_throttling_after_a_read_is_not_taken_for_a_change(site, short_pauses):
    data = FILES["data/a.jsonl.gz"]
    sound, busy, gone = Reply(data, headers={"ETag": "1"}), Reply(status=503), Reply(status=404)
    server = site({"/a": in_turn(sound, busy, sound, busy, busy, busy, sound), "/b": in_turn(sound, sound, gone)})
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
