"""From stored bytes to text, as streams in bounded memory: decompression, archives and character sets."""

from __future__ import annotations

import bz2
import codecs
import io
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any, cast

import zstandard
from isal import igzip_lib
from resiliparse.parse.encoding import EncodingDetector, map_encoding_to_html5

from orchestrator.corpus.sources.records import MAX_RECORD_BYTES, OVER_TEXT_LIMIT, Damage, Truncated, Unreadable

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
class DecompressionStats:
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


def decompress(chunks: Iterator[bytes], codec: Codec, stats: DecompressionStats | None = None) -> Blocks:
    """Feeds a library's decompressor one member at a time.

    `gzip.open` and its like stop at the first damaged member, so one bad byte would cost the rest of a WARC file, and
    they hand out a member's content before its checksum fails. zstandard's reader takes a cut-off file for a whole one.
    """
    stats = stats or DecompressionStats()
    pending, lost, taken, start = b"", False, 0, 0

    def count(chunk: bytes) -> bytes:
        nonlocal taken
        taken += len(chunk)
        return chunk

    chunks = map(count, chunks)
    while True:
        pending = _next_member(pending, chunks, codec, lost)
        if lost:
            stats.longest_gap = max(stats.longest_gap, taken - len(pending) - start)
        if not pending:
            return
        start, stats.is_cut_off = taken - len(pending), False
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
                cause, stats.is_cut_off = f"the file is cut off: it ends in the middle of its {codec.name} data", True
        # A broken member may have swallowed sound ones before it failed, and what it made of them is noise.
        pending, lost = b"".join(fed)[1:] if cause else member.unused_data, bool(cause)
        if not (lost and codec.magic.search(pending)):
            yield from filter(None, held)
        if cause:
            stats.gaps, stats.cause = stats.gaps + 1, cause
            yield Damage(cause)
        else:
            stats.sound_members += 1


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


class Stream:
    """A read that meets a gap raises its `Damage`. What it had so far is lost, and the next read starts after it."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._block, self._at, self._before_block = b"", 0, 0

    def tell(self) -> int:
        return self._before_block + self._at

    def read(self, length: int) -> bytes:
        parts = []
        while length and self._fill():
            parts.append(self._block[self._at : self._at + length])
            self._at += len(parts[-1])
            length -= len(parts[-1])
        return b"".join(parts)

    def read_until_gap(self, length: int) -> bytes:
        """Up to `length` bytes. For content that cannot go on after a gap, which is then its end."""
        try:
            return self.read(min(length, len(self._block) - self._at)) if self._fill() else b""
        except Damage:
            self.drain()
            return b""

    def readline(self, most: int = sys.maxsize) -> bytes:
        """A line with its end, or its first `most` bytes, or nothing at the end of the file.

        A line past the limit for a record is skipped, and raises.
        """
        parts, length, end = [], 0, 0
        while not end and length < most and self._fill():
            stop = self._at + most - length
            end = self._block.find(b"\n", self._at, stop) + 1
            stop = end or min(stop, len(self._block))
            length += stop - self._at
            if length <= MAX_RECORD_BYTES:
                parts.append(self._block[self._at : stop])
            self._at = stop
        if length > MAX_RECORD_BYTES:
            raise Damage(OVER_TEXT_LIMIT)
        return b"".join(parts)

    def skip(self, length: int) -> bool:
        """Says whether there was that much."""
        while length and (part := self.read(min(length, 1 << 20))):
            length -= len(part)
        return not length

    def drain(self) -> None:
        """Goes to the end, past any gaps."""
        for _ in self._blocks:
            pass
        self._at = len(self._block)

    def unread(self, data: bytes) -> None:
        self._before_block = self.tell() - len(data)
        self._block, self._at = data + self._block[self._at :], 0

    def numbered_lines(self) -> Iterator[tuple[int, bytes | Damage]]:
        number = 1
        while True:
            try:
                if not (line := self.readline()):
                    return
                yield number, line
            except Damage as damage:
                yield number, Damage(damage.cause, f"line {number}")
            number += 1

    def _fill(self) -> bool:
        while self._at >= len(self._block):
            block = next(self._blocks, None)
            if block is None:
                return False
            if isinstance(block, Damage):
                raise block
            self._block, self._at, self._before_block = block, 0, self.tell()
        return True


class ForwardReader(io.RawIOBase):
    """A `read` function as a file that cannot seek, for libraries that want one."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._read(size if size >= 0 else sys.maxsize)


