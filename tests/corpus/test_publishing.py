"""A corpus in `datasets`, its card, and the preview of one."""

import gzip
import json

import pytest
from huggingface_hub import DatasetCard

from orchestrator.preview import findings
from orchestrator.preview.tokens import tokens_per_byte
from orchestrator.tokenization.encoder import open_encoder
from orchestrator.tokenization.text import Vocabulary
from tests.corpus.helpers import DUTCH, ENGLISH, real_texts, write_jsonl
from tests.corpus.sources.test_commoncrawl import CRAWL, publish
from tests.support.cli import status_of
from tests.support.shared import shared_data
from tests.tokenization.helpers import Held, documents, settings_of


@pytest.mark.slow
def test_datasets_loads_the_folder_of_a_corpus(corpus, tiny_shards, tmp_path):
    import datasets

    built = corpus([DUTCH, ENGLISH, DUTCH], real_texts("de-news", 12), dedup=["exact"], filters=["fineweb"])
    for options in ({"cache_dir": str(tmp_path / "cache")}, {"streaming": True}):
        assert list(datasets.load_dataset(built.url, split="train", **options)) == built.documents


def test_the_card_lists_sources_rules_and_counts_but_no_path_and_no_markup(corpus, tmp_path):
    (words := tmp_path / "secret-list").write_text("harbour\n")
    own = {"path": write_jsonl(tmp_path / "b.jsonl", [ENGLISH, DUTCH]), "name": "<b>[x](y)|\nz", "filters": ["junk"]}
    filters = [{"word_blocklist": {"lists": str(words)}}, {"gopher_quality": {"min_words": 7}}]
    config = corpus([DUTCH, ENGLISH], filters=filters, dedup=["exact"]).config.model_dump()
    config["corpus"]["sources"].append(own)
    (file := tmp_path / "c.yaml").write_text(json.dumps({"store": "store", "corpus": config["corpus"]}))
    assert status_of(["run", file]) == 0
    (path,) = tmp_path.glob("store/corpus/*/README.md")
    card = DatasetCard.load(path)
    assert (
        sorted(card.data.language) == ["en", "nl"]
        and str(tmp_path) not in card.content
        and "secret" not in card.content
    )
    for row in (
        "| source-0 | path | 2 | 1 |",
        r"| \<b\>\[x\](y)\| z | path | 2 | 1 |",
        "min_words 7,",
        "| duplicate.exact | 1 |",
    ):
        assert row in card.text


def preview(folder, capsys, **corpus):
    (file := folder / "c.yaml").write_text(json.dumps({"store": "store", "corpus": corpus}))
    assert status_of(["preview", file, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_preview_shows_both_sides_of_a_threshold_as_text_and_builds_nothing(tmp_path, capsys):
    texts = [" ".join(["<script>", "ann@example.org", *["word"] * count]) for count in range(20)]
    filters = [
        {"gopher_quality": {"min_words": 10, "min_stop_words": 0, "min_alphabetic_words": 0}},
        "mask_personal_data",
    ]
    found = preview(tmp_path, capsys, sources=[write_jsonl(tmp_path / "a.jsonl", texts)], filters=filters, dedup=[])
    rule = found["rules"][0]
    assert (rule["rule"], rule["dropped"], found["documents_out"]) == ("gopher_quality.min_words", 8, 12)
    assert [[one["value"] for one in rule[side]] for side in ("dropped_examples", "kept_examples")] == [
        [9, 8, 7],
        [10, 11, 12],
    ]
    (page,) = (path for path in (tmp_path / "store").rglob("*") if path.is_file())
    assert "&lt;script&gt; &lt;email&gt;" in page.read_text() and "<script>" not in page.read_text()


@pytest.mark.parametrize("name", ["fi-tdt", "zh-wikipedia"])
def test_a_preview_expects_the_tokens_that_the_vocabulary_then_gives(name):
    texts = documents(name, 100_000)
    size, encoder = len("".join(texts).encode()), open_encoder(*learnt_on(texts))
    (rate,) = tokens_per_byte([texts], size, 3000)
    assert rate * size == pytest.approx(sum(len(encoder(text).ids) for text in texts), rel=0.1)


def learnt_on(texts):
    files = settings_of("bpe", vocab_size=3000).learn_files("\n".join(texts))
    return {name: Held(content) for name, content in files.items()}, Vocabulary(3000)


@pytest.mark.slow
def test_a_preview_that_runs_out_of_time_still_estimates_the_whole(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(findings, "SECONDS", 1)
    content = gzip.decompress(shared_data("corpus/en-news-abc.jsonl.gz").read_bytes())
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(content, 1) * 100)
    found = preview(tmp_path, capsys, sources=["a.jsonl.gz"], dedup=[])
    assert found["sampled"] <= 2000
    assert found["documents_in"] == pytest.approx(100 * content.count(b"\n"), rel=0.25)
    assert found["bytes_out"] == pytest.approx(100 * sum(map(len, real_texts("en-news-abc", None))), rel=0.25)


def test_a_preview_streams_common_crawl_and_leaves_out_what_is_not_crawled_yet(tmp_path, capsys):
    for name, content in publish(CRAWL).items():
        (path := tmp_path / "mirror" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    sources = [
        {"commoncrawl": CRAWL, "base_url": "mirror", "max_files": 2},
        {"crawl": {"seeds": ["https://a.example/"]}},
    ]
    found = preview(tmp_path, capsys, sources=sources, filters=[], dedup=[])
    assert found["documents_in"] == 10 and found["notes"][0].startswith("source-1 is left out")
