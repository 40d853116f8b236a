"""A file that has lost an unknown number of records stops the run, unless its source allows that."""

import bz2
import gzip
import json
import lzma
import random

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import InputError
from tests.corpus.sources.helpers import (
    arrow,
    extract,
    extract_bytes,
    jsonl,
    parquet,
    tarred,
    warc_record,
    write_files,
    zipped,
)

TEXTS = [f"{number} {random.Random(number).randbytes(600).hex()}" for number in range(240)]
FILES = {f"{number:03d}.txt": text.encode() for number, text in enumerate(TEXTS)}
WET = [warc_record(text.encode(), kind="conversion", content_type="text/plain") for text in TEXTS]
WHOLE = {
    "gzip": gzip.compress(jsonl(TEXTS)),
    "zstd": zstandard.compress(jsonl(TEXTS), 1),
    "bz2": bz2.compress(jsonl(TEXTS), 1),
    "xz": lzma.compress(jsonl(TEXTS), preset=0),
    "csv.gz": gzip.compress("\n".join(["text", *TEXTS]).encode()),
    "csv": "".join(["id,text\n", *(f'{at},"{text}"\n' for at, text in enumerate(TEXTS))]).encode(),
    "jsonl": jsonl(TEXTS),
    "json": json.dumps([{"text": text} for text in TEXTS]).encode(),
    "json.gz": gzip.compress(json.dumps({"data": [{"text": text} for text in TEXTS]}).encode()),
    "wet": b"".join(WET),
    "wet.gz": b"".join(map(gzip.compress, WET)),
    "arrow": arrow({"text": TEXTS}),
    "tar": tarred(FILES),
    "tar.gz": gzip.compress(tarred(FILES)),
    "zip": zipped(FILES),
    "feather": arrow({"text": TEXTS}, stream=False),
    "parquet": parquet({"text": TEXTS}),
}
INDEX_AT_THE_END = ("zip", "feather", "parquet")


@pytest.mark.parametrize("name", WHOLE)
def test_a_cut_off_file_is_used_only_when_that_is_allowed(name, tmp_path):
    assert extract_bytes(WHOLE[name]).texts == TEXTS
    write_files(tmp_path, {"a": jsonl(["sound"]), "b": WHOLE[name][: len(WHOLE[name]) * 61 // 100]})
    with pytest.raises(InputError, match=r"/b: .*cut off.*how much is lost is unknown") as error:
        extract(tmp_path)
    assert error.value.key == "corpus.sources.0.allow_truncated"

    result = extract({"path": str(tmp_path), "allow_truncated": True})
    assert result.dropped["truncated"] >= 1
    kept = result.texts[1:]
    assert kept == TEXTS[: len(kept)]
    assert name in INDEX_AT_THE_END or len(kept) > len(TEXTS) / 4


@pytest.mark.parametrize("name", ["gzip", "zstd", "bz2", "xz", "tar.gz", "zip"])
@settings(max_examples=6, derandomize=True, deadline=None)
@given(lost=st.integers(1, 30) | st.integers(1, 140_000))
@pytest.mark.slow
def test_no_cut_goes_unnoticed(name, lost):
    with pytest.raises(InputError, match="cut off"):
        extract_bytes(WHOLE[name][:-lost], {"max_damaged_share": 1})


def test_what_a_failed_download_leaves(tmp_path):
    write_files(tmp_path, {"part-0.jsonl.gz": gzip.compress(jsonl(["sound"])), "part-1.jsonl.gz": b""})
    with pytest.raises(InputError, match=r"part-1\.jsonl\.gz: the file is cut off"):
        extract(tmp_path)
    assert extract({"path": str(tmp_path), "allow_truncated": True}).dropped == {"truncated": 1}


def test_a_tar_archive_that_ends_between_two_files():
    with pytest.raises(InputError, match="cut off"):
        extract_bytes(tarred({"a": b"First words.", "b": b"More words."})[:1024])


def test_a_dump_that_ends_between_two_pages():
    with pytest.raises(InputError, match="ends before the dump does"):
        extract_bytes(b"<mediawiki>\n<page><revision><text>Words.</text></revision></page>\n")


@pytest.mark.parametrize("in_member", [240, 60])
def test_a_corrupt_member_with_many_records_is_not_counted_as_one(in_member):
    members = [bytearray(gzip.compress(jsonl(TEXTS[at : at + in_member]))) for at in range(0, 240, in_member)]
    members[len(members) // 2][5000] ^= 0xFF
    with pytest.raises(InputError, match="how much is lost is unknown"):
        extract_bytes(b"".join(members))


def test_a_file_that_is_read_in_spans(monkeypatch):
    monkeypatch.setattr("orchestrator.corpus.sources.extract.task_bytes", lambda files: 40_000)
    for name in ("wet.gz", "jsonl", "parquet"):
        with pytest.raises(InputError, match="cut off"):
            extract_bytes(WHOLE[name][:-100])
