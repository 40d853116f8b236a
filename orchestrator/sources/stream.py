"""Reads lines and runs of bytes from content that may have gaps."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable, Iterator

from orchestrator.sources.compression import Blocks
from orchestrator.sources.records import MAX_RECORD_BYTES, OVER_TEXT_LIMIT, Damage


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

    def read_until_gap(self, length: int) -> bytes:
        """Up to `length` bytes. For content that cannot go on after a gap, which is then its end."""
        try:
            return self.read(min(length, len(self._block) - self._at)) if self._fill() else b""
        except Damage:
            self.drain()
            return b""

    def readline(self, most: int = sys.maxsize) -> bytes:
        """A line with its end, or its first `most` bytes, or nothing at the end of the file.

        A line past the limit for a record is skipped, and raises.
        """
        parts, length, end = [], 0, 0
        while not end and length < most and self._fill():
            stop = self._at + most - length
            end = self._block.find(b"\n", self._at, stop) + 1
            stop = end or min(stop, len(self._block))
            length += stop - self._at
            if length <= MAX_RECORD_BYTES:
                parts.append(self._block[self._at : stop])
            self._at = stop
        if length > MAX_RECORD_BYTES:
            raise Damage(OVER_TEXT_LIMIT)
        return b"".join(parts)

    def skip(self, length: int) -> bool:
        """Says whether there was that much."""
        while length and (part := self.read(min(length, 1 << 20))):
            length -= len(part)
        return not length

    def drain(self) -> None:
        """Goes to the end, past any gaps."""
        for _ in self._blocks:
            pass
        self._at = len(self._block)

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


class Forward(io.RawIOBase):
    """A `read` function as a file that cannot seek, for libraries that want one."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._read(size if size >= 0 else sys.maxsize)
