"""The files inside ZIP and tar archives, as streams. Nothing is unpacked to a disk."""

from __future__ import annotations

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

from orchestrator.sources.records import Damage, Truncated, Unreadable
from orchestrator.sources.stream import Forward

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

    return cast(IO[bytes], Forward(read))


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
