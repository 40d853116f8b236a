"""Real HTTP servers on loopback, which answer from a table and keep a log."""

import re
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class Reply:
    body: Any = b""
    """Bytes, or an iterable of them to send as chunks."""
    status: int = 200
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None
    """Hangs up after this much of the body."""


@dataclass
class Request:
    path: str
    headers: Any
    time: float


def redirect(target, status=302):
    return Reply(status=status, headers={"Location": target})


def in_turn(*replies):
    """Gives each reply once, and the last one from then on."""
    waiting = list(replies)
    return lambda request: waiting.pop(0) if len(waiting) > 1 else waiting[0]


def with_ranges(data):
    def answer(request):
        headers = {"ETag": f'"{hash(data)}"', "Content-Type": "application/octet-stream"}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers["Range"] or "")):
            return Reply(data, headers=headers)
        start, stop = int(span[1]), min(int(span[2]) + 1, len(data))
        if start >= len(data):
            return Reply(status=416)
        return Reply(data[start:stop], 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"})

    return answer


class Site(ThreadingHTTPServer):
    """`pages` maps a path, or "*" for all others, to bytes, a `Reply`, or a function from a `Request` to either."""

    def __init__(self, pages, address="127.0.0.1"):
        assert address.startswith("127.")
        self.pages, self.log = pages, []
        super().__init__((address, 0), _Handler)
        self.url = f"http://{address}:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_bind(self):
        self.socket.bind(self.server_address)  # The base class would also look up the address's name.
        self.server_port = self.socket.getsockname()[1]

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # Clients hang up on purpose.

    @property
    def paths(self):
        return [request.path for request in self.log]

    @property
    def gaps(self):
        return [later.time - earlier.time for earlier, later in zip(self.log, self.log[1:], strict=False)]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        request = Request(self.path, self.headers, time.time())
        self.server.log.append(request)
        reply = self.server.pages.get(self.path, self.server.pages.get("*", Reply(status=404)))
        reply = reply(request) if callable(reply) else reply
        reply = Reply(reply) if isinstance(reply, bytes) else reply
        whole = isinstance(reply.body, bytes)
        framing = {"Content-Length": len(reply.body)} if whole else {"Transfer-Encoding": "chunked"}
        self.send_response_only(reply.status)
        for name, value in ({"Content-Type": "text/html"} | framing | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if whole:
            self.wfile.write(reply.body[: reply.cut_at])
        else:
            for chunk in reply.body:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")
        if reply.cut_at is not None:
            self.close_connection = True
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)

    do_HEAD = do_GET
