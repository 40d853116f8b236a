"""Decompresses gzip, zstd, bz2 and xz in bounded memory, and carries on at the next member after a corrupt one."""

from __future__ import annotations

import bz2
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any

import zstandard
from isal import igzip_lib

from orchestrator.sources.records import MAX_RECORD_BYTES, Damage

Blocks = Iterator[bytes | Damage]
"""Content, with a `Damage` wherever some of it was lost."""

_READ_BYTES = 64 << 10
_BLOCK_BYTES = 1 << 20
# A member's checksum comes last, so its content is held back until then, up to this much.
_HOLD_BYTES = 8 << 20
_LONGEST_MAGIC = 10
_ERRORS: tuple[Any, ...] = (OSError, lzma.LZMAError, zstandard.ZstdError, igzip_lib.IsalError)


class _Zstd:
    """zstandard behind the interface of `bz2.BZ2Decompressor`. Its output is bounded by feeding it in sips."""

    def __init__(self) -> None:
        self._frame = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
        self._input = memoryview(b"")
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        self._input = memoryview(data) if data else self._input
        output = bytearray()
        while self._input and len(output) < max_length and not self._frame.eof:
            output += self._frame.decompress(self._input[:1024])
            self._input = self._input[1024:]
        self.eof, self.needs_input = self._frame.eof, not self._input
        if self.eof:
            self.unused_data = self._frame.unused_data + self._input
        return bytes(output)


@dataclass(frozen=True)
class Codec:
    name: str
    magic: re.Pattern[bytes]
    decompressor: Callable[[], Any]


# The whole fixed header, since the three bytes that open it occur by chance in every 16 MB of compressed data.
_GZIP_HEADER = re.compile(rb"\x1f\x8b\x08[\x00-\x1f].{4}[\x00-\x09][\x00-\x14\xff]", re.DOTALL)
GZIP = Codec("gzip", _GZIP_HEADER, partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_GZIP))
CODECS = (
    GZIP,
    Codec("zstd", re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), _Zstd),
    Codec("bz2", re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"), bz2.BZ2Decompressor),
    Codec("xz", re.compile(rb"\xfd7zXZ\x00"), lzma.LZMADecompressor),
)


@dataclass
class Losses:
    """What `decompress` has met so far."""

    reaches_end: bool = True
    """False where only a span is read, which ends before the file does."""
    sound_members: int = 0
    gaps: int = 0
    cause: str = ""
    """Of the last loss."""
    is_cut_off: bool = False
    longest_gap: int = 0
    """In stored bytes."""

    def beyond_counting(self, records: int) -> str:
        """The cause, unless each loss stands for one record, as it does where every record has its own member."""
        one_each = (
            self.sound_members and records <= self.sound_members + self.gaps and self.longest_gap <= MAX_RECORD_BYTES
        )
        return self.cause if (self.is_cut_off and self.reaches_end) or not one_each else ""


def codec_of(head: bytes) -> Codec | None:
    return next((codec for codec in CODECS if codec.magic.match(head)), None)


def read_chunks(file: IO[bytes], length: int | None = None) -> Iterator[bytes]:
    """The next `length` bytes of `file`, or all that is left."""
    while chunk := file.read(_READ_BYTES if length is None else min(length, _READ_BYTES)):
        yield chunk
        if length is not None:
            length -= len(chunk)


def look_ahead(blocks: Iterable[Any], length: int) -> tuple[bytes, Iterator[Any]]:
    """At least `length` bytes from the start, if there are that many, and the same blocks again."""
    blocks, seen, head = iter(blocks), [], bytearray()
    while len(head) < length and (block := next(blocks, None)) is not None:
        seen.append(block)
        if isinstance(block, bytes):
            head += block
    return bytes(head), chain(seen, blocks)


def decompress(chunks: Iterator[bytes], codec: Codec, losses: Losses | None = None) -> Blocks:
    losses = losses or Losses()
    pending, lost, taken, start = b"", False, 0, 0

    def count(chunk: bytes) -> bytes:
        nonlocal taken
        taken += len(chunk)
        return chunk

    chunks = map(count, chunks)
    while True:
        pending = _next_member(pending, chunks, codec, lost)
        if lost:
            losses.longest_gap = max(losses.longest_gap, taken - len(pending) - start)
        if not pending:
            return
        start, losses.is_cut_off = taken - len(pending), False
        held: list[bytes] = []
        member, fed, held_bytes, cause = codec.decompressor(), [], 0, None
        while not member.eof and not cause:
            fed.append(pending)
            try:
                block = member.decompress(pending, _BLOCK_BYTES)
            except _ERRORS as error:
                held, cause = [], f"its {codec.name} data is corrupt ({error})"
                break
            held.append(block)
            held_bytes += len(block)
            if held_bytes > _HOLD_BYTES or len(fed) * _READ_BYTES > 2 * _HOLD_BYTES:
                yield from filter(None, held)
                fed, held, held_bytes = [], [], 0
            pending = b""
            if member.needs_input and not member.eof and not (pending := next(chunks, b"")) and not block:
                cause, losses.is_cut_off = f"the file is cut off: it ends in the middle of its {codec.name} data", True
        # A broken member may have swallowed sound ones before it failed, and what it made of them is noise.
        pending, lost = b"".join(fed)[1:] if cause else member.unused_data, bool(cause)
        if not (lost and codec.magic.search(pending)):
            yield from filter(None, held)
        if cause:
            losses.gaps, losses.cause = losses.gaps + 1, cause
            yield Damage(cause)
        else:
            losses.sound_members += 1


def _next_member(pending: bytes, chunks: Iterator[bytes], codec: Codec, search: bool) -> bytes:
    """Input from the next member on, past padding or, with `search`, past anything. Empty at the end."""
    while True:
        if not search:
            pending = pending.lstrip(b"\0\r\n")
            if len(pending) >= 1024:
                return pending
        elif match := codec.magic.search(pending):
            pending, search = pending[match.start() :], False
            continue
        else:
            pending = pending[-_LONGEST_MAGIC:]
        if not (chunk := next(chunks, b"")):
            return b"" if search else pending
        pending += chunk
