import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.errors import InputError

QUESTION = "Which café did the old man visit after he had mended his nets?"


def filler(seed, characters=600):
    draw = random.Random(seed)
    return "".join(" " if index % 7 == 3 else draw.choice("abcdefgh") for index in range(characters))


@pytest.fixture
def against(tmp_path):
    (tmp_path / "test.txt").write_text(QUESTION)
    return {"against": str(tmp_path / "test.txt")}


def test_a_match_is_cut_out_with_its_margins_and_short_pieces_go(corpus, against):
    before, after, short = filler(1), filler(2), filler(3, 390)
    twelve_words = f"{before} {QUESTION.removeprefix('Which ')} {after}"
    texts = [
        f"{before} {QUESTION.upper().replace('MAN', 'man,')[:-1]} {after}",
        f"{short} {QUESTION} {after}",
        QUESTION,
        twelve_words,
    ]
    built = corpus(texts, decontaminate=against)
    assert built.texts == [f"{before[:401].strip()}\n\n{after[199:].strip()}", after[198:].strip(), twelve_words]
    assert (built.stats["dropped"], built.stats["edited"]) == ({"contaminated": 1}, {"contaminated": 2})
    assert built.duplicates == []


@pytest.mark.parametrize(("pieces", "kept"), [(10, 2), (11, 1)])
def test_a_document_in_more_than_ten_pieces_is_dropped(corpus, against, pieces, kept):
    text = f" {QUESTION} ".join(filler(seed, 700) for seed in range(pieces))
    assert len(corpus([text, "clean"], decontaminate=against).texts) == kept


@pytest.mark.parametrize(("documents", "remaining"), [(10, 0), (11, 11), (30, 30)])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_phrase_in_more_than_ten_documents_stays(corpus, against, request, documents, remaining, sharded):
    if sharded:
        request.getfixturevalue("tiny_shards")
    texts = [f"{filler(seed)} {QUESTION} {QUESTION}" for seed in range(documents)]
    assert sum(QUESTION in text for text in corpus(texts, decontaminate=against).texts) == remaining


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"data": [{"qas": [{"id": 1, "question": QUESTION}]}]}, indent=1).encode(),
        (json.dumps({"a": "b"}) + "\r\n" + json.dumps({"tokens": QUESTION.split()})).encode("utf-8-sig"),
        f"id,text,label\n1,{QUESTION},yes\n".encode("cp1252"),
        f"id;text;label\r\n1;{QUESTION};yes\r\n".encode("utf-16"),
        f"1\t{QUESTION}\tyes\n".encode(),
        QUESTION.replace(" after ", "\nafter ").encode(),
        QUESTION.replace("é", "e\u0301").encode(),
        "parquet",
    ],
    ids=["json", "jsonl", "csv", "semicolons", "tsv", "wrapped", "decomposed", "parquet"],
)
def test_evaluation_files_in_any_format(corpus, tmp_path, content):
    path = tmp_path / "test"
    if content == "parquet":
        pq.write_table(pa.table({"label": [1], "question": [QUESTION]}), path)
    else:
        path.write_bytes(content)
    assert corpus([QUESTION, "clean"], decontaminate={"against": str(path)}).texts == ["clean"]


def test_evaluation_files_that_could_match_nothing_are_refused(corpus, against):
    with pytest.raises(InputError, match="has 14 words") as raised:
        corpus([QUESTION], decontaminate=against | {"words": 14})
    assert raised.value.key == "corpus.decontaminate.against.0"
