"""Builds a source's step in process, and writes small archives."""

import gzip
import io
import json
import tarfile
import tempfile
import zipfile
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.config.schema import Config
from orchestrator.corpus.steps import source_steps
from tests.support.jobs import InProcess, build


@dataclass
class Extracted:
    summary: dict
    rows: list

    @property
    def texts(self):
        return [row["text"] for row in self.rows]

    @property
    def dropped(self):
        return self.summary["dropped"]


class Dying(InProcess):
    """Dies after each task that it has not died after before, and then comes back with another size."""

    def __init__(self):
        super().__init__()
        self.deaths = set()

    def cpus(self):
        return 3 - len(self.deaths) % 3

    def map(self, function, tasks, workers=None):
        for index, outcome in super().map(function, tasks, workers):
            if (function.receipts, index) not in self.deaths:
                self.deaths.add((function.receipts, index))
                raise KeyboardInterrupt
            yield index, outcome


def configure(source, data_seed=0, **corpus):
    return Config.model_validate(
        {"data_seed": data_seed, "corpus": {"sources": [source], "extractor": "fast"} | corpus}
    )


def extract(source, compute=None, **corpus):
    """Also checks all that the step promises of any result."""
    config = configure(source if isinstance(source, dict) else str(source), **corpus)
    with tempfile.TemporaryDirectory() as store:
        result = build(source_steps(config)[0], config, store, compute)
        summary, rows = result.summary, []
        assert [shard["name"] for shard in summary["shards"]] == sorted(result.files)
        for shard in summary["shards"]:
            part = pq.read_table(result.files[shard["name"]].url).to_pylist()
            assert (len(part), sum(len(row["text"].encode()) for row in part)) == (shard["documents"], shard["bytes"])
            rows += part
    assert summary["documents_in"] - sum(summary["dropped"].values()) == summary["documents_out"] == len(rows)
    assert len({row["id"] for row in rows}) == len({(row["id"], row["text"]) for row in rows})
    assert all(row["text"].strip() for row in rows)
    return Extracted(summary, rows)


def extract_bytes(data, corpus=None, **source):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        return extract({"path": file.name} | source, **corpus or {})


def jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def parquet(columns, **options):
    pq.write_table(pa.table(columns), sink := io.BytesIO(), **options)
    return sink.getvalue()


def arrow(columns, stream=True):
    table, sink = pa.table(columns), io.BytesIO()
    with (pa.ipc.new_stream if stream else pa.ipc.new_file)(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=20)
    return sink.getvalue()


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def sentence(number):
    return f"Paragraph {number} tells how the river rose in the night and carried the old wooden bridge away."


def page(text):
    return f"<html><body><nav><a href='/'>Home</a></nav><article><p>{text}</p></article></body></html>".encode()


def warc_record(block, url="http://example.org/", kind="response", content_type="application/http"):
    header = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nContent-Type: {content_type}\r\n"
    return f"{header}Content-Length: {len(block)}\r\n\r\n".encode() + block + b"\r\n\r\n"


def response(body, headers="Content-Type: text/html", status=200, url="http://example.org/"):
    return warc_record(f"HTTP/1.1 {status} X\r\n{headers}\r\n\r\n".encode() + body, url)


def members(count):
    return [gzip.compress(response(page(sentence(number))), mtime=0) for number in range(count)]
