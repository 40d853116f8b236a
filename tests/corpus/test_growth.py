"""A corpus that grows cleans only what is new, and has the documents of one that is built at once."""

import json
import random
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from orchestrator.config.schema import Config
from orchestrator.corpus.filtering import FilterChain
from orchestrator.corpus.sources import listing
from orchestrator.corpus.sources.extract import Converter
from orchestrator.errors import InputError
from orchestrator.pipeline.forecast import forecast
from orchestrator.pipeline.planning import make_plan
from tests.corpus.helpers import real_texts, write_jsonl
from tests.corpus.junk import articles
from tests.corpus.sources.helpers import Dying
from tests.support.training import execute


class Project:
    def __init__(self, folder, monkeypatch):
        self.folder, self.extracted, self.filtered = folder, [], []
        for owner, name, log in ((Converter, "__call__", self.extracted), (FilterChain, "failure", self.filtered)):
            method = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *given, log=log, method=method: log.append(1) or method(*given))

    def add(self, name, texts):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        return write_jsonl(path, texts)

    def config(self, *sources, name="grown", **corpus):
        sources = [str(self.folder / one) if isinstance(one, str) else one for one in sources]
        return Config.model_validate({"store": str(self.folder / name), "corpus": {"sources": sources, **corpus}})

    def build(self, *sources, compute=None, **settings):
        self.extracted.clear(), self.filtered.clear()
        return execute(self.config(*sources, **settings), "corpus", compute=compute).result("corpus")

    def assert_as_rebuilt(self, grown, *sources, **settings):
        shutil.rmtree(self.folder / "rebuilt", ignore_errors=True)
        rebuilt = self.build(*sources, name="rebuilt", **settings)
        assert rows(grown, "documents/") == rows(rebuilt, "documents/")
        assert sorted(map(repr, rows(grown, "duplicates/"))) == sorted(map(repr, rows(rebuilt, "duplicates/")))
        assert grown.files["stats.json"].read() == rebuilt.files["stats.json"].read()
        assert all(file.read() for file in grown.files.values())


def rows(result, folder):
    return [row for file in result.files_under(folder) for row in pq.read_table(file.url).to_pylist()]


@pytest.fixture
def project(tmp_path, monkeypatch):
    return Project(tmp_path, monkeypatch)


def with_copies(draw, count, earlier):
    """New texts, copies, near copies and texts that share a line, which also join `earlier`."""
    texts = []
    for _ in range(count):
        words = [f"w{draw.randrange(10**6)}" for _ in range(40)]
        if earlier and (kind := draw.randrange(5)) < 3:
            words = draw.choice(earlier).split(" ") + [[], [words[0]], ["\n", *words]][kind]
        earlier.append(" ".join(words))
        texts.append({"text": earlier[-1], "url": f"https://example.org/{draw.randrange(200)}"})
    return texts


@pytest.mark.slow
@pytest.mark.parametrize("dedup", [["exact", "minhash"], ["url", "line"], []], ids=["default", "parts", "none"])
def test_a_new_file_and_then_a_new_source(project, tiny_shards, dedup):
    draw, seen = random.Random(str(dedup)), []
    project.add("crawl/1.jsonl", with_copies(draw, 30, seen))
    first = project.build("crawl", dedup=dedup)
    project.add("crawl/2.jsonl", with_copies(draw, 8, seen))
    assert "It grows" in forecast(project.config("crawl", dedup=dedup))["stages"]["corpus"]["reason"]
    second = project.build("crawl", dedup=dedup)
    assert (len(project.extracted), len(project.filtered)) == (8, 8)
    shutil.rmtree(first.url)
    assert project.build("crawl", dedup=dedup, compute="no cluster").url == second.url

    texts = [record | {"by": "Ann"} for record in with_copies(draw, 9, seen)]
    sources = ("crawl", {"path": project.add("books.jsonl", texts), "keep_fields": ["by"]})
    third = project.build(*sources, dedup=dedup)
    assert (len(project.extracted), len(project.filtered)) == (9, 9)
    project.assert_as_rebuilt(third, *sources, dedup=dedup)
    assert project.build("crawl", dedup=dedup, compute="no cluster").url == second.url


