"""A folder in the store. A file appears in it whole or not at all."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import xxhash

from orchestrator.errors import DamagedError, InputError, LeaseLostError, StoppedError
from orchestrator.store.failures import status_of
from orchestrator.store.filesystem import connect, in_parallel, is_local, retry
from orchestrator.store.listing import Listing
from orchestrator.store.s3 import Content, S3Path, is_s3

_PARTIAL = ".partial"
_PIECE_BYTES = 16 << 20
_REMOVALS_PER_FENCE = 100

NEEDS_CONDITIONAL_WRITES = (
    "the server does not support conditional writes (If-None-Match), without which two runs could overwrite each "
    "other's results. Upgrade it, or use another store"
)

WORK = "work"
"""Files under this folder of a step's output are scaffolding, and are removed when the step is finished. What a power
cut takes of them is made again, so no one waits for them to reach the disk."""


def checksum(data: bytes | bytearray | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def checksum_of_stream(stream: IO[bytes]) -> str:
    return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]


@contextmanager
def disk_of(path: str) -> Iterator[None]:
    """A full disk stops a run, which can be resumed. It is no crash, and restarting the workers would not help."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise StoppedError(f"{path} cannot be written: {error.strerror}. Make room there") from None


def to_json(value: Any) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"


@dataclass(frozen=True)
class StoredFile:
    """A small handle on a written file, to pass between workers in place of its content."""

    url: str
    size: int
    checksum: str

    def read(self) -> bytes:
        """The whole content, checked against what was written."""
        data = self._fetch(None, None)
        self.compare(checksum(data))
        return data

    def read_range(self, start: int, stop: int, expected_checksum: str) -> bytes:
        """Part of the content, checked against a checksum that the writer took of that part."""
        data = self._fetch(start, stop) if stop > start else b""
        if checksum(data) != expected_checksum:
            raise DamagedError(f"{self.url} is damaged: bytes {start} to {stop} do not match their checksum", self.url)
        return data

    def download(self, target: Path) -> None:
        """For a file too large to hold in memory."""
        with disk_of(str(target)):
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as stream:
                stream.writelines(self._pieces())

    def verify(self) -> None:
        """Checks the content without keeping it."""
        for _ in self._pieces():
            pass

    def check_size(self) -> None:
        if (Listing(self.url).details() or {}).get("size") != self.size:
            raise DamagedError(f"{self.url} is missing, or no longer has {self.size} bytes", self.url)

    def compare(self, found: str) -> None:
        if found != self.checksum:
            raise DamagedError(f"{self.url} is damaged: its checksum is not the one that was recorded", self.url)

    def _pieces(self) -> Iterator[bytes]:
        """The content, which is checked at its end. A request that fails costs only its own piece."""

        def piece(start: int) -> bytes:  # The last is open-ended, so that a file that has grown is noticed.
            return (
                self._fetch(start, start + _PIECE_BYTES)
                if start + _PIECE_BYTES < self.size
                else self._fetch(start or None, None)
            )

        digest, starts = xxhash.xxh3_128(), range(0, self.size or 1, _PIECE_BYTES)
        for data in map(piece, starts) if is_local(self.url) else in_parallel(piece, starts):
            digest.update(data)
            yield data
        self.compare(digest.hexdigest())

    @retry
    def _fetch(self, start: int | None, stop: int | None) -> bytes:
        filesystem, path = connect(self.url)
        try:
            return filesystem.cat_file(path, start=start, end=stop)
        except FileNotFoundError:
            raise DamagedError(f"{self.url} is missing", self.url) from None
        except Exception as error:  # Each fsspec back end raises its own client's errors.
            if status_of(error) == 416:  # A range beyond the file's end.
                raise DamagedError(f"{self.url} is damaged: it no longer has {self.size} bytes", self.url) from None
            raise


