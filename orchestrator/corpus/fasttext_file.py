"""Checks a fastText model before it is loaded, because fastText hangs or crashes on one that was cut short."""

from __future__ import annotations

import mmap
import struct
from typing import Any

_MAGIC = 793712314
_SUPERVISED = 3
_CENTROIDS = 256


def labels_of(path: str) -> list[str]:
    """Raises ValueError with the cause if the file is not a whole classifier."""
    with open(path, "rb") as file:
        if file.read(4) != struct.pack("<i", _MAGIC):
            raise ValueError("it is not a fastText model")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                kind, labels = _walk(data)
            except (struct.error, ValueError, OverflowError):
                raise ValueError("the fastText model is cut short or damaged") from None
    if kind != _SUPERVISED:
        raise ValueError("it holds fastText word vectors, not a classifier")
    return labels


def _walk(data: mmap.mmap) -> tuple[int, list[str]]:
    def take(layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, data.read(struct.calcsize(layout)))

    def skip_quantizer() -> None:
        data.seek(take("<4i")[0] * _CENTROIDS * 4, 1)

    def skip_matrix(quantized: bool) -> None:
        if not quantized:
            rows, columns = take("<2q")
            data.seek(rows * columns * 4, 1)
            return
        has_norms, rows, _, code_bytes = take("<?2qi")
        data.seek(code_bytes, 1)
        skip_quantizer()
        if has_norms:
            data.seek(rows, 1)
            skip_quantizer()

    kind = take("<14id")[9]
    entries, words, _, _, pruned = take("<3i2q")
    labels = []
    for index in range(entries):
        end = data.find(b"\0")
        if end < 0:
            raise ValueError
        if index >= words:
            labels.append(data[data.tell() : end].decode())
        data.seek(end + 10)  # The entry's count and type follow its text.
    data.seek(8 * max(pruned, 0), 1)
    (quantized,) = take("<?")
    skip_matrix(quantized)
    skip_matrix(take("<?")[0] and quantized)
    return kind, labels
