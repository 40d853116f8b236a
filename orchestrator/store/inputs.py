"""The user's own files: finding them, identifying them by content, and their copies for a cluster.

An object store would identify a copy by its ETag. An upload's manifest keeps the originals' digests, so that a run on a
cluster has the same fingerprints as one on the machine that the files came from.
"""

from __future__ import annotations

import io
import os
import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from platformdirs import user_cache_path

from orchestrator.errors import InputError, StoppedError
from orchestrator.store.filesystem import at_commit, connect, first_contact, is_local, retry
from orchestrator.store.folder import Folder, checksum, checksum_of_stream, to_json
from orchestrator.store.listing import Details, Listing
from orchestrator.store.remote import CHUNK_BYTES, RemoteFile, is_http

FILES, MANIFEST = "files", "upload.json"
_FORMAT = 1
_UPLOADED = re.compile(rf"(.*?/uploads/[0-9a-f]{{32}})/{FILES}/(.+)", re.DOTALL)


def describe(store: str, files: Mapping[str, tuple[int, str]]) -> tuple[Folder, dict[str, Any]]:
    """The folder for files with these sizes and digests by name, and the manifest to write there last."""
    entries = {name: {"size": size, "digest": digest} for name, (size, digest) in sorted(files.items())}
    return Folder(store) / f"uploads/{checksum(to_json(entries))}", {"format": _FORMAT, "files": entries}


def is_upload(url: str) -> bool:
    return _UPLOADED.fullmatch(url) is not None


def original_digest(url: str, size: int | None) -> str | None:
    """None for a file that is no upload, or no longer has the size that was uploaded."""
    match = _UPLOADED.fullmatch(url)
    try:
        entry = _entries(match[1]).get(match[2]) if match else None
    except FileNotFoundError:
        return None
    return entry["digest"] if entry and entry["size"] == size else None


@lru_cache(maxsize=32)
def _entries(folder: str) -> dict[str, Any]:
    manifest = Folder(folder).read_json(MANIFEST)
    if manifest is None:
        raise FileNotFoundError(folder)  # Raised, so that it is not cached.
    if manifest["format"] > _FORMAT:
        raise InputError(f"{folder} was uploaded by a later release: upgrade orchestrator")
    return manifest["files"]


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

    @retry
    def is_unchanged(self) -> bool:
        """Whether the file at `url` still has this content."""
        try:
            if is_local(self.url):
                return _still_matches(self, _stamp(Path(self.url)))
            if is_http(self.url):
                return _identify_on_server(self.url, wait=True) == self
            filesystem, path = connect(self.url)
            return _identify(self.url, filesystem.info(path)) == self
        except FileNotFoundError:
            return False


def open_input(url: str, *, wait: bool = False) -> IO[bytes]:
    """Opens a file for reading. It can seek wherever the server allows that, and reads ride out outages.

    Opening fails within seconds when there is no answer. Pass `wait` where the address is known to be right.
    """
    if is_local(url):
        return open(url, "rb")
    file = RemoteFile(url)
    file.connect(wait)
    return io.BufferedReader(file, CHUNK_BYTES)


def find_files(pattern: str, key: str | None = None, *, without: Collection[str] = ()) -> list[InputFile]:
    """The files that a file name, folder, glob or URL stands for, in sorted order. Hidden files are left out.

    `key` is the config key to blame when there are none. The files and folders in `without` are left out too, unless
    the pattern itself names them or starts inside them.
    """
    try:
        if is_http(pattern):
            files = [_identify_on_server(pattern, wait=False)]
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


def _identify_on_server(url: str, wait: bool) -> InputFile:
    with RemoteFile(url, request_bytes=1) as file:
        file.connect(wait)
        return _identify(url, {"ETag": file.etag, "size": file.size})


def _identify(url: str, details: dict[str, Any]) -> InputFile:
    tags = (details[name] for name in ("ETag", "etag", "blob_id") if details.get(name))
    tag = original_digest(url, details.get("size")) or next(tags, None)
    if tag and details.get("size") is not None:
        return InputFile(url, details["size"], str(tag).strip('"'))
    with RemoteFile(url) as file, io.BufferedReader(file, CHUNK_BYTES) as stream:
        digest = checksum_of_stream(stream)
        return InputFile(url, file.tell(), digest)
