"""The user's own files: finding them, and identifying them by content and never by place."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from platformdirs import user_cache_path

from orchestrator.errors import InputError, StoppedError
from orchestrator.store.filesystem import at_commit, connect, is_local
from orchestrator.store.folder import checksum, checksum_of_stream
from orchestrator.store.listing import Details, Listing
from orchestrator.store.remote import CHUNK_BYTES, RemoteFile, is_http
from orchestrator.store.retries import first_contact, patient
from orchestrator.store.uploads import original_digest

# Smaller files are hashed faster than a cache entry is looked up and kept.
_CACHE_HASHES_FROM_BYTES = 8 << 20
# A file system's clock ticks coarsely: a file this fresh may change again under the same time stamp.
_SETTLED_AFTER_SECONDS = 2


@dataclass(frozen=True)
class InputFile:
    url: str
    size: int
    digest: str
    """A hash of the content, or an object's ETag."""
    name: str = field(default="", compare=False)
    """Its name within a folder or a glob, only where that reaches the step's result. It then enters the fingerprint."""

    @patient
    def is_unchanged(self) -> bool:
        """Whether the file at `url` still has this content."""
        try:
            if is_local(self.url):
                return _still_matches(self, _stamp(Path(self.url)))
            if is_http(self.url):
                return _identify_on_server(self.url, patiently=True) == self
            filesystem, path = connect(self.url)
            return _identify(self.url, filesystem.info(path)) == self
        except FileNotFoundError:
            return False


def open_input(url: str, *, patiently: bool = False) -> IO[bytes]:
    """Opens a file for reading. It can seek wherever the server allows that, and reads ride out outages.

    Opening fails within seconds when there is no answer. Open `patiently` where the address is known to be right.
    """
    if is_local(url):
        return open(url, "rb")
    file = RemoteFile(url)
    file.connect(patiently)
    return io.BufferedReader(file, CHUNK_BYTES)


def find_files(pattern: str, key: str | None = None, *, without: Collection[str] = ()) -> list[InputFile]:
    """The files that a file name, folder, glob or URL stands for, in sorted order. Hidden files are left out.

    `key` is the config key to blame when there are none. The files and folders in `without` are left out too, unless
    the pattern itself names them or starts inside them.
    """
    try:
        if is_http(pattern):
            files = [_identify_on_server(pattern, patiently=False)]
        else:
            matches = _matches(pattern, without)
            files = [_identify_on_disk(Path(url)) if is_local(url) else _identify(url, matches[url]) for url in matches]
    except FileNotFoundError as error:
        if is_local(pattern):
            raise InputError(f"{error.filename} cannot be read: it is a broken link, or has just gone", key) from error
        files = []
    except StoppedError:
        raise
    except InputError as error:
        raise InputError(str(error), key) from error
    except Exception as error:  # Each fsspec back end raises its own client's errors.
        place = getattr(error, "filename", None) or pattern
        raise InputError(f"{place} cannot be read: {getattr(error, 'strerror', None) or error}", key) from error
    if not files:
        raise InputError(f"no file matches {pattern}", key)
    return sorted(files, key=lambda file: file.url)


def local_size(pattern: str, without: Collection[str] = ()) -> int:
    """The bytes that `find_files` would have to hash for a local pattern."""
    return sum(details.get("size", 0) for details in _matches(pattern, without).values())


def _matches(pattern: str, without: Collection[str]) -> dict[str, Details]:
    skipped = {place.rstrip("/") for place in without if not f"{pattern}/".startswith(f"{place.rstrip('/')}/")}
    with first_contact(f"{pattern} cannot be read"):
        listing = Listing(at_commit(pattern))
        listing.root().details()
    return listing.glob(skip=lambda found: found.url in skipped)


def _identify_on_disk(path: Path) -> InputFile:
    size = path.stat().st_size
    return InputFile(str(path), size, original_digest(str(path), size) or _content_hash(path))


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{path}\0{status.st_ino}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}"


@lru_cache(maxsize=64)
def _still_matches(file: InputFile, stamp: str) -> bool:
    """`stamp` keys the cache, so that a worker hashes a huge file once and not after each of its pieces."""
    return _identify_on_disk(Path(file.url)) == file


def _content_hash(path: Path) -> str:
    status, stamp = path.stat(), _stamp(path)
    entry = user_cache_path("orchestrator") / "hashes" / checksum(os.fsencode(stamp))
    cacheable = status.st_size >= _CACHE_HASHES_FROM_BYTES and time.time() - status.st_ctime > _SETTLED_AFTER_SECONDS
    if cacheable:
        with suppress(OSError):
            if len(digest := entry.read_text()) == len(entry.name):
                return digest
    with path.open("rb") as stream:
        digest = checksum_of_stream(stream)
    if cacheable:
        with suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_text(digest)
    return digest


def _identify_on_server(url: str, patiently: bool) -> InputFile:
    with RemoteFile(url, request_bytes=1) as file:
        file.connect(patiently)
        return _identify(url, {"ETag": file.etag, "size": file.size})


def _identify(url: str, details: dict[str, Any]) -> InputFile:
    tags = (details[name] for name in ("ETag", "etag", "blob_id") if details.get(name))
    tag = original_digest(url, details.get("size")) or next(tags, None)
    if tag and details.get("size") is not None:
        return InputFile(url, details["size"], str(tag).strip('"'))
    with RemoteFile(url) as file, io.BufferedReader(file, CHUNK_BYTES) as stream:
        digest = checksum_of_stream(stream)
        return InputFile(url, file.tell(), digest)
