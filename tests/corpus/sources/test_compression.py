import bz2
import gzip
import io
import lzma
import random

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.corpus.sources.decoding import codec_of, decompress
from orchestrator.corpus.sources.records import Damage


def gzip_with_name(data):
    with gzip.GzipFile("a-name.txt", "wb", fileobj=(buffer := io.BytesIO()), mtime=0) as file:
        file.write(data)
    return buffer.getvalue()


COMPRESSORS = [gzip_with_name, zstandard.ZstdCompressor(write_checksum=True).compress, bz2.compress, lzma.compress]
each_codec = pytest.mark.parametrize("compress", COMPRESSORS, ids=["gzip", "zstd", "bz2", "xz"])


def blocks_of(data, chunk=1 << 16):
    return decompress((data[at : at + chunk] for at in range(0, len(data), chunk)), codec_of(data))


@each_codec
@settings(max_examples=20, derandomize=True, deadline=None)
@given(sizes=st.lists(st.integers(0, 3000), min_size=1, max_size=4), chunk=st.integers(1, 5000))
def test_members_join_however_the_input_arrives(compress, sizes, chunk):
    parts = [random.Random(size).randbytes(size) for size in sizes]
    assert b"".join(blocks_of(b"".join(map(compress, parts)), chunk)) == b"".join(parts)


@each_codec
def test_a_corrupt_member_costs_only_itself(compress):
    parts = [random.Random(seed).randbytes(2000) for seed in range(3)]
    packed = [bytearray(compress(part)) for part in parts]
    packed[1][1000] ^= 0xFF
    blocks = list(blocks_of(b"".join(packed)))
    assert [type(block) for block in blocks] == [bytes, Damage, bytes]
    assert blocks[::2] == parts[::2]


@each_codec
@pytest.mark.parametrize("lost", [1, 4, 500])
def test_a_missing_end_is_noticed(compress, lost):
    *_, last = blocks_of(compress(random.Random(0).randbytes(2000))[:-lost])
    assert "ends in the middle" in last.cause


@pytest.mark.parametrize("compress", COMPRESSORS[:2], ids=["gzip", "zstd"])
def test_a_bomb_comes_in_bounded_blocks(compress):
    sizes = [len(block) for block in blocks_of(compress(bytes(80 << 20)))]
    assert sum(sizes) == 80 << 20
    assert max(sizes) <= 34 << 20