Members = Iterator[tuple[str, IO[bytes]]]
"""Names with their content, which must be read before the next is taken. Both may raise `Truncated`."""

_CORRUPT = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, ValueError, OSError, Damage)
_OFFICE_MARKS = {"[Content_Types].xml", "mimetype"}
_ENCRYPTED = 0x1


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def is_tar(head: bytes) -> bool:
    return head.startswith((b"ustar\0", b"ustar  \0"), 257)


def zip_members(file: IO[bytes]) -> Members:
    """In the order of their names. `file` must be able to seek."""
    with _reading("ZIP"):
        archive = zipfile.ZipFile(file)
    if _OFFICE_MARKS & set(archive.namelist()):
        raise Unreadable("it is an office document or an e-book: save it as text or CSV")
    for member in sorted(archive.infolist(), key=lambda member: member.filename):
        if member.flag_bits & _ENCRYPTED:
            raise Unreadable(f"{member.filename} in it is encrypted: unpack the archive")
        if not member.filename.endswith("/"):
            with _reading("ZIP"):
                if member.header_offset < 0:
                    raise zipfile.BadZipFile("its index points before its start")
                content = archive.open(member)
            yield _relative(member.filename), _guarded(content, "ZIP")


def tar_members(file: IO[bytes]) -> Members:
    """In the order in which they are stored."""
    with _reading("tar"), tarfile.open(fileobj=file, mode="r|", tarinfo=_Header) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep all of millions.
            if member.isfile() and (content := archive.extractfile(member)):
                yield _relative(member.name), _guarded(content, "tar")


class _Header(tarfile.TarInfo):
    """`tarfile` takes a missing or broken header for the end of the archive, which a block of zeros has to mark."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> _Header:
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if buf == bytes(tarfile.BLOCKSIZE):
                raise
            raise tarfile.ReadError(str(error)) from None


def _relative(name: str) -> str:
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _guarded(content: IO[bytes], kind: str) -> IO[bytes]:
    def read(length: int) -> bytes:
        with _reading(kind):
            return content.read(length)

    return cast(IO[bytes], ForwardReader(read))


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise Unreadable(f"it is a {kind} archive of a kind that cannot be read ({error}): unpack it") from None
    except _CORRUPT as error:
        if getattr(error, "errno", None):  # The disk or the network failed, not the data.
            raise
        raise Truncated(f"the {kind} archive is cut off or corrupt ({getattr(error, 'cause', error)})") from None


_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ASCII = bytes(range(128))
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\v\f\r\b\x1b"))
_RUN_OF_HIGH_BYTES = re.compile(rb"[\x80-\xff]{4}")
_SIGN_IN_A_WORD = re.compile(rb"(?<![A-Za-z])[A-Za-z]*[a-z][\x80-\x84\x86-\x8b\x8d-\x91\x9d\x9f][a-z]{2,}")
_CAPITAL_IN_A_WORD = re.compile(rb"(?<![A-Za-z])(?:[A-Za-z]*[a-z][\x82\x88-\x8a\x8e\x91\x95\xd2-\xd5]|\x8e\x8e)[a-z]*")
_META_CHARSET = re.compile(rb"""<(?:meta[^>]{0,200}charset|\?xml[^>]{0,100}encoding)\s*=\s*["']?\s*([\w-]+)""", re.I)
# With fewer bytes outside ASCII than this, a detector cannot tell the Latin character sets apart.
_EVIDENCE_BYTES = 40

# Stands in for what cannot be transcoded, so that its record fails as UTF-8 and is counted.
codecs.register_error("orchestrator.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def marked_charset(head: bytes) -> str | None:
    """The character set that a byte-order mark gives, or that zeros in every other byte betray."""
    for mark, charset in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return charset
    even, odd = head[:4096:2], head[1:4096:2]
    for zeros, others, charset in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) / 8 and others.count(0) < zeros.count(0) / 10:
            return charset
    return None


def transcode(blocks: Blocks, charset: str) -> Blocks:
    """The same content as UTF-8."""
    decoder = codecs.getincrementaldecoder(charset)("orchestrator.mark")
    try:
        for block in blocks:
            yield block if isinstance(block, Damage) else decoder.decode(block).encode(errors="surrogateescape")
        yield decoder.decode(b"", final=True).encode(errors="surrogateescape")
    except UnicodeError as error:
        raise Unreadable(f"it is not in {charset}: {error}", "encoding") from None


