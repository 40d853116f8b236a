"""Copies a rank's slices into ready safetensors files in memory, uploads them, and commits the manifest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from orchestrator.checkpoints.reader import FORMAT, WEIGHTS, content_checksum
from orchestrator.errors import InputError
from orchestrator.steps.step import MANIFEST, describe_files
from orchestrator.store.cache import FLOAT_BYTES, float_layout
from orchestrator.store.folder import Folder, checksum

# A file of this size goes up in one request, which is retried cheaply and leaves nothing behind when it is cut off.
FILE_BYTES = 64 << 20
_PARALLEL_UPLOADS = 4


class Slice(NamedTuple):
    """Elements `start` to `stop` of a flattened tensor."""

    group: str
    """`weights`, or the name of a part of the optimiser's state such as `exp_avg`."""
    name: str
    shape: tuple[int, ...]
    start: int
    stop: int


@dataclass
class _File:
    kind: str
    slices: list[tuple[int, Slice]] = field(default_factory=list)
    """Each with the index of the slice that it was cut from."""
    offsets: list[int] = field(default_factory=list)
    content: bytearray = field(default_factory=bytearray)

    def values(self, index: int) -> np.ndarray:
        part = self.slices[index][1]
        return np.frombuffer(self.content, np.float32, part.stop - part.start, self.offsets[index])


class Snapshot:
    """Host memory for one rank's share of a checkpoint. It serves every save, so that a save pauses only for a copy."""

    def __init__(self, slices: Sequence[Slice]) -> None:
        self._slices = slices
        self._files = [file for kind in (WEIGHTS, "optimizer") for file in _pack(slices, kind)]
        for file in self._files:
            shapes = {f"{part.group}/{part.name}@{part.start}": (part.stop - part.start,) for _, part in file.slices}
            header, offsets, size = float_layout(shapes)
            file.offsets, file.content = list(offsets.values()), bytearray(size)
            file.content[: len(header)] = header

    def targets(self) -> Iterator[tuple[int, int, np.ndarray]]:
        """(index of a slice, offset within it, the memory that its values from there on go to)."""
        for file in self._files:
            for position, (index, part) in enumerate(file.slices):
                yield index, part.start - self._slices[index].start, file.values(position)

    def upload(self, folder: Folder, label: str, read_back: bool = False) -> dict[str, Any]:
        """Returns this rank's part of the manifest. No other writer, alive or thought dead, may use the same label."""

        def send(number: int) -> list[dict[str, Any]]:
            file = self._files[number]
            name = f"{file.kind}-{label}-{number:04d}.safetensors"
            entries = []
            for position, (_, part) in enumerate(file.slices):
                values = file.values(position)
                if not np.isfinite(values).all():
                    raise InputError(f"training has diverged: {part.name} is no longer finite", "train.learning_rate")
                place = {"file": name, "offset": file.offsets[position], "checksum": checksum(values.data)}
                entries.append(part._asdict() | place)
            stored = folder.write(name, file.content)
            if read_back:
                stored.read()
            return entries

        with ThreadPoolExecutor(_PARALLEL_UPLOADS) as pool:
            slices = [entry for entries in pool.map(send, range(len(self._files))) for entry in entries]
        return {"files": describe_files(folder.written), "slices": slices}


def _pack(slices: Sequence[Slice], kind: str) -> list[_File]:
    files: list[_File] = []
    room = 0
    for index, whole in enumerate(slices):
        start = whole.start
        while (whole.group == WEIGHTS) == (kind == WEIGHTS) and start < whole.stop:
            if room == 0:
                files.append(_File(kind))
                room = FILE_BYTES // FLOAT_BYTES
            stop = min(whole.stop, start + room)
            files[-1].slices.append((index, whole._replace(start=start, stop=stop)))
            room, start = room - (stop - start), stop
    return files


def commit(folder: Folder, uploads: Sequence[dict[str, Any]], state: dict[str, Any]) -> None:
    """Makes the checkpoint exist, from what every rank's `upload` returned."""
    tensors: dict[str, dict[str, Any]] = {}
    for entry in sorted((entry for upload in uploads for entry in upload["slices"]), key=lambda entry: entry["start"]):
        tensor = tensors.setdefault(entry["group"], {}).setdefault(
            entry["name"], {"shape": entry["shape"], "slices": []}
        )
        tensor["slices"].append({key: entry[key] for key in ("start", "stop", "file", "offset", "checksum")})
    files = {name: file for upload in uploads for name, file in upload["files"].items()}
    content = {"state": state, "files": files, "tensors": tensors}
    folder.write_json(MANIFEST, {"format": FORMAT, "checksum": content_checksum(content), **content}, exclusive=True)
