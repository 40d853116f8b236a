"""The safetensors layout, for the two things that its library cannot do: fill a file in place and view one in place."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import numpy as np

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
