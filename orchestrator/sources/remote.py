"""Reads a remote file through throttling and cut connections, going on from the offset that it had reached."""

from __future__ import annotations

import glob
import io
import re
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import IO, Any

from orchestrator.errors import InputError
from orchestrator.store.filesystem import connect, is_local, scheme_of
from orchestrator.store.inputs import InputFile, find_files, open_input
from orchestrator.store.retries import patient

_CHUNK_BYTES = 64 << 10
# Requests grow while reading goes straight on: a seek wastes little, and a long file takes few of them.
_FIRST_REQUEST_BYTES = 1 << 20
_LARGEST_REQUEST_BYTES = 64 << 20
_SILENCE_SECONDS = 60
_LONGEST_RETRY_AFTER = 120
_CONTENT_RANGE = re.compile(r"bytes \d+-\d+/(\d+)")

_thread = threading.local()


def open_file(url: str) -> IO[bytes]:
    if is_local(url):
        return open_input(url)
    file = io.BufferedReader(RemoteFile(url), _CHUNK_BYTES)
    file.peek()  # A missing file fails here, and the first answer tells whether the server can seek.
    return file


def read_range(url: str, start: int, length: int) -> bytes:
    """Asks for just those bytes. There are fewer if the file ends early."""
    with RemoteFile(url, length, start + length) as file:
        file.seek(start)
        data = b""
        while len(data) < length and (more := file.read(length - len(data))):
            data += more
        return data


def seconds_to_wait(retry_after: str) -> float:
    """The meaning of a Retry-After header, which holds seconds or a date."""
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(retry_after)
        return max(0.0, mktime_tz(date) - time.time() if date else float(retry_after))
    return 0.0


class RemoteFile(io.RawIOBase):
    def __init__(self, url: str, request_bytes: int = _FIRST_REQUEST_BYTES, size: int | None = None) -> None:
        """`size` saves an object store the request that asks for it."""
        self.url = url
        self._is_http = scheme_of(url) in ("http", "https")
        self._first_request_bytes = self._request_bytes = request_bytes
        self._at, self._ranges = 0, True
        self._size = size
        self._chunk = memoryview(b"")
        self._answer: Generator[bytes] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._ranges

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (0, self._at, self._size or 0)[whence]
        if target != self._at:
            self._hang_up()
            self._at, self._request_bytes = target, self._first_request_bytes
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._chunk = self._chunk or memoryview(self._next_chunk())
        length = min(len(buffer), len(self._chunk))
        buffer[:length], self._chunk = self._chunk[:length], self._chunk[length:]
        self._at += length
        return length

    def close(self) -> None:
        self._hang_up()
        super().close()

    @patient
    def identify(self) -> list[InputFile]:
        """What `find_files` says of this file now."""
        try:
            return find_files(self.url if self._is_http else glob.escape(self.url))
        except InputError as error:  # It cannot tell a busy server from a file that is gone, and reading can.
            read_range(self.url, 0, 1)
            raise ConnectionError(str(error)) from None

    def _hang_up(self) -> None:
        if self._answer:
            self._answer.close()
        self._answer, self._chunk = None, memoryview(b"")

    @patient
    def _next_chunk(self) -> bytes:
        # An answer that has raised is at its end, so the next try asks again from the offset.
        if self._answer and (chunk := next(self._answer, b"")):
            return chunk
        if self._size is not None and self._at >= self._size:
            return b""
        self._answer = (self._ask_server if self._is_http else self._ask_store)(self._at + self._request_bytes)
        chunk = next(self._answer, b"")
        if not chunk and (self._size is None or self._at < self._size):
            raise ConnectionError("the answer was empty")
        self._request_bytes = min(4 * self._request_bytes, _LARGEST_REQUEST_BYTES)
        return chunk

    def _ask_store(self, stop: int) -> Generator[bytes]:
        filesystem, path = connect(self.url)
        try:
            self._size = filesystem.size(path) if self._size is None else self._size
            stop = min(stop, self._size)
            data = filesystem.cat_file(path, start=self._at, end=stop) if self._at < stop else b""
        except Exception as error:  # Each fsspec back end raises its own client's errors.
            if "Credentials" in type(error).__name__:
                raise PermissionError(str(error)) from None
            raise
        if self._at + len(data) < stop:  # A cut body raises, so this is where the file ends.
            self._size = self._at + len(data)
        yield data

    def _ask_server(self, stop: int) -> Generator[bytes]:
        # Not through fsspec, which reports a throttled request as a missing file and keeps nothing of a cut body.
        headers = {"Range": f"bytes={self._at}-{stop - 1}", "Accept-Encoding": "identity"}
        with _session().get(self.url, headers=headers, stream=True, timeout=_SILENCE_SECONDS) as response:
            if response.status_code == 416:
                self._size = self._at
                return
            _raise_for_status(response)
            span = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
            self._ranges, partial = span is not None, response.status_code == 206
            offset = self._at if partial else 0
            self._size = int(span[1]) if span else self._size
            while chunk := response.raw.read(_CHUNK_BYTES):
                known, offset = self._at - offset, offset + len(chunk)  # A server without ranges starts over.
                if known < len(chunk):
                    yield chunk[known:]
            if not partial or (not span and offset < stop):
                self._size = offset


def _session() -> Any:
    import requests

    if not hasattr(_thread, "session"):
        _thread.session = requests.Session()
    return _thread.session


def _raise_for_status(response: Any) -> None:
    status = response.status_code
    cause = f"HTTP {status} {response.reason}"
    if status in (408, 429) or status >= 500:
        time.sleep(min(seconds_to_wait(response.headers.get("Retry-After", "")), _LONGEST_RETRY_AFTER))
        raise ConnectionError(cause)
    if status >= 300:
        raise (FileNotFoundError if status in (404, 410) else PermissionError)(cause)
