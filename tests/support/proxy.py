"""Stands between an S3 client and a real server on loopback, and injects faults."""

import http.client
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
_ERROR = b"<Error><Code>InternalError</Code><Message>Something went wrong.</Message></Error>"


class FaultyProxy(ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = urlsplit(upstream).netloc, f"http://127.0.0.1:{self.server_port}"
        self.injected = []
        self.on_request = lambda method, path, body: None
        """May return a fault for this request."""
        self.on_success = lambda method, path, body: None
        self._planned, self._down_until = deque(), 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def plan(self, faults):
        """The next requests meet these: slow_down, error, cut_request, cut_response or None."""
        self._planned.extend(faults)

    def outage(self, seconds):
        self._down_until = time.monotonic() + seconds

    def handle_error(self, request, address):
        pass  # Clients are killed in mid-request on purpose.

    def planned_fault(self):
        if time.monotonic() < self._down_until:
            return "cut_request"
        with suppress(IndexError):
            if fault := self._planned.popleft():
                self.injected.append(fault)
                return fault
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.planned_fault() or self.server.on_request(self.command, self.path, body)
        if fault == "cut_request":
            return self.cut()
        if fault == "slow_down":
            return self.answer(503, [("Content-Length", len(_SLOW_DOWN))], _SLOW_DOWN)
        if fault == "error":
            return self.answer(500, [("Content-Length", len(_ERROR))], _ERROR)
        upstream = http.client.HTTPConnection(self.server.upstream, timeout=60)
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        upstream.request(self.command, self.path, body, headers)
        response = upstream.getresponse()
        content = response.read()
        upstream.close()
        if response.status < 300:
            self.server.on_success(self.command, self.path, body)
        headers = [pair for pair in response.getheaders() if pair[0].lower() not in ("transfer-encoding", "connection")]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(content)))
        if fault != "cut_response":
            return self.answer(response.status, headers, content)
        if content:
            self.answer(response.status, headers, content[: len(content) // 2])
        return self.cut()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def cut(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)
