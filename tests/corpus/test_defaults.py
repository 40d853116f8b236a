"""With nothing but sources set, web pages are cleaned as FineWeb's were, and other text loses only junk."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.cli.output import describe_corpus
from orchestrator.config.loading import load
from orchestrator.corpus.steps import corpus_step
from orchestrator.errors import InputError
from tests.corpus.helpers import DUTCH, ENGLISH, cleaner, config_of, lid176, real_texts, rule_that_drops, write_jsonl
from tests.corpus.sources.helpers import page, response
from tests.support.jobs import build
from tests.support.shared import shared_data

NOTES = ["Pt c/o chest pain x2d. BP 150/90, HR 88.", "No fever. Wound dry.", "ECG: sinus rhythm"]
SHORT_PAGE = "The shop is closed on Monday, and it opens again on Tuesday morning at nine, as it always has done."


def cleaned(folder, *sources, **corpus):
    config = config_of(sources, **{"extractor": "fast", **corpus})
    result = build(corpus_step(config), config, folder)
    return pq.read_table(f"{result.url}/documents"), result.summary


@pytest.fixture
def mixed(tmp_path):
    """One folder with two pages and three notes."""
    (folder := tmp_path / "mixed").mkdir()
    pages = (page(ENGLISH.replace("\n", "</p><p>")), page(SHORT_PAGE))
    (folder / "a.warc").write_bytes(b"".join(map(response, pages)))
    write_jsonl(folder / "b.jsonl", NOTES)
    return folder


def test_web_filters_apply_to_the_pages_of_a_source_and_not_to_its_other_text(tmp_path, mixed):
    table, stats = cleaned(tmp_path, str(mixed))
    assert table["text"].to_pylist() == [ENGLISH, *NOTES]
    assert list(stats["dropped"].values()) == [1]


def test_a_preset_that_is_written_out_applies_to_all_text(tmp_path, mixed):
    assert cleaned(tmp_path, str(mixed), filters=["fineweb"])[0]["text"].to_pylist() == [ENGLISH]


def test_the_filters_of_a_source_win_and_each_source_is_counted(tmp_path, mixed):
    (tmp_path / "words").write_text("fever\n")
    own = [{"word_blocklist": {"lists": str(tmp_path / "words")}}]
    notes = {"path": str(mixed / "b.jsonl"), "name": "notes", "filters": own}
    table, stats = cleaned(tmp_path, str(mixed / "a.warc"), notes, filters=["fineweb"])
    assert table["text"].to_pylist() == [ENGLISH, NOTES[0], NOTES[2]]
    assert stats["sources"][1] == {
        "name": "notes",
        "documents_in": 3,
        "documents_out": 2,
        "bytes_in": 77,
        "bytes_out": 57,
        "dropped": {"word_blocklist.listed": 1},
    }
    for key in ("documents_in", "documents_out", "bytes_in", "bytes_out"):
        assert stats[key] == sum(source[key] for source in stats["sources"])
    assert list(describe_corpus(stats))[-1].split() == ["notes", "3", "2", "77", "B", "57", "B", "74.0%"]
    del stats["sources"]
    assert list(describe_corpus(stats))[-1].split() == ["3", "kept"]


def test_the_source_whose_filter_leaves_nothing_is_blamed(tmp_path, mixed):
    with pytest.raises(InputError) as raised:
        cleaned(tmp_path, {"path": str(mixed / "b.jsonl"), "filters": ["gopher_quality"]})
    assert raised.value.key == "corpus.sources.0.filters.0.gopher_quality"


def without_web(table):
    return table.select([name for name in table.column_names if name != "web"])


@pytest.mark.parametrize(("file", "format", "texts"), [("a.warc", "warc", [ENGLISH]), ("b.jsonl", "auto", NOTES)])
def test_shards_that_do_not_say_what_is_a_web_page(tmp_path, mixed, monkeypatch, file, format, texts):
    write = pq.write_table
    monkeypatch.setattr(pq, "write_table", lambda table, *rest, **options: write(without_web(table), *rest, **options))
    assert cleaned(tmp_path, {"path": str(mixed / file), "format": format})[0]["text"].to_pylist() == texts


@pytest.mark.parametrize("shuffle_lines", [False, True])
def test_ids_and_fields_reach_shards_that_load_as_one_table(tmp_path, tiny_shards, shuffle_lines):
    records = [{"id": "same", "row": n, "meta": {"ward": f"w{n}"}, "text": f"Ward rules\nNote {n}"} for n in range(12)]
    notes = {"path": write_jsonl(tmp_path / "a.jsonl", records), "keep_fields": ["row", "meta.ward"]}
    books = {"path": write_jsonl(tmp_path / "b.jsonl", [{"id": 7, "by": "Ann", "text": DUTCH}]), "keep_fields": ["by"]}
    table, _ = cleaned(tmp_path, notes, books, dedup=["exact", "line"], shuffle_lines=shuffle_lines)
    expected = [("same", str(n), f"w{n}", None) for n in range(12)] + [("7", None, None, "Ann")]
    found = [tuple(row.values()) for row in table.select(["id", "row", "meta.ward", "by"]).to_pylist()]
    assert found == ([(row[0], None, None, None) for row in expected] if shuffle_lines else expected)
    assert len({pq.read_schema(path) for path in tmp_path.glob("corpus/documents/*")}) == 1


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("----- ***** ===== |||||", "junk.min_content"),
        ("\ufffd\ufffdP\ufffd\x01\ufffd\ufffdk\x02\ufffd", "junk.max_unreadable"),
        ("buy cheap pills now " * 100, "junk.max_repeated"),
        ("点击这里" * 200, "junk.max_repeated"),
        ("a" * 200, "junk.max_repeated"),
        ("ok", None),
        ("😂😂😂 👍", None),
        ("nooooooooooo!!!", None),
        ("1987 12.5 13.1\n1988 14.0 15.2", None),
        ("for (;;) { if (a[i++] != b[--j]) { return; } }", None),
        ("| a | b |\n|---|---|\n| 1 | 2 |", None),
        (f"{DUTCH}\n" + "Row, row, row your boat, gently down the stream.\n" * 8, None),
    ],
)
def test_only_real_junk_goes(text, rule):
    assert rule_that_drops(text, "auto") == rule


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.text())
def test_the_default_never_edits_text_that_is_no_web_page(text):
    document, failure = cleaner("auto", languages=["nl"])(text)
    assert document.text == text
    json.dumps(failure, allow_nan=False)


def test_a_sample_of_every_file_of_clean_text_is_kept():
    for path in shared_data("corpus").glob("*.jsonl.gz"):
        texts = real_texts(path.name.partition(".")[0], 1500 if "tweets" in path.name else 15)
        clean = cleaner("auto", languages=[path.name[:2]])
        assert sum(len(text) for text in texts if not clean(text)[1]) >= 0.97 * sum(map(len, texts)), path.name


@pytest.mark.parametrize("model", [{}, {"language_model": str(lid176())}], ids=["cld2", "fasttext"])
def test_doubtful_text_stays_and_text_that_is_clearly_in_another_language_goes(model):
    clean = cleaner("auto", languages=["it"], **model)
    for text in ("Roma 2 Lazio 1", "@anna ci vediamo domani sera http://example.org/news/the-story", "12 + 34"):
        document, failure = clean(text)
        assert failure is None and document.language in ("it", "und"), text
    for text in (*ENGLISH.split("\n"), DUTCH, "Сегодня мы пойдём в кино.", "今天的天气很好，我们去公园散步吧。"):
        assert clean(text)[1].rule == "language.other", text


def test_long_text_that_cannot_be_identified_or_is_in_a_related_language_goes():
    slovak = (
        "Ráno bolo v prístave ticho a člny ležali nehybne na sivej vode. Starý muž kráčal na koniec móla s košom. "
        "Lovil tu už štyridsať rokov a poznal každú skalu na pobreží. Keď vyšlo slnko, prišli deti z dediny, "
        "aby sa pozreli, ako pracuje a opravuje svoje siete."
    )
    assert rule_that_drops(slovak, "auto", languages=["cs"]) == "language.other"
    assert rule_that_drops(" ".join(f"qx{'zv' * n}k" for n in range(30)), "auto", languages=["cs"]) == "language.other"


def test_a_mixed_text_stays_unless_it_is_a_web_page_or_a_published_preset_runs():
    mixed = f"{DUTCH}\n{ENGLISH}"
    assert rule_that_drops(mixed, "auto", languages=["en"]) is None
    assert rule_that_drops(mixed, "auto", languages=["en"], web=True) == "language.other"
    assert rule_that_drops(mixed, "fineweb", languages=["en"]) == "language.other"
    assert rule_that_drops(f"{DUTCH}\n" * 4 + ENGLISH[:200], "auto", languages=["en"]) == "language.other"


def test_the_advised_recipe_follows_the_default_and_every_recipe_has_what_its_filters_need():
    assert load("modernbert").corpus.filters == config_of().corpus.filters
    for path in Path(__file__).parents[2].glob("configs/recipes/*.yaml"):
        if (config := load(path)).corpus:
            corpus_step(config).check()
