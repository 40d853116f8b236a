"""Text, JSON Lines, CSV, Parquet, HTML files and Wikipedia dumps, as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tempfile
from xml.sax.saxutils import escape

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.corpus.sources.formats import jsonl as json_format
from orchestrator.errors import InputError
from tests.corpus.sources.helpers import (
    arrow,
    extract,
    extract_bytes,
    jsonl,
    page,
    parquet,
    response,
    sentence,
    tarred,
    zipped,
)

TEXTS = ["Één café, “heel” goed; zegt hij.", 'A "quoted" start,\nand a second line.', "Plain words."]


def table(delimiter=",", header=("id", "text")):
    csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return out.getvalue()


FILES = {
    "jsonl": jsonl(TEXTS).decode(),
    "array": "// Export of 3 May\n" + json.dumps([{"Text": text} for text in TEXTS], ensure_ascii=False, indent=1),
    "wrapped": json.dumps({"tags": [], "data": [{"text": text} for text in TEXTS]}, ensure_ascii=False),
    "csv": table(),
    "tsv": table("\t"),
    "semicolons": table(";", ("Id", "Text")),
    "titled": "Export of 3 May\n\n" + table(";") + ";\n",
    "text": "\n\n".join(TEXTS),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "blank-lines": lambda text: f"\n\n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd": lambda text: zstandard.compress(text.encode()),
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("file", FILES)
def test_files_as_people_save_them(file, saved):
    result = extract_bytes(SAVED[saved](FILES[file]), split="blank_line")
    assert (result.texts, result.dropped) == (TEXTS, {})


@pytest.mark.parametrize(
    "data",
    [
        b'{"text": "one"}\n{"text": "t\xffo"}\n{"text": "three"}\n',
        b'{"text": "one"}\n\xff\n{"text": "three"}\n',
        b'{"text": "one"}\n{"text": "tw\n{"text": "three"}\n',
        b'{"text": "one"}\n{"other": "two"}\n{"text": "three"}\n',
        b'garbage\n{"text": "one"}\n{"text": "three"}\n',
        b'{"text": "one"}\n' + bytes(500) + b'\n{"text": "three"}\n',
        b'{"text": "one"}\n{"text": "x", "a": ' + b"[" * 101 + b"]" * 101 + b'}\n{"text": "three"}\n',
        b'{"text": "one"}\n{"text": ' + b"[" * 100_000 + b'\n{"text": "three"}\n',
        b'{"text": "one"}\n{"text": "' + b"x" * (17 << 20) + b'"}\n{"text": "three"}\n',
        b"id,text\n1,one\n2,two,too many\n3,three\n",
        b'id,text\n1,one\n2,"two"x\n3,three\n',
    ],
    ids=range(11),
)
def test_a_bad_line_between_good_ones(data):
    result = extract_bytes(data)
    assert (result.texts, result.dropped) == (["one", "three"], {"damaged": 1})


@pytest.mark.parametrize(
    "data",
    [b'{"id": 1, "body": "x"}\n', b"id;body\n1;x\n", b"Title\nid,body\n1,x\n", parquet({"id": [1], "body": ["x"]})],
    ids=["jsonl", "csv", "titled", "parquet"],
)
def test_a_missing_text_field_lists_the_others(data):
    with pytest.raises(InputError, match="no field 'text'; the fields are: id, body") as error:
        extract_bytes(data)
    assert error.value.key == "corpus.sources.0.text_field"
    assert extract_bytes(data, text_field="body").texts == ["x"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"7z\xbc\xaf\x27\x1c", "7z archive"),
        (zipped({"[Content_Types].xml": b"<Types/>"}), "office document"),
        (parquet({"text": ["x"]})[:-9], "cut off"),
        (parquet({"text": [1]}), "holds int64, not text"),
        (bytes(range(256)), "binary data"),
        (b"", "dropped as empty"),
    ],
    ids=range(6),
)
def test_an_unreadable_file_names_the_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        extract_bytes(data)


@pytest.mark.parametrize(
    "data",
    [
        b'id,text,url\r1,"a, b\nc",http://a/\r2,d,\r',
        b'id, text, url\n1, "a, b\nc", http://a/\nid, text, url\n2, d, \n',
        b'"id", "text", "url"\n1, "a, b\nc", "http://a/"\n2, "d", ""\n',
    ],
    ids=["cr-rows-and-lf-cells", "typed-with-spaces", "typed-with-quotes"],
)
def test_tables_from_a_mac_and_from_a_keyboard(data):
    result = extract_bytes(data)
    assert [(row["text"], row["url"]) for row in result.rows] == [("a, b\nc", "http://a/"), ("d", None)]
    assert result.dropped == {}


@pytest.mark.parametrize("format", ["auto", "jsonl", "csv", "parquet", "warc"])
def test_an_empty_file_in_a_folder_is_counted(format, tmp_path):
    files = {"csv": b"id,text\n1,x\n", "parquet": parquet({"text": ["x"]})}
    files["warc"] = response(b"x", "Content-Type: text/plain")
    (tmp_path / "part").write_bytes(files.get(format, jsonl(["x"])))
    (tmp_path / "_SUCCESS").touch()
    result = extract({"path": str(tmp_path), "format": format})
    assert (result.texts, result.dropped) == (["x"], {"empty": 1})


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet(pack):
    result = extract_bytes(pack(parquet({"text": ["a", None, "b"], "url": ["http://a/", None, None]})))
    assert [(row["text"], row["url"]) for row in result.rows] == [("a", "http://a/"), ("b", None)]
    assert result.dropped == {"empty": 1}


def test_half_a_surrogate_pair_does_not_lose_the_text():
    assert extract_bytes(b'{"text": "cut \\ud83d"}').texts == ["cut \ufffd"]


def test_quotation_marks_in_a_tsv_file_can_be_just_text():
    lines = ['"No," she said.', '" an opening that never closes', "plain"]
    assert extract_bytes("".join(f"{line}\t1\n" for line in ["text", *lines]).encode()).texts == lines


@pytest.mark.parametrize(
    "text",
    [
        "Hello, world\nGoodbye, moon",
        "Title\n\ntext\n\nMore of it.",
        '<p align="center">Logo</p>\n\n# Markdown',
        "[1] A",
        "Text\n\nA heading, and prose below it.\nMore of it.",
        "# Signs\n\n| Text | Meaning |\n|---|---|\n| Stop | Halt here |\n| Slow | Take care |",
        "A long essay. " * 50 + "\n\nid,text\n1,an example\n2,another",
    ],
)
def test_prose_is_not_taken_for_another_format(text):
    assert extract_bytes(text.encode()).texts == [text]


def test_plain_text_is_cut_where_asked():
    data = b"a\nb\n \nc\n"
    assert extract_bytes(data).texts == ["a\nb\n \nc"]
    assert extract_bytes(data, split="blank_line").texts == ["a\nb", "c"]
    assert extract_bytes(data, split="line").texts == ["a", "b", "c"]


def test_a_long_text_is_cut_at_blank_lines():
    book = "\n\n".join(f"{sentence(number)}\nIt goes on." for number in range(3000))
    texts = extract_bytes(book.encode()).texts
    assert len(texts) == 4
    assert "\n\n".join(texts) == book


def test_a_folder_of_saved_pages(tmp_path):
    (tmp_path / "a.html").write_bytes(page(sentence(1)))
    (tmp_path / "b.htm").write_bytes(page(sentence(2)).decode().encode("utf-16"))
    (tmp_path / "logo.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1")
    result = extract(tmp_path)
    assert (result.texts, result.dropped) == ([sentence(1), sentence(2)], {"not_text": 1})


def wiki_page(title, text, namespace=0, extra=""):
    revision = f"<revision>\n<text>{escape(text)}</text>\n</revision>"
    return f"<page>\n<title>{title}</title>\n<ns>{namespace}</ns>{extra}\n{revision}\n</page>\n"


def test_a_wikipedia_dump():
    article = (
        "{{Infobox|a={{b}}}}\n[[Bestand:Brug.jpg|thumb|Een [[brug]]]]\n'''Den Haag''' is een [[stad (plaats)|stad]]"
        "<ref>Bron</ref> aan [[zee]] &amp; duin.\n\n== Naam ==\n{|\n| cel\n|}\n* [http://a.b/ Site]\n[[Categorie:Stad]]"
    )
    pages = [
        wiki_page("Den Haag", article),
        wiki_page("Overleg:Den Haag", "talk", namespace=1),
        wiki_page("Haag", "#REDIRECT", extra='<redirect title="Den Haag" />'),
        wiki_page("A & B", "not escaped"),
        wiki_page("Zee", "Zout water."),
    ]
    head = '<mediawiki xmlns="x">\n<siteinfo><base>https://wiki.example/wiki/Main</base></siteinfo>\n'
    result = extract_bytes(bz2.compress(head.encode()) + bz2.compress(f"{''.join(pages)}</mediawiki>".encode()))
    assert result.texts == ["Den Haag is een stad aan zee & duin.\n\nNaam\n\nSite", "Zout water."]
    assert result.rows[0]["url"] == "https://wiki.example/wiki/Den_Haag"
    assert result.dropped == {"not_article": 2, "damaged": 1}


SAMPLES = [
    *(text.encode() for text in FILES.values()),
    FILES["csv"].encode("utf-16"),
    parquet({"text": TEXTS, "url": TEXTS}, row_group_size=1),
    gzip.compress(parquet({"text": TEXTS})),
    arrow({"text": TEXTS, "id": [1, 2, 3]}),
    arrow({"text": TEXTS}, stream=False),
    zipped({"a.txt": b"Some words.", "b.jsonl": jsonl(TEXTS)}),
    tarred({"a.txt": b"Some words.", "b.jsonl": jsonl(TEXTS)})[:3072],
    f"<mediawiki>\n{wiki_page('A', 'Some [[text]].')}</mediawiki>".encode(),
    response(gzip.compress(page(sentence(0))), "Content-Encoding: gzip") + response(page(sentence(1))),
    b"filedesc://a 0 20140216050221 text/plain 2\n1\n\n"
    b"http://a/ 0 20140216050221 text/html 27\nHTTP/1.1 200 OK\n\n<html>text\n",
]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(SAMPLES), st.floats(0, 1), st.integers(0, 20), st.binary(max_size=6))
@pytest.mark.slow
def test_any_damage_gives_a_count_or_a_message(data, share, removed, inserted):
    at = int(share * len(data))
    try:
        assert extract_bytes(data[:at] + inserted + data[at + removed :]).rows
    except InputError as error:
        assert tempfile.gettempdir() in str(error)


@pytest.mark.parametrize(
    "spell",
    [
        json.dumps,
        lambda records: json.dumps([record["text"] for record in records]),
        lambda records: json.dumps({"version": 1.25, "about": {"a": [1]}, "articles": records, "next": None}),
        lambda records: json.dumps({"data": records}, indent=2, ensure_ascii=False),
        lambda records: "\n".join(json.dumps(record, indent=2) for record in records),
        lambda records: "\n".join(json.dumps({"data": [record]}) for record in records),
    ],
    ids=["array", "strings", "object", "indented", "joined", "pages"],
)
@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.lists(st.text(min_size=1, max_size=9).filter(str.strip), min_size=1, max_size=12), st.integers(1, 50))
@pytest.mark.slow
def test_json_is_read_a_little_at_a_time(spell, texts, step):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_format, "_READ_BYTES", step)
        patch.setattr(json_format, "MAX_RECORD_BYTES", 200)
        assert extract_bytes(spell([{"text": text} for text in texts]).encode()).texts == texts


@pytest.mark.parametrize("indent", [None, 1])
def test_an_object_that_has_the_text_is_one_document(indent):
    article = {"replies": [{"text": "A reply."}], "text": "The article."}
    assert extract_bytes(json.dumps(article, indent=indent).encode()).texts == ["The article."]


def test_a_wrapped_array_that_is_longer_than_the_sample():
    texts = [sentence(number) for number in range(4000)]
    assert extract_bytes(json.dumps({"n": 1, "data": [{"text": text} for text in texts]}).encode()).texts == texts


@pytest.mark.parametrize(
    ("unit", "encoding", "joint"),
    [("lantern ", "utf-8", " "), ("夜の川", "utf-8", ""), ("夜のうちに川の水が増えて", "shift_jis", "")],
)
def test_a_line_of_any_length_is_read_in_pieces(unit, encoding, joint, monkeypatch):
    monkeypatch.setattr("orchestrator.corpus.sources.decoding.MAX_RECORD_BYTES", 500_000)
    line = ("a" + unit * (1_300_000 // len(unit.encode(encoding)))).strip()
    result = extract_bytes(line.encode(encoding), split="line")
    assert (len(result.texts), result.dropped) == (4, {})
    assert joint.join(result.texts) == line


def test_the_commas_in_a_table_of_one_column_are_text():
    assert extract_bytes(b"text\nWell, yes\nNo\n").texts == ["Well, yes", "No"]
    assert extract_bytes(b"Export, May\n\nTEXT\nWell, text\nNo\n").texts == ["Well, text", "No"]
    assert extract_bytes(b"Text\nn,text\n1,Yes\n2,No\n").texts == ["Yes", "No"]
    assert extract_bytes(b'text\n"Well, yes"\nNo\n').texts == ["Well, yes", "No"]
