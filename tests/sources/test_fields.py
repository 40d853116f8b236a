"""A source's own ids and metadata, and what tells web pages from other text."""

import json

import pytest
from pydantic import ValidationError

from tests.sources.helpers import configure, extract_bytes, jsonl, page, response, sentence, warc_record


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
