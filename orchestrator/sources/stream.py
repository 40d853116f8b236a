"""Reads lines and runs of bytes from content that may have gaps."""

from __future__ import annotations

from collections.abc import Iterator

from orchestrator.sources.compression import Blocks
from orchestrator.sources.records import MAX_RECORD_BYTES, OVER_RECORD_LIMIT, Damage


class Stream:
    """A read that meets a gap raises its `Damage`. What it had so far is lost, and the next read starts after it."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._block, self._at = b"", 0

    def read(self, length: int) -> bytes:
        parts = []
        while length and self._fill():
            parts.append(self._block[self._at : self._at + length])
            self._at += len(parts[-1])
            length -= len(parts[-1])
        return b"".join(parts)

    def readline(self) -> bytes:
        """A line with its end, or nothing at the end of the file. A line past the limit is skipped, and raises."""
        parts, length, end = [], 0, 0
        while not end and self._fill():
            end = self._block.find(b"\n", self._at) + 1
            stop = end or len(self._block)
            length += stop - self._at
            if length <= MAX_RECORD_BYTES:
                parts.append(self._block[self._at : stop])
            self._at = stop
        if length > MAX_RECORD_BYTES:
            raise Damage(OVER_RECORD_LIMIT)
        return b"".join(parts)

    def skip(self, length: int) -> bool:
        """Says whether there was that much."""
        while length and (part := self.read(min(length, 1 << 20))):
            length -= len(part)
        return not length

    def unread(self, data: bytes) -> None:
        self._block, self._at = data + self._block[self._at :], 0

    def numbered_lines(self) -> Iterator[tuple[int, bytes | Damage]]:
        number = 1
        while True:
            try:
                if not (line := self.readline()):
                    return
                yield number, line
            except Damage as damage:
                yield number, Damage(damage.cause, f"line {number}")
            number += 1

    def _fill(self) -> bool:
        while self._at >= len(self._block):
            block = next(self._blocks, None)
            if block is None:
                return False
            if isinstance(block, Damage):
                raise block
            self._block, self._at = block, 0
        return True
