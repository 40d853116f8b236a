"""A source's own ids and metadata, and what tells web pages from other text."""

import datetime
import json

import pytest
from pydantic import ValidationError

from orchestrator.errors import InputError
from tests.corpus.sources.helpers import (
    arrow,
    configure,
    extract_bytes,
    jsonl,
    page,
    parquet,
    response,
    sentence,
    warc_record,
)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def test_ids_and_named_fields_reach_the_shards():
    records = [
        {"id": 2**62 + 1, "ward": "west", "meta": {"body": "First note.", "tags": ["a", "é"]}, "secret": "x"},
        {"ID": "n2", "meta": {"body": "Second note."}},
    ]
    rows = extract_bytes(lines(records), text_field="meta.body", keep_fields=["ward", "meta.tags"]).rows
    common = {"url": None, "web": False}
    assert rows == [
        {"id": str(2**62 + 1), "text": "First note.", "ward": "west", "meta.tags": '["a", "é"]', **common},
        {"id": "n2", "text": "Second note.", "ward": None, "meta.tags": None, **common},
    ]


@pytest.mark.parametrize(
    ("data", "web"),
    [
        (page(sentence(1)), True),
        (response(page(sentence(1))), True),
        (warc_record(b"Plain words.", kind="conversion", content_type="text/plain"), True),
        (jsonl(["Plain words."]), False),
        (b"Plain words.", False),
    ],
)
def test_web_pages_are_marked(data, web):
    assert [row["web"] for row in extract_bytes(data).rows] == [web]


@pytest.mark.parametrize("name", ["language", "Source", "id"])
def test_a_kept_field_may_not_take_the_name_of_a_column(name):
    with pytest.raises(ValidationError, match=f"has '{name}'"):
        configure({"path": "a.jsonl", "keep_fields": [name]})


@pytest.mark.parametrize("save", [parquet, arrow, lambda columns: arrow(columns, stream=False)])
def test_nested_fields_in_columnar_files(save):
    meta = [{"Body": "A note.", "day": datetime.date(2020, 5, 3), "by": [{"name": "Ann"}]}, None]
    source = {"text_field": "meta.body", "id_field": "key", "keep_fields": ["meta.day", "meta.by.name"]}
    result = extract_bytes(save({"key": [7, 8], "meta": meta}), **source)
    kept = {"meta.day": "2020-05-03", "meta.by.name": '["Ann"]'}
    assert result.rows == [{"id": "7", "text": "A note.", "url": None, "web": False, **kept}]
    assert result.dropped == {"empty": 1}


def test_a_tables_fields_survive_being_copied_in_pieces(monkeypatch):
    monkeypatch.setattr("orchestrator.corpus.sources.extract.task_bytes", lambda files: 300)
    table = "ID;Ward;Text\n" + "".join(f"n{number};Süd;{sentence(number)}\n" for number in range(20))
    rows = extract_bytes(table.encode("cp1252"), keep_fields="ward").rows
    assert [(row["id"], row["ward"]) for row in rows] == [(f"n{number}", "Süd") for number in range(20)]


@pytest.mark.parametrize("setting", ["id_field", "keep_fields"])
def test_a_field_that_no_record_has_is_a_mistake(setting):
    with pytest.raises(InputError, match="no document of this source has the field 'wrad'") as error:
        extract_bytes(lines([{"text": "A note.", "ward": 1}]), **{setting: "wrad"})
    assert error.value.key == f"corpus.sources.0.{setting}"
