"""Reads a remote file through throttling and cut connections, going on from the offset that it had reached."""

from __future__ import annotations

import errno
import io
import math
import os
import random
import re
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import metadata
from typing import Any

from orchestrator.errors import StoppedError
from orchestrator.store.failures import HttpError, is_busy, may_pass
from orchestrator.store.filesystem import BUSY_AT_FIRST_CONTACT_SECONDS, connect, retry, retry_for, scheme_of
from orchestrator.store.listing import Listing

CHUNK_BYTES = 64 << 10
# Requests grow while reading goes straight on: a seek wastes little, and a long file takes few of them.
_FIRST_REQUEST_BYTES = 1 << 20
_LARGEST_REQUEST_BYTES = 64 << 20
_SILENCE_SECONDS = 60
_LONGEST_RETRY_AFTER = 120
# Common Crawl asks for no more than one retry a second.
_LEAST_PAUSE_SECONDS = 1
_FIRST_CONTACT_SECONDS = 3
_FIRST_SILENCE_SECONDS = 8
_CONTENT_RANGE = re.compile(r"bytes \d+-\d+/(\d+)")

_thread = threading.local()


def is_http(url: str) -> bool:
    return scheme_of(url) in ("http", "https")


class Pace:
    """Spaces the requests of several threads. A failure holds them all up and halves the rate, which then recovers."""

    def __init__(self, per_second: float) -> None:
        self._gap = self._least_gap = 1 / per_second
        self._ready_at, self._slowed_at, self._guard = 0.0, -math.inf, threading.Lock()

    @contextmanager
    def request(self) -> Iterator[None]:
        with self._guard:
            while (wait := self._ready_at - time.monotonic()) > 0:
                time.sleep(wait)
            self._gap = max(0.95 * self._gap, self._least_gap)
            self._ready_at = (sent_at := time.monotonic()) + self._gap
        try:
            yield
        except Exception:
            if sent_at > self._slowed_at:  # Requests that were under way together fail together, and count once.
                self._gap = max(min(2 * self._gap, _LEAST_PAUSE_SECONDS), self._least_gap)
                self._slowed_at = time.monotonic()
                self._ready_at = self._slowed_at + max(_least_pause(), self._gap)
            raise


def _least_pause() -> float:
    return _LEAST_PAUSE_SECONDS * random.uniform(1, 1.5)


def read_range(url: str, start: int, length: int, pace: Pace | None = None) -> bytes:
    """Asks for just those bytes. There are fewer if the file ends early."""
    with RemoteFile(url, length, start + length, pace) as file:
        file.seek(start)
        data = b""
        while len(data) < length and (more := file.read(length - len(data))):
            data += more
        return data


def seconds_to_wait(retry_after: str) -> float:
    """The meaning of a Retry-After header, which holds seconds or a date."""
    from email.utils import mktime_tz, parsedate_tz

    with suppress(ValueError, OverflowError):
        date = parsedate_tz(retry_after)
        return max(0.0, mktime_tz(date) - time.time() if date else float(retry_after))
    return 0.0


