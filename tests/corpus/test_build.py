import json
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest

from orchestrator.corpus.steps import corpus_step
from orchestrator.errors import InputError
from orchestrator.steps.job import Progress
from tests.corpus.helpers import DUTCH, ENGLISH, real_texts
from tests.support.jobs import InProcess, build

DEFAULTS = {"filters": ["fineweb"], "dedup": ["exact", "minhash"]}


class InOrder(InProcess):
    def map(self, function, tasks, workers=None):
        return enumerate(map(function, tasks))


def test_the_result_describes_itself(corpus):
    built = corpus(
        [ENGLISH, "", "too short", DUTCH, ENGLISH], real_texts("de-news", 5), languages=["en", "de"], **DEFAULTS
    )
    stats = json.loads(built.result.files["stats.json"].read())
    assert stats | {key: built.stats[key] for key in ("shards", "origins")} == built.stats
    assert list(stats["dropped"].items()) == [("empty", 1), ("language.other", 2), ("duplicate.exact", 1)]
    assert stats["languages"] == {"de": 5, "en": 1}
    assert [(shard["source"], shard["documents"]) for shard in built.stats["shards"]] == [(0, 1), (1, 5)]
    assert (
        stats["bytes_out"]
        == sum(shard["bytes"] for shard in built.stats["shards"])
        == len("".join(built.texts).encode())
    )
    first = built.documents[0]
    assert (first["text"], first["url"], first["language"], first["source"]) == (ENGLISH, "0", "en", "source-0")
    assert first["language_score"] > 0.9


def test_each_reason_has_a_bounded_sample_with_value_and_threshold(corpus, tiny_shards):
    built = corpus([ENGLISH] + [f"Text number {index}." for index in range(60)], filters=["gopher_quality"])
    sample = built.rejects("gopher_quality.min_words")
    assert len({reject["text"] for reject in sample}) == len(sample) == 20
    assert {(reject["value"], reject["threshold"]) for reject in sample} == {(3, 50)}


@pytest.mark.parametrize(
    ("settings", "key", "reason"),
    [
        ({"languages": ["fi"]}, "corpus.languages", "language.other"),
        ({"filters": ["c4", {"gopher_quality": {"min_words": 500}}]}, "corpus.filters.1.gopher_quality", "min_words"),
    ],
)
def test_filters_that_leave_nothing_say_which_dropped_most(corpus, settings, key, reason):
    with pytest.raises(InputError, match=rf"none of the 3 documents is left: .*{reason} dropped most") as raised:
        corpus([ENGLISH, DUTCH, "short"], **DEFAULTS | settings)
    assert raised.value.key == key


def test_text_in_another_language_does_not_pass_for_a_corpus(corpus, monkeypatch):
    with pytest.raises(InputError, match="known to be in fi, and 2 are in others") as raised:
        corpus([ENGLISH, DUTCH, "12 + 34"], languages=["fi"])
    assert raised.value.key == "corpus.languages"
    notes = []
    monkeypatch.setattr(Progress, "note", lambda self, message: notes.append(message))
    corpus([ENGLISH, DUTCH, DUTCH, DUTCH], languages=["en"])
    assert notes == ["75% of the documents of source-0 are not in corpus.languages: en"]


def test_a_near_total_loss_is_pointed_out(corpus, monkeypatch):
    notes = []
    monkeypatch.setattr(Progress, "note", lambda self, message: notes.append(message))
    corpus([ENGLISH], ["short"] * 19, filters=["gopher_quality"])
    assert "dropped 95% of the documents, most as gopher_quality.min_words" in notes[0]
    assert "No document of source-1 is left" in notes[1]


def test_the_order_of_tasks_changes_no_byte(corpus, tiny_shards):
    texts = real_texts("en-news-reuters", 40) * 2
    settings = {"filters": ["gopher"], "dedup": ["exact", "minhash", "span"], "shuffle_lines": True}
    assert corpus(texts, **settings).result.manifest == corpus(texts, compute=InOrder(), **settings).result.manifest


def test_only_the_task_of_a_damaged_file_is_done_again(corpus, tiny_shards):
    built = corpus(real_texts("en-news-reuters", 20) * 2, dedup=["minhash"])
    folder = Path(built.url)
    keys = folder / "index/keys/0-3"
    content = keys.read_bytes()
    keys.write_bytes(content[:-1])
    before = {path: path.stat().st_ino for path in folder.glob("work/documents/*")}
    again = build(corpus_step(built.config), built.config, folder.parent)
    assert (again.manifest, keys.read_bytes()) == (built.result.manifest, content)
    assert [path.name for path, inode in before.items() if path.stat().st_ino != inode] == ["0-3"]


def test_lines_are_shuffled_over_shards_but_within_their_source_and_language(corpus, tiny_shards):
    def numbered(text, count):
        return ["\n".join(f"{line} {index}" for line in text.split("\n")) for index in range(count)]

    def lines(built):
        return [(row["source"], row["language"], line) for row in built.documents for line in row["text"].split("\n")]

    sources = numbered(ENGLISH, 30) + numbered(DUTCH, 12), numbered(ENGLISH, 3)
    plain, shuffled = corpus(*sources), corpus(*sources, shuffle_lines=True)
    assert (plain.stats["lines_shuffled"], shuffled.stats["lines_shuffled"]) == (False, True)
    assert Counter(lines(shuffled)) == Counter(lines(plain))
    assert {document["url"] for document in shuffled.documents} == {None}
    origins = [int(line.split()[-1]) for _, _, line in lines(shuffled)[:180]]
    assert sum(a == b for a, b in pairwise(origins)) < 15
    assert {origin // 5 for origin in origins[:30]} == set(range(6))
    assert corpus(*sources, shuffle_lines=True, data_seed=1).texts != shuffled.texts
