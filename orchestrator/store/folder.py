"""A folder in the store. A file appears in it whole or not at all."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import xxhash

from orchestrator.errors import DamagedError, LeaseLostError
from orchestrator.store.filesystem import connect, is_local

_PARTIAL = ".partial"


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def checksum_of_stream(stream: IO[bytes]) -> str:
    digest = xxhash.xxh3_128()
    while block := stream.read(1 << 20):
        digest.update(block)
    return digest.hexdigest()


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
        if len(data) != self.size or checksum(data) != self.checksum:
            raise DamagedError(f"{self.url} is damaged: its checksum is not the one that was recorded")
        return data

    def read_range(self, start: int, stop: int, expected_checksum: str) -> bytes:
        """Part of the content, checked against a checksum that the writer took of that part."""
        data = self._fetch(start, stop) if stop > start else b""
        if checksum(data) != expected_checksum:
            raise DamagedError(f"{self.url} is damaged: bytes {start} to {stop} do not match their checksum")
        return data

    def _fetch(self, start: int | None, stop: int | None) -> bytes:
        filesystem, path = connect(self.url)
        try:
            if filesystem.size(path) != self.size:
                raise DamagedError(f"{self.url} is damaged: it no longer has {self.size} bytes")
            return filesystem.cat_file(path, start=start, end=stop)
        except FileNotFoundError:
            raise DamagedError(f"{self.url} is missing") from None


@dataclass
class Folder:
    url: str
    fence: str | None = None
    """The URL of the lease that would replace ours. Once it exists, this folder refuses every change."""
    written: dict[str, StoredFile] = field(default_factory=dict, compare=False, repr=False)
    """What has been written through this very object, by name."""

    def __truediv__(self, name: str) -> Folder:
        return Folder(self.url_of(name), self.fence)

    def url_of(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}" if name else self.url

    def exists(self, name: str) -> bool:
        return _is_file(self.url_of(name))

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
        filesystem, root = connect(self.url)
        paths = (path for path in filesystem.find(root) if path != root and not path.endswith(_PARTIAL))
        return sorted(path[len(root) :].lstrip("/") for path in paths)

    def write(self, name: str, data: bytes, *, exclusive: bool = False) -> StoredFile:
        """Writes a file. With `exclusive`, only the first writer succeeds and the others get FileExistsError."""
        url = self.url_of(name)
        if is_local(url):
            with self._staged(url, exclusive) as stream:
                stream.write(data)
        else:
            self.check_fence()
            filesystem, path = connect(url)
            filesystem.pipe_file(path, data, mode="create" if exclusive else "overwrite")
        self.written[name] = StoredFile(url, len(data), checksum(data))
        return self.written[name]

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
        self.check_fence()
        filesystem, root = connect(self.url_of(name))
        if is_local(self.url) and os.path.isdir(root):
            shutil.rmtree(root, ignore_errors=True)
            return
        # One by one, because several S3-compatible servers reject botocore's bulk delete.
        for path in filesystem.find(root):
            with suppress(FileNotFoundError):
                filesystem.rm_file(path)

    def check_fence(self) -> None:
        if self.fence and _is_file(self.fence):
            raise LeaseLostError(f"{self.url}: another driver has taken over, so this one writes nothing more")

    @contextmanager
    def _staged(self, url: str, exclusive: bool = False) -> Iterator[IO[bytes]]:
        filesystem, path = connect(url)
        folder = Path(path).parent if is_local(url) else Path(tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{uuid.uuid4().hex}{_PARTIAL}"
        try:
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            self.check_fence()
            if not is_local(url):
                filesystem.put_file(str(partial), path)
            elif exclusive:
                os.link(partial, path)
            else:
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _is_file(url: str) -> bool:
    # fsspec's own `exists` answers "no" to an outage, which would turn a fault into a cache miss.
    filesystem, path = connect(url)
    try:
        return filesystem.info(path)["type"] == "file"
    except (FileNotFoundError, NotADirectoryError):
        return False