class RemoteFile(io.RawIOBase):
    def __init__(
        self, url: str, request_bytes: int = _FIRST_REQUEST_BYTES, size: int | None = None, pace: Pace | None = None
    ) -> None:
        """`size` saves an object store the request that asks for it."""
        self.url = url
        self.size = size
        self._turn = pace.request if pace else nullcontext
        self.etag: str | None = None
        """What an HTTP server called the content in its last answer."""
        self._first_request_bytes = self._request_bytes = request_bytes
        self._at, self._ranges = 0, True
        self._hurried = False
        self._chunk = memoryview(b"")
        self._answer: Generator[bytes] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._ranges

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (0, self._at, self.size or 0)[whence]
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

    def connect(self, wait: bool) -> None:
        """Waits for the first answer, which tells the size and whether the server can seek.

        An address that fails from the start is more likely wrong than busy, so this gives up within seconds, with an
        OSError, unless it is told to wait. A server that stays busy is a StoppedError either way.
        """
        if wait:
            self._chunk = memoryview(self._next_chunk())
            return
        self._hurried = True
        try:
            with retry_for(_FIRST_CONTACT_SECONDS, BUSY_AT_FIRST_CONTACT_SECONDS):
                self.connect(wait=True)
        except StoppedError as error:
            if is_busy(error):
                raise
            raise OSError(errno.EIO, f"its server does not answer: {_first_cause(error)}") from None
        finally:
            self._hurried = False

    def _hang_up(self) -> None:
        if self._answer:
            self._answer.close()
        self._answer, self._chunk = None, memoryview(b"")

    @retry
    def _next_chunk(self) -> bytes:
        # An answer that has raised is at its end, so the next try asks again from the offset.
        if self._answer and (chunk := next(self._answer, b"")):
            return chunk
        if self.size is not None and self._at >= self.size:
            return b""
        self._answer = (self._ask_server if is_http(self.url) else self._ask_store)(self._at + self._request_bytes)
        try:
            with self._turn():
                chunk = next(self._answer, b"")
        except HttpError as error:
            if may_pass(error, local=False):
                asked = seconds_to_wait(error.response.headers.get("Retry-After", ""))
                time.sleep(
                    max(min(asked, _FIRST_CONTACT_SECONDS if self._hurried else _LONGEST_RETRY_AFTER), _least_pause())
                )
            raise
        if not chunk and (self.size is None or self._at < self.size):
            raise ConnectionError("the answer was empty")
        self._request_bytes = min(4 * self._request_bytes, _LARGEST_REQUEST_BYTES)
        return chunk

    def _ask_store(self, stop: int) -> Generator[bytes]:
        filesystem, path = connect(self.url)
        try:
            if self.size is None:
                if (details := Listing(self.url).details()) is None:
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.url)
                self.size = details["size"]
            stop = min(stop, self.size)
            data = filesystem.cat_file(path, start=self._at, end=stop) if self._at < stop else b""
        except Exception as error:  # Each fsspec back end raises its own client's errors.
            if "Credentials" in type(error).__name__:
                raise PermissionError(errno.EACCES, str(error)) from None
            raise
        if self._at + len(data) < stop:  # A cut body raises, so this is where the file ends.
            self.size = self._at + len(data)
        yield data

    def _ask_server(self, stop: int) -> Generator[bytes]:
        # Not through fsspec, which reports a throttled request as a missing file and keeps nothing of a cut body.
        headers = {"Range": f"bytes={self._at}-{stop - 1}", "Accept-Encoding": "identity"}
        silence = _FIRST_SILENCE_SECONDS if self._hurried else _SILENCE_SECONDS
        with _session().get(self.url, headers=headers, stream=True, timeout=silence) as response:
            if response.status_code == 416:
                self.size = self._at
                return
            if response.status_code >= 300:
                error = HttpError(response, response.raw.read(1024))
                if may_pass(error, local=False) or response.status_code in (404, 410):
                    raise error
                raise PermissionError(errno.EACCES, str(error))
            self.etag = response.headers.get("ETag")
            span = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
            self._ranges, partial = span is not None, response.status_code == 206
            offset = self._at if partial else 0
            total = span[1] if span else "" if partial else response.headers.get("Content-Length", "")
            self.size = int(total) if total.isdecimal() else self.size
            while chunk := response.raw.read(CHUNK_BYTES):
                known, offset = self._at - offset, offset + len(chunk)  # A server without ranges starts over.
                if known < len(chunk):
                    yield chunk[known:]
            if not partial or (not span and offset < stop):
                self.size = offset


def _session() -> Any:
    import requests

    if not hasattr(_thread, "session"):
        _thread.session, name = requests.Session(), "orchestrator"
        with suppress(metadata.PackageNotFoundError):
            name += f"/{metadata.version('pretrain-orchestrator')}"
        _thread.session.headers["User-Agent"] = f"{name} (collects text for language models)"
    return _thread.session


def _first_cause(error: BaseException) -> str:
    """HTTP clients wrap the one phrase that matters, such as "Connection refused", in several layers."""
    while earlier := error.__cause__ or error.__context__:
        error = earlier
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
