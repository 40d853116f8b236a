"""What the driver holds, and what a resume reads."""

import json
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.schema import Config
from orchestrator.corpus.sources import extract
from orchestrator.data.shards import parts_of, token_counts
from orchestrator.steps import pages
from orchestrator.store import inputs
from orchestrator.store.folder import Folder, StoredFile
from tests.corpus.helpers import write_jsonl
from tests.support.jobs import InProcess
from tests.support.training import execute


@given(count=st.integers(0, 100), page=st.integers(2, 5))
def test_a_paged_list_has_a_short_top_and_all_its_entries(tmp_path_factory, count, page):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pages, "PAGE", page)
        folder = Folder(str(tmp_path_factory.mktemp("pages")))
        top = pages.paged(range(count), folder, "list")
    found = pages.Pages(folder.url, top)
    assert len(top) <= page and list(found) == [found[index] for index in range(len(found))] == list(range(count))


class Weighing(InProcess):
    """Notes the most that the driver sends for a phase, and receives from one of its many tasks."""

    largest = 0

    def map(self, function, tasks, workers=None):
        for index, outcome in super().map(function, tasks, workers):
            received = len(pickle.dumps(outcome)) * (len(tasks) > 1)
            self.largest = max(self.largest, received, len(pickle.dumps((function, tasks))))
            yield index, outcome


def config_of(folder, **sections):
    corpus = {"sources": [str(folder / "text")], "filters": []}
    return Config.model_validate({"store": str(folder / "store"), "corpus": corpus, **sections})


@pytest.mark.slow
def test_nine_times_the_shards_take_no_more_of_the_driver_or_the_manifest(tmp_path, tiny_shards, monkeypatch):
    monkeypatch.setattr("orchestrator.steps.job.KEPT_OF_A_LIST", 1)
    sizes = []
    for shards in (9, 81):
        (folder := tmp_path / f"{shards:02d}").mkdir()
        texts = [f"Text number {number % (4 * shards)}." for number in range(5 * shards)]
        write_jsonl(folder / "text", texts)
        result = execute(config_of(folder), "corpus", compute=(compute := Weighing())).result("corpus")
        assert sum(shard["documents"] for shard in result.shards) == result.summary["documents_out"] == 4 * shards
        assert len(result.files_under("documents/")) == len(result.shards) >= 0.8 * shards
        sizes.append((compute.largest, len(json.dumps(result.manifest))))
    assert all(large < 1.3 * small for small, large in zip(*sizes, strict=True)), sizes


@pytest.mark.slow
def test_the_tokens_of_a_paged_corpus_are_all_there(tmp_path, tiny_shards, monkeypatch):
    monkeypatch.setattr("orchestrator.data.shards._COUNTS_AT_ONCE", 3)
    write_jsonl(tmp_path / "text", [f"word{number} and text number {number * 7919}" for number in range(60)])
    tokens = execute(config_of(tmp_path, tokenizer={"kind": "bpe", "vocab_size": 300}), "tokens").result("tokens")
    parts = parts_of(tokens, "train")
    assert len(parts) >= 12 > len(tokens.summary["parts"]["train"]) and all(part.file.read() for part in parts)
    assert (
        sum(part.stop - part.start for part in parts)
        == (token_counts(tokens) - 1).sum()
        == tokens.summary["tokens"]["train"]
    )


class Stopping(InProcess):
    def __init__(self, phase, after):
        super().__init__()
        self.phase, self.left = phase, after

    def map(self, function, tasks, workers=None):
        for outcome in super().map(function, tasks, workers):
            yield outcome
            self.left -= self.phase in function.receipts
            if not self.left:
                raise KeyboardInterrupt


def test_a_resume_reads_neither_the_finished_files_nor_what_was_made_of_them(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(inputs, "_SETTLED_AFTER_SECONDS", 0)
    monkeypatch.setattr(extract, "task_bytes", lambda total: 100)
    (tmp_path / "text").mkdir()
    for number in range(10):
        write_jsonl(tmp_path / f"text/{number}.jsonl", [f"Text number {number}."])
    with pytest.raises(KeyboardInterrupt):
        execute(config_of(tmp_path), "corpus", compute=Stopping("reading", 9))
    hashed, read, hash_of, read_all = [], [], inputs._content_hash, StoredFile.read
    monkeypatch.setattr(inputs, "_content_hash", lambda path: hashed.append(path.name) or hash_of(path))
    monkeypatch.setattr(StoredFile, "read", lambda file: read.append(file.url) or read_all(file))
    with pytest.raises(KeyboardInterrupt):
        execute(config_of(tmp_path), "corpus", compute=Stopping("planning", 2))
    assert (hashed, read) == (["0.jsonl"], [])


def test_a_file_that_was_damaged_before_a_resume_is_made_again(tmp_path):
    write_jsonl(tmp_path / "text", ["one", "two", "one"])
    with pytest.raises(KeyboardInterrupt):
        execute(config_of(tmp_path), "corpus", compute=Stopping("filtering", 1))
    (file,) = Path(tmp_path, "store").glob("corpus/*/work/documents/*")
    file.write_bytes(file.read_bytes()[::-1])
    assert execute(config_of(tmp_path), "corpus").result("corpus").summary["documents_out"] == 2
