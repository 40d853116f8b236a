"""WARC, WET and ARC, and the HTTP responses in them."""

import gzip
import zlib

import brotli
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import InputError
from tests.corpus.sources.helpers import extract, extract_bytes, members, page, response, sentence, warc_record
from tests.support.shared import shared_data


@pytest.mark.parametrize(
    ("name", "documents", "words"),
    [
        ("whirlwind.warc.gz", 1, "Escopete ye un municipio"),
        ("whirlwind.warc.wet.gz", 1, "Escopete ye un municipio"),
        ("warcfile.warc.gz", 16, "南方日报"),
        ("clueweb-quirk.warc.gz", 29, "ポーター"),
        ("example.warc.gz", 1, "illustrative examples"),
        ("example-iana.org-chunked.warc", 1, "global coordination of the DNS Root"),
        ("example-resource.warc.gz", 1, "illustrative examples"),
        ("example.arc", 1, "illustrative examples"),
        ("example.arc.gz", 1, "illustrative examples"),
    ],
)
def test_published_files(name, documents, words):
    result = extract(shared_data(f"web/formats/{name}"))
    assert (len(result.rows), result.dropped) == (documents, {})
    assert any(words in text for text in result.texts)
    assert all(row["url"].startswith("http") for row in result.rows)


def test_a_wat_file_holds_no_documents():
    with pytest.raises(InputError, match=r"wat\.gz holds no documents"):
        extract(shared_data("web/formats/whirlwind.warc.wat.gz"))


def test_records_need_not_line_up_with_gzip_members():
    first, second, third = map(gzip.decompress, members(3))
    data = gzip.compress(b"") + gzip.compress(first + second + third[:50]) + gzip.compress(third[50:])
    assert extract_bytes(data).texts == [sentence(0), sentence(1), sentence(2)]


@pytest.mark.parametrize("unpack", [bytes, gzip.decompress], ids=["gzip", "plain"])
@pytest.mark.parametrize("cut", [0, 1])
def test_a_record_that_is_cut_short_is_counted(unpack, cut):
    parts = [unpack(member) for member in members(3)]
    parts[cut] = parts[cut][:-40]
    result = extract_bytes(b"".join(parts))
    assert (result.texts, result.dropped) == ([sentence(n) for n in range(3) if n != cut], {"damaged": 1})


@settings(max_examples=60, derandomize=True, deadline=None)
@given(member=st.integers(0, 3), at=st.integers(10, 200), bit=st.integers(0, 7))
@pytest.mark.slow
def test_a_flipped_bit_costs_one_record(member, at, bit):
    parts = list(map(bytearray, members(4)))
    parts[member][at] ^= 1 << bit
    result = extract_bytes(b"".join(parts))
    assert (result.texts, result.dropped) == ([sentence(n) for n in range(4) if n != member], {"damaged": 1})


def test_each_of_several_corrupt_members_in_a_row_is_counted():
    parts = list(map(bytearray, members(40)))
    for part in parts[5:35]:
        part[100] ^= 0xFF
    with pytest.raises(InputError, match="30 of the 40 records"):
        extract_bytes(b"".join(parts))


BODY = page(sentence(0))


@pytest.mark.parametrize(
    ("header", "body"),
    [
        ("Content-Encoding: gzip", gzip.compress(BODY)),
        ("Content-Encoding: br", brotli.compress(BODY)),
        ("Content-Encoding: deflate", zlib.compress(BODY)),
        (
            "Transfer-Encoding: chunked",
            b"a\r\n%s\r\n%x;x=y\r\n%s\r\n0\r\n\r\n" % (BODY[:10], len(BODY) - 10, BODY[10:]),
        ),
        ("Content-Encoding: br\r\nTransfer-Encoding: chunked", BODY),
        ("Content-Encoding: gzip", BODY),
    ],
    ids=["gzip", "br", "deflate", "chunked", "br-undone", "gzip-undone"],
)
def test_codings(header, body):
    assert extract_bytes(response(body, header)).texts == [sentence(0)]


def test_every_response_is_kept_or_counted():
    records = [
        warc_record(b"GET / HTTP/1.1\r\n\r\n", kind="request"),
        response(BODY),
        response(BODY, status=404),
        response(b"\x89PNG", "Content-Type: image/png"),
        response(b"<html></html>"),
        response(gzip.compress(b" " * (30 << 20)), "Content-Type: text/html\r\nContent-Encoding: gzip"),
        response(bytes(17 << 20), "Content-Type: video/mp4"),
    ]
    assert extract_bytes(b"".join(records)).dropped == {"http_status": 1, "not_text": 1, "empty": 1, "too_large": 2}
