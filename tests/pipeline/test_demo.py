import json

import pyarrow.parquet as pq
import pytest

import orchestrator
from orchestrator.errors import InputError
from orchestrator.store.demo import NAMES, content_of
from orchestrator.store.inputs import find_files, open_input
from tests.support.demo import CORPUS, hash_of
from tests.support.training import execute


def test_the_demos_corpus_is_the_same_everywhere_and_its_copies_and_junk_are_gone(tmp_path):
    corpus = execute(orchestrator.load("quickstart", {"store": tmp_path}), until="corpus").result("corpus")
    assert hash_of(corpus) == CORPUS
    pages = content_of("pages.warc")
    dropped = corpus.summary["dropped"]
    assert dropped["duplicate.exact"] >= 0.9 * pages.count(b"//mirror.example") > 100
    assert dropped["duplicate.minhash"] >= 0.9 * pages.count(b"//reprints.example") > 50
    urls = filter(None, pq.read_table(f"{corpus.url}/documents")["url"].to_pylist())
    assert {url.split("/")[2] for url in urls if url.startswith("http")} <= {"speeches.example", "reprints.example"}


def test_no_held_out_text_is_trained_on():
    held_out = [json.loads(line)["text"] for line in content_of("held-out.jsonl").splitlines()]
    speeches = {json.loads(line)["id"].partition("/")[0] + "/" for line in content_of("held-out.jsonl").splitlines()}
    assert len(held_out) > 400
    assert not any(name.encode() in content_of(file) for name in speeches for file in ("pages.warc", "speeches.jsonl"))


def test_the_files_are_found_and_read_as_any_others():
    files = find_files("demo://*")
    assert [file.url for file in files] == [f"demo://{name}" for name in sorted(NAMES)]
    with open_input("demo://presidents.tsv") as stream:
        assert stream.readline() == b"1790\tpresident\tGeorge Washington\n"
    with pytest.raises(InputError, match="no file matches"):
        find_files("demo://absent.txt")
