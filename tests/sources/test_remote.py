"""Files behind HTTP and hf://, on a server at loopback."""

import gzip
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.sources.helpers import extract, jsonl
from tests.sources.test_extract import TEXTS, as_parquet

FILES = {"data/a.jsonl.gz": gzip.compress(jsonl(TEXTS), 1), "data/b.parquet": as_parquet(500), "README.md": b"A card."}


def describe(name):
    return {"type": "file", "path": name, "size": len(FILES[name]), "oid": hashlib.sha1(FILES[name]).hexdigest()}


class Hub(BaseHTTPRequestHandler):
    """One dataset, at the addresses that the Hugging Face Hub uses. Files under /plain/ come without ranges."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name = next((name for name in FILES if path.endswith(name)), None)
        if "/tree/main" in path:
            folder = path.partition("/tree/main")[2].strip("/")
            entries = [describe(name) for name in FILES if os.path.dirname(name) == folder]
            folders = [] if folder else [{"type": "directory", "path": "data", "oid": "0" * 40}]
            self.answer(json.dumps(entries + folders).encode())
        elif name and path.startswith("/plain/"):
            self.answer(FILES[name])
        elif name:
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            body = FILES[name][int(span[1]) : int(span[2]) + 1] if span else FILES[name]
            self.answer(body, 206 if span else 200, {"ETag": describe(name)["oid"], "Accept-Ranges": "bytes"})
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
def test_http(server, folder, name, target, monkeypatch):
    monkeypatch.setattr("orchestrator.sources.extract.task_bytes", lambda files: target)
    assert extract(f"{server}/{folder}/{name}").texts == TEXTS


def test_a_hugging_face_dataset(server, tmp_path):
    # In a process of its own, because huggingface_hub reads its address once, on import.
    code = "from tests.sources.helpers import extract; print(len(extract('hf://datasets/owner/set/data/*').texts))"
    environment = {"HF_ENDPOINT": server, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    assert int(
        subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=environment)
    ) == 2 * len(TEXTS)
