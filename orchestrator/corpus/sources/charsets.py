"""Finds the character set of files, which state none, and of web pages, which misstate theirs."""

from __future__ import annotations

import codecs
import re
from contextlib import suppress

from resiliparse.parse.encoding import EncodingDetector, map_encoding_to_html5

from orchestrator.corpus.sources.compression import Blocks
from orchestrator.corpus.sources.records import Damage, Unreadable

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
    """The character set of text that states none. Empty while all of it is ASCII."""
    if sample.isascii():
        return ""
    return "utf-8" if _is_mostly_utf8(sample) else _legacy_charset(sample)


def file_charset(sample: bytes) -> str:
    """As `guess_charset`, but it refuses the old Mac and DOS character sets, which the detector takes for Windows'."""
    charset = guess_charset(sample)
    if charset.startswith(("cp1252", "cp1257", "iso8859")):
        signs = _SIGN_IN_A_WORD.findall(sample)
        if len(signs) > _count_high_bytes(sample) / 20:
            word = signs[0].decode("cp1252", "replace")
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
