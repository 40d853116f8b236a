import json

import pytest

from orchestrator.cli.plan import explain
from orchestrator.errors import InputError
from tests.corpus.helpers import DUTCH, ENGLISH, real_texts, write_jsonl
from tests.corpus.sources.helpers import page


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(
        "store: store\ncorpus:\n  sources: [{path: a.jsonl, text_field: body}]\n  languages: [en]\n"
        "  filters: [fineweb]\n"
    )
    texts = [ENGLISH + "\nHome", DUTCH, "\n".join(ENGLISH.split("\n")[:3]), ENGLISH, ""]
    write_jsonl(tmp_path / "a.jsonl", [{"body": text} for text in texts])
    return str(path)


def test_each_document_gets_its_rule_value_and_threshold(config, tmp_path, capsys):
    explain(config, str(tmp_path / "a.jsonl"))
    assert [line for line in capsys.readouterr().out.split("\n") if line.startswith(("line", "Kept"))] == [
        "line 1: kept, edited by c4_quality",
        "line 2: dropped by language.other: nl (wanted en)",
        "line 3: dropped by gopher_quality.min_words: 48 (threshold 50)",
        "line 4: dropped by duplicate.exact: a copy of line 1",
        "line 5: dropped by empty",
        "Kept 1 of 5 documents.",
    ]


def test_it_agrees_with_a_build(config, tmp_path, corpus, capsys):
    texts = real_texts("en-news-reuters", 300) * 2
    file = write_jsonl(tmp_path / "b.jsonl", [{"body": text, "url": str(n)} for n, text in enumerate(texts)])
    explain(config, file, ["corpus.dedup=[minhash, line]"], as_json=True)
    report = json.loads(capsys.readouterr().out)
    built = corpus(texts, languages=["en"], filters=["fineweb"], dedup=["minhash", "line"])
    assert report["dropped"] == built.stats["dropped"]
    assert [fate["url"] for fate in report["documents"] if fate["kept"]] == [row["url"] for row in built.documents]


def test_a_limit_and_a_file_that_keeps_nothing(config, tmp_path, capsys):
    explain(config, str(tmp_path / "a.jsonl"), ["corpus.languages=[fi]"], limit=2, as_json=True)
    assert json.loads(capsys.readouterr().out)["dropped"] == {"language.other": 2}


def test_a_missing_file_and_an_untrained_classifier(config, tmp_path):
    with pytest.raises(InputError, match="no file matches"):
        explain(config, str(tmp_path / "missing"))
    file = str(tmp_path / "a.jsonl")
    with pytest.raises(InputError, match="run --until corpus"):
        explain(config, file, [f"corpus.filters=[{{quality_classifier: {{trusted: {file}}}}}]"])


def test_it_shows_what_an_edit_changed(config, tmp_path, capsys):
    texts = ["Thanks\nWrite to ann@example.org today.", "Thanks\nSee you there."]
    file = write_jsonl(tmp_path / "b.jsonl", [{"body": text} for text in texts])
    explain(config, file, ["corpus.filters=[mask_personal_data]", "corpus.dedup=[line]"])
    lines = [line.strip() for line in capsys.readouterr().out.split("\n")]
    assert lines[1].endswith("] Thanks Write to <email> today.")
    assert lines[2] == "mask_personal_data: 'ann@example.org' → '<email>'"
    assert (lines[3], lines[5]) == ("line 2: kept, edited by duplicate.line", r"duplicate.line: 'Thanks\n' → ''")


def test_half_a_surrogate_pair_is_replaced_as_in_a_build(config, tmp_path, corpus, capsys):
    text = "What a day we had \ud83d"
    file = write_jsonl(tmp_path / "b.jsonl", [{"body": text, "url": text, "id": text}])
    explain(config, file, ["corpus.filters=null"], as_json=True)
    (fate,) = json.loads(capsys.readouterr().out)["documents"]
    assert fate["kept"]
    assert [fate["start"]] == [fate["url"]] == corpus([text], filters=["auto"]).texts == ["What a day we had \ufffd"]


def test_each_file_gets_the_filters_of_its_source_and_its_kind(tmp_path, capsys):
    (folder := tmp_path / "data").mkdir()
    short = ENGLISH.split("\n")
    write_jsonl(folder / "notes.jsonl", [short[0]])
    write_jsonl(folder / "notes.jsonl.scraped", [short[1]])
    (folder / "page.html").write_bytes(page(short[2]))
    sources = [{"path": "data/*.scraped", "filters": ["gopher_quality"]}, "data/notes.jsonl", "data/page.html"]
    (tmp_path / "config.yaml").write_text(json.dumps({"corpus": {"sources": sources, "extractor": "fast"}}))
    explain(str(tmp_path / "config.yaml"), str(folder), as_json=True)
    assert [fate["kept"] for fate in json.loads(capsys.readouterr().out)["documents"]] == [True, False, False]