@dataclass
class Folder:
    url: str
    fence: str | None = None
    """The URL of the lease that would replace ours. Once it exists, this folder refuses every change."""
    written: dict[str, StoredFile] = field(default_factory=dict, compare=False, repr=False)
    """What has been written through this very object, by name."""

    def __truediv__(self, name: str) -> Folder:
        return Folder(self.url_of(name), self.fence)

    @property
    def parent(self) -> Folder:
        return Folder(self.url.rstrip("/").rpartition("/")[0])

    @property
    def name(self) -> str:
        return self.url.rstrip("/").rpartition("/")[2]

    def url_of(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}" if name else self.url

    def exists(self, name: str) -> bool:
        return Listing(self.url_of(name)).is_file()

    @retry
    def read(self, name: str) -> bytes:
        filesystem, path = connect(self.url_of(name))
        return filesystem.cat_file(path)

    def read_json(self, name: str) -> Any:
        """The value in a JSON file, or None when there is no such file."""
        try:
            return json.loads(self.read(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            raise DamagedError(f"{self.url_of(name)} is damaged: {error}") from None

    def names(self) -> list[str]:
        """The sorted names of all files in this folder and below it."""
        return sorted(name for name in Listing(self.url).files() if not name.endswith(_PARTIAL))

    def subfolders(self) -> list[str]:
        """The sorted names of the folders directly in this one. Some servers still show one that has been emptied."""
        return sorted(name for name, details in Listing(self.url).entries().items() if details["type"] == "directory")

    def write(self, name: str, data: bytes | bytearray, *, exclusive: bool = False) -> StoredFile:
        """Writes a file. With `exclusive`, only the first writer succeeds and the others get FileExistsError."""
        url = self.url_of(name)
        if is_local(url):
            with self._staged(url, exclusive) as stream:
                stream.write(data)
        else:
            self._send(url, data, exclusive)
        self.written[name] = StoredFile(url, len(data), checksum(data))
        return self.written[name]

    def adopt(self, name: str) -> None:
        """Counts a file that another process wrote as written through this object."""
        data = self.read(name)
        self.written[name] = StoredFile(self.url_of(name), len(data), checksum(data))

    def write_json(self, name: str, value: Any, *, exclusive: bool = False) -> StoredFile:
        return self.write(name, to_json(value), exclusive=exclusive)

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """A stream for a file too large to build in memory. It is published only if the block ends without error."""
        url = self.url_of(name)
        with self._staged(url) as stream:
            yield stream
            stream.flush()
            with open(stream.name, "rb") as copy:
                stored = StoredFile(url, os.path.getsize(stream.name), checksum_of_stream(copy))
        self.written[name] = stored

    def remove(self, name: str) -> None:
        """Removes a file, or a folder with all that is in it, if it exists."""
        root = connect(self.url_of(name))[1]
        if is_local(self.url) and os.path.isdir(root):
            self.check_fence()
            shutil.rmtree(root, ignore_errors=True)
            return
        paths = [f"{root}/{inner}" for inner in reversed(Listing(self.url_of(name)).files())] or [root]
        while paths:
            self._remove_some(paths)

    def abort_uploads(self) -> None:
        """Frees what a dead writer left of its uploads in this folder. Other stores than S3 do that by themselves."""
        if is_s3(self.url):
            S3Path(self.url).abort_uploads()

    def check_fence(self) -> None:
        if self.fence and Listing(self.fence).has_appeared():
            raise LeaseLostError(f"{self.url}: another driver has taken over, so this one writes nothing more")

    @retry
    def _remove_some(self, paths: list[str]) -> None:
        self.check_fence()
        filesystem = connect(self.url)[0]
        # One by one, because several S3-compatible servers reject botocore's bulk delete.
        for _ in range(min(len(paths), _REMOVALS_PER_FENCE)):
            with suppress(FileNotFoundError, NotADirectoryError):
                filesystem.rm_file(paths[-1])
            paths.pop()

    @retry
    def _send(self, url: str, content: Content, exclusive: bool) -> None:
        self.check_fence()
        filesystem, path = connect(url)
        try:
            if is_s3(url):
                S3Path(url).put(content, exclusive, self.check_fence)
            elif isinstance(content, Path):
                filesystem.put_file(str(content), path)
            else:
                filesystem.pipe_file(path, content, mode="create" if exclusive else "overwrite")
        except OSError as error:
            if exclusive and status_of(error) == 501:
                raise InputError(f"{url} cannot be written: {NEEDS_CONDITIONAL_WRITES}", "store") from None
            if not (exclusive and (isinstance(error, FileExistsError) or status_of(error) == 412)):
                raise
            if filesystem.cat_file(path) != content:  # Equal when our own request went through and was retried.
                raise FileExistsError(url) from None

    @contextmanager
    def _staged(self, url: str, exclusive: bool = False) -> Iterator[IO[bytes]]:
        path = connect(url)[1]
        folder = Path(path).parent if is_local(url) else Path(tempfile.gettempdir())
        partial = folder / f".{uuid.uuid4().hex}{_PARTIAL}"
        with disk_of(url if is_local(url) else str(folder)):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as stream:
                    yield stream
                    stream.flush()
                    if not url.startswith(self.url_of(f"{WORK}/")):
                        os.fsync(stream.fileno())
                if not is_local(url):
                    self._send(url, partial, exclusive)
                    return
                self.check_fence()
                if exclusive:
                    _link(partial, path)
                else:
                    partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)


def _link(source: Path, target: str) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        if source.stat().st_nlink == 1:  # Otherwise NFS has lost the answer, and sent the request again.
            raise
    except OSError as error:
        if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise InputError(
                f"{target} cannot be written: a store needs a file system with hard links", "store"
            ) from None
        raise


@contextmanager
def downloaded(files: Mapping[str, StoredFile], with_weights: bool = True) -> Iterator[str]:
    """A temporary folder that holds a checked copy of each file under its name."""
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as scratch:
        for name, file in files.items():
            if with_weights or not name.endswith(".safetensors"):
                file.download(Path(scratch, name))
        yield scratch