def test_the_sources_after_one_that_grows_are_cleaned_again(project):
    project.add("a/1.jsonl", ["one", "two"]), project.add("b.jsonl", ["two", "three", "four"])
    project.build("a", "b.jsonl")
    project.add("a/2.jsonl", ["three"])
    grown = project.build("a", "b.jsonl")
    assert (len(project.extracted), len(project.filtered)) == (1, 4)
    assert [(row["text"], row["cluster_size"]) for row in rows(grown, "documents/")] == [
        ("one", 1),
        ("two", 2),
        ("three", 2),
        ("four", 1),
    ]
    project.assert_as_rebuilt(grown, "a", "b.jsonl")


@pytest.mark.parametrize("change", [{"dedup": ["exact"]}, {"languages": ["en"]}, {"shuffle_lines": True}])
def test_other_settings_and_restart_build_anew(project, change):
    project.add("a.jsonl", ["one"]), project.add("b.jsonl", ["two"])
    project.build("a.jsonl")
    assert make_plan(project.config("a.jsonl", "b.jsonl")).steps["corpus"].extended
    assert not make_plan(project.config("a.jsonl", "b.jsonl"), restart=True).steps["corpus"].extended
    assert not make_plan(project.config("a.jsonl", "b.jsonl", **change)).steps["corpus"].extended
    assert not make_plan(project.config("b.jsonl", "a.jsonl")).steps["corpus"].extended


@pytest.mark.slow
def test_profiles_are_kept_and_a_new_language_gets_one(project):
    german, turkish = real_texts("de-news", 60), articles("tr-xquad")
    project.add("a.jsonl", german[:30]), project.add("b.jsonl", german[30:] + turkish[:2])
    project.add("c.jsonl", turkish[2:30])
    first = project.build("a.jsonl", filters=["fineweb"]).summary["profiles"]
    assert project.build("a.jsonl", "b.jsonl", filters=["fineweb"]).summary["profiles"] == first
    grown = project.build("a.jsonl", "b.jsonl", "c.jsonl", filters=["fineweb"])
    assert len(project.filtered) == 32 + 28 and list(grown.summary["profiles"]) == ["de_Latn", "tr_Latn"]
    same = {"filters": ["fineweb"], "profiles_from": f"{grown.url}/profiles.json"}
    project.assert_as_rebuilt(grown, "a.jsonl", "b.jsonl", "c.jsonl", **same)


def test_growth_resumes_and_names_a_damaged_file_of_the_earlier_corpus(project):
    project.add("a.jsonl", ["one", "two"]), project.add("b.jsonl", ["two", "three"])
    project.build("a.jsonl")
    compute, grown = Dying(), None
    while not grown:
        try:
            grown = project.build("a.jsonl", "b.jsonl", compute=compute)
        except KeyboardInterrupt:
            assert len(project.filtered) <= 2
    project.assert_as_rebuilt(grown, "a.jsonl", "b.jsonl")
    Path(grown.files_under("documents/")[0].url).write_bytes(b"")
    with pytest.raises(InputError, match=r"parquet is damaged.*--restart"):
        project.build("a.jsonl", "b.jsonl", project.add("c.jsonl", ["four"]))


@pytest.mark.slow
def test_a_source_of_many_files_is_one_input_and_grows_too(project, tiny_shards, monkeypatch):
    monkeypatch.setattr(listing, "MANY_FILES", 5)
    for number in range(4):
        project.add(f"many/{number:02d}.jsonl", [f"text {number}"])
    project.build("many")
    for added in (range(4, 20), range(20, 23)):
        for number in added:
            project.add(f"many/{number:02d}.jsonl", [f"text {number % 21}"])
        grown = project.build("many")
        assert len(project.extracted) == len(added)
    lock = json.loads((project.folder / "grown/runs" / project.config("many").name / "lock.json").read_text())
    assert len(lock["steps"]["extract-0"]["inputs"]) == 2
    project.assert_as_rebuilt(grown, "many")
    project.add("many/03.jsonl", ["changed"])
    assert "changed" in [row["text"] for row in rows(project.build("many"), "documents/")]


@pytest.mark.slow
def test_nothing_stays_of_a_file_that_is_removed_from_many(project, monkeypatch):
    def rejects():
        result = project.build("many", filters=["gopher"], languages=[])
        return b"".join(file.read() for file in result.files_under("rejects/"))

    monkeypatch.setattr(listing, "MANY_FILES", 5)
    for number in range(7):
        project.add(f"many/{number}.jsonl", real_texts("en-news-abc", 35)[number::7])
    project.add("many/0-private.jsonl", ["a secret"])
    assert b"a secret" in rejects()
    (project.folder / "many/0-private.jsonl").unlink()
    assert b"a secret" not in rejects()