def is_binary(head: bytes) -> bool:
    head = head[:8192]
    return len(head) - len(head.translate(None, _CONTROLS)) > 1 + len(head) / 25


def guess_charset(sample: bytes) -> str:
    """The character set of text that states none. Empty while all of it is ASCII.

    No detector serves alone: those tried garble UTF-8 that has one stray byte, or ordinary Windows-1252.
    """
    if sample.isascii():
        return ""
    return "utf-8" if _is_mostly_utf8(sample) else _legacy_charset(sample)


def file_charset(sample: bytes) -> str:
    """As `guess_charset`, but it refuses the old Mac and DOS character sets, which the detector takes for Windows'."""
    charset = guess_charset(sample)
    if charset.startswith(("cp1252", "cp1257", "iso8859")):
        signs = _SIGN_IN_A_WORD.findall(sample)
        capitals = _CAPITAL_IN_A_WORD.findall(sample)
        if len(signs) > _count_high_bytes(sample) / 20 or len(capitals) > _count_high_bytes(sample) / 5:
            word = (signs or capitals)[0].decode("cp1252", "replace")
            raise Unreadable(
                f"its character set is unclear, since Windows-1252 gives words such as '{word}'. "
                "Set `encoding`, such as mac_roman, cp850 or cp1250",
                "encoding",
            )
    return charset


def decode_text(data: bytes, charset: str) -> str:
    """Decodes one record of a file strictly. `charset` is what `guess_charset` said of the start of that file."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        failure = error
    charset = charset or guess_charset(data)
    # 0xFF is the commonest byte of corrupt data, and as Windows-1252 it would pass for the rarest letter.
    if charset != "cp1252" or not re.search(rb"(?<![aeouAEOU'Hh])\xff", data):
        with suppress(UnicodeDecodeError):
            return data.decode(charset)
    raise Damage(f"byte 0x{data[failure.start]:02X} is not valid UTF-8 (set `encoding` if the file has another)")


def decode_page(data: bytes, declared: str = "") -> str:
    """Tries a byte-order mark, UTF-8, the HTTP header, the page's own declaration and detection, in that order."""
    if marked := marked_charset(data):
        return data.decode(marked, "replace")
    # ISO-2022-JP is all ASCII bytes. Looking for one byte first is many times faster.
    if b"\x1b" not in data or b"\x1b$B" not in data:
        with suppress(UnicodeDecodeError):
            return data.decode()
        if _is_mostly_utf8(data):
            return data.decode(errors="ignore")
    meta = _META_CHARSET.search(data, 0, 16384)
    for label in (declared, meta[1].decode() if meta else ""):
        charset = _python_name(label)
        # Latin-1 is what servers claim when nobody told them, and any bytes decode as it.
        if charset and charset != "cp1252" and not charset.startswith("utf"):
            text = data.decode(charset, "replace")
            if text.count("\ufffd") <= _count_high_bytes(data) / 50:
                return text.replace("\ufffd", "")
    return data.decode(_legacy_charset(data), "replace")


def _count_high_bytes(data: bytes) -> int:
    return len(data.translate(None, _ASCII))


def _is_mostly_utf8(data: bytes) -> bool:
    """Other character sets form valid UTF-8 sequences only by chance, for well under half of their bytes."""
    return _count_high_bytes(data.decode(errors="ignore").encode()) > 0.6 * _count_high_bytes(data)


def _legacy_charset(data: bytes) -> str:
    if _count_high_bytes(data) < _EVIDENCE_BYTES and not _RUN_OF_HIGH_BYTES.search(data):
        return "cp1252"
    words = b" ".join(word for word in re.split(rb"[\s<>]+", data[: 1 << 20]) if not word.isascii())
    (detector := EncodingDetector()).update(words)
    charset = _python_name(detector.encoding(html5_compatible=False) or "")
    return charset if charset and not charset.startswith("utf") else "cp1252"


def _python_name(label: str) -> str | None:
    # Browsers read these labels as supersets, and pages rely on that.
    supersets = {"shift_jis": "cp932", "euc_kr": "cp949", "gbk": "gb18030", "iso8859-11": "cp874", "big5": "big5hkscs"}
    label = {"cp949": "euc-kr"}.get(label, label)  # The detector's name for it is no label of HTML's.
    try:
        standard = map_encoding_to_html5(label, fallback_utf8=False) or ""
        name = codecs.lookup(standard.lower().replace("windows-", "cp").removesuffix("-i")).name
    except (LookupError, ValueError):
        return None
    return supersets.get(name, name)
