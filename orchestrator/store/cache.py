"""Memory maps of stored files through a node's bounded cache, and views of the tensors in them."""

from __future__ import annotations

import fcntl
import json
import math
import mmap
import os
import shutil
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from orchestrator.store.filesystem import is_local
from orchestrator.store.folder import StoredFile, disk_of

_TYPES = {"U8": np.uint8, "U16": np.uint16, "U32": np.uint32, "I64": np.int64, "F32": np.float32}
FLOAT_BYTES = 4


def float_layout(shapes: Mapping[str, tuple[int, ...]]) -> tuple[bytes, dict[str, int], int]:
    """The header of a file of float32 tensors, the byte at which each starts, and the file's size."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    size = 0
    for name, shape in shapes.items():
        end = size + FLOAT_BYTES * math.prod(shape)
        entries[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [size, end]}
        size = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + entries[name]["data_offsets"][0] for name in shapes}, len(header) + size


class Entry(NamedTuple):
    """A tensor, which takes the bytes of its file from `start` to `stop`."""

    dtype: str
    shape: list[int]
    start: int
    stop: int


def read_header(stream: IO[bytes]) -> dict[str, Entry]:
    return _entries(stream.read(int.from_bytes(stream.read(8), "little")))


def view_tensors(content: Any) -> dict[str, np.ndarray]:
    """The arrays in a file's bytes or memory map, without a copy."""
    entries = _entries(bytes(content[8 : 8 + int.from_bytes(content[:8], "little")]))
    return {
        name: np.frombuffer(content, _TYPES[dtype], math.prod(shape), start).reshape(shape)
        for name, (dtype, shape, start, _) in entries.items()
    }


def _entries(header: bytes) -> dict[str, Entry]:
    return {
        name: Entry(entry["dtype"], entry["shape"], *(8 + len(header) + end for end in entry["data_offsets"]))
        for name, entry in json.loads(header).items()
        if name != "__metadata__"
    }


# Each map holds a file descriptor, and many systems allow a process only 1,024.
_MOST_OPEN_MAPS = 128


class FileCache:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.folder, self.limit_bytes = folder, limit_bytes
        self._maps: OrderedDict[str, mmap.mmap] = OrderedDict()
        self._verified: set[str] = set()
        self._guard = threading.Lock()

    def open(self, file: StoredFile) -> mmap.mmap:
        """The file's checked content. A local file is mapped where it lies."""
        with self._guard:
            if file.url in self._maps:
                self._maps.move_to_end(file.url)
                return self._maps[file.url]
        content = self._map_in_place(file) if is_local(file.url) else self._map_copy(file)
        with self._guard:
            self._maps[file.url] = content
            # A removed file takes up disk for as long as it is mapped, so the maps keep to the limit too.
            while len(self._maps) > _MOST_OPEN_MAPS or (
                len(self._maps) > 1 and sum(map(len, self._maps.values())) > self.limit_bytes
            ):
                self._maps.popitem(last=False)
        return content

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _map_in_place(self, file: StoredFile) -> mmap.mmap:
        if file.url not in self._verified:
            file.read()
            self._verified.add(file.url)
        return _map(Path(file.url))

    def _map_copy(self, file: StoredFile) -> mmap.mmap:
        path = self.folder / f"{file.checksum}.copy"
        # One process downloads a file while the others wait for it. 256 locks bound the number of lock files.
        with self._locked(file.checksum[:2]):
            with suppress(FileNotFoundError):
                os.utime(path)
                return _map(path)
            data = file.read()
            with self._locked("room"), disk_of(str(self.folder)):
                self._make_room(len(data))
                partial = self.folder / "partial"
                partial.write_bytes(data)
                partial.replace(path)
                return _map(path)

    def _make_room(self, needed: int) -> None:
        copies = sorted((path.stat().st_mtime_ns, path.stat().st_size, path) for path in self.folder.glob("*.copy"))
        used = needed + sum(size for _, size, _ in copies)
        for _, size, path in copies:
            if used <= self.limit_bytes:
                break
            path.unlink()
            used -= size

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.folder / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
