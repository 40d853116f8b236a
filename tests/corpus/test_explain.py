import json

import pytest

from orchestrator.cli.explain import explain
from orchestrator.errors import InputError
from tests.corpus.helpers import DUTCH, ENGLISH, real_texts, write_jsonl


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("store: store\ncorpus:\n  sources: [{path: a.jsonl, text_field: body}]\n  languages: [en]\n")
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
