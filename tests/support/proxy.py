"""Stands between a client and a server on loopback, and misbehaves as real services do.

with FaultyProxy(endpoint) as proxy:    # Point the client at `proxy.url`.
    proxy.plan(["error", None, "lost_answer"])
    ...
    assert proxy.delivered["lost_answer"] == 1
"""

import http.client
import re
import select
import socket
import threading
import time
from collections import Counter, deque
from contextlib import closing
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from tests.support.seaweed import CREDENTIALS


def _s3_error(code, message):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


ANSWERS = {
    "error": (500, _s3_error("InternalError", "Something went wrong.")),
    "slow_down": (503, _s3_error("SlowDown", "Please reduce your request rate.")),
    "throttled": (403, b"<!DOCTYPE html><title>403 Forbidden</title><p>Request blocked."),  # As CloudFront does it.
    "forbidden": (403, b""),
    "too_many": (429, b""),
    "denied": (403, _s3_error("AccessDenied", "Access Denied")),
    "not_implemented": (501, _s3_error("NotImplemented", "A header implies something that is not implemented.")),
}
PASSING = ["error", "slow_down", "throttled", "stall", "cut_request", "cut_response", "lost_answer", "short_page"]
"""The faults that a client must ride out.

stall         no answer until the client gives up, or for `stall_seconds`
cut_request   hangs up, and the server sees nothing
cut_response  hangs up half-way through the body
lost_answer   the server carries out a write, and the client is told 500
short_page    a page of a listing has one entry

There are also `empty_page` (S3 only), which is not the last, and `unconditional`, which drops If-None-Match.
"""
HTTP_FAULTS = ["error", "slow_down", "too_many", "throttled", "stall", "cut_request", "cut_response"]
"""Those that a download from a web server can meet."""

_PAGE_SIZES = {
    r"[?&]list-type=2": "max-keys",
    r"\?(.*&)?uploads\b": "max-uploads",
    r"[?&]comp=list": "maxresults",
    r"/o/?\?": "maxResults",
}
_AFTER_EMPTY_PAGE = "after-empty-page-"


@dataclass
class Request:
    method: str
    path: str
    headers: Any
    time: float
    fault: str | None = None

    @property
    def page_size(self):
        """The name of the parameter that limits this listing. None if it is no listing."""
        names = (name for pattern, name in _PAGE_SIZES.items() if re.search(pattern, self.path))
        return next(names, None) if self.method == "GET" else None

    def can_meet(self, fault):
        return {
            "lost_answer": self.method in ("PUT", "POST", "DELETE"),
            "short_page": self.page_size is not None,
            "empty_page": self.page_size == "max-keys",
            "unconditional": "If-None-Match" in self.headers,
        }.get(fault, True)


class FaultyProxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream, address="127.0.0.1"):
        super().__init__((address, 0), _Handler)
        self.upstream, self.url = urlsplit(upstream).netloc, f"http://{address}:{self.server_port}"
        self.log = []
        self.stall_seconds = 120
        self.on_request = lambda method, path, body: None
        """May return a fault for this request."""
        self.on_success = lambda method, path, body: None
        self._planned, self._lasting, self._guard = deque(), (None, 0, ""), threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def plan(self, faults, where=""):
        """The next requests meet these in turn, and None lets one pass.

        A fault waits for a request that can meet it, and whose "METHOD path" the pattern `where` is found in.
        """
        assert set(faults) <= {*ANSWERS, *PASSING, "empty_page", "unconditional", None}
        with self._guard:
            self._planned.extend((fault, where) for fault in faults)

    def outage(self, seconds, fault="cut_request", where=""):
        """All requests meet `fault` for that long."""
        self._lasting = (fault, time.monotonic() + seconds, where)

    @property
    def pending(self):
        """The planned faults that no request has met yet."""
        with self._guard:
            return [fault for fault, _ in self._planned if fault]

    @property
    def injected(self):
        """The faults that requests have met, in order, whether planned, in an outage or from `on_request`."""
        return [request.fault for request in self.log if request.fault]

    @property
    def delivered(self):
        return Counter(self.injected)

    def count(self, where):
        return sum(bool(re.search(where, f"{request.method} {request.path}")) for request in self.log)

    def handle_error(self, request, address):
        pass  # Clients are killed in mid-request on purpose.

    def fault_for(self, request, body):
        def meets(fault, where):
            return request.can_meet(fault) and re.search(where, f"{request.method} {request.path}")

        fault, until, where = self._lasting
        if time.monotonic() < until and meets(fault, where):
            return fault
        with self._guard:
            if found := next((planned for planned in self._planned if meets(*planned)), None):
                self._planned.remove(found)
                if found[0]:
                    return found[0]
        fault = self.on_request(request.method, request.path, body)
        return fault if request.can_meet(fault) else None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def serve(self):
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(body) < length:
            return self.cut()
        request = Request(self.command, self.path, self.headers, time.monotonic())
        fault = request.fault = self.server.fault_for(request, body)
        self.server.log.append(request)
        if fault == "stall":
            select.select([self.connection], [], [], self.server.stall_seconds)
        if fault in ("stall", "cut_request"):
            return self.cut()
        if fault in ANSWERS:
            return self.answer(*ANSWERS[fault], [("Server", "CloudFront")] * (fault == "throttled"))
        if fault == "empty_page":
            token = _AFTER_EMPTY_PAGE + dict(parse_qsl(urlsplit(self.path).query)).get("continuation-token", "")
            page = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>"
            return self.answer(200, f"<ListBucketResult><KeyCount>0</KeyCount>{page}</ListBucketResult>".encode())
        status, content, headers = self.forward(request, body)
        if status < 300:
            self.server.on_success(self.command, self.path, body)
        if fault == "lost_answer":
            return self.answer(*ANSWERS["error"])
        if fault != "cut_response":
            return self.answer(status, content, headers)
        if content:
            self.answer(status, content, headers, cut_at=len(content) // 2)
        return self.cut()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def forward(self, request, body):
        dropped = ("expect", "if-none-match") if request.fault == "unconditional" else ("expect",)
        headers = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
        path, _, query = self.path.partition("?")
        asked = dict(parse_qsl(query, keep_blank_values=True))
        changed = asked | ({request.page_size: "1"} if request.fault == "short_page" else {})
        if token := changed.pop("continuation-token", "").replace(_AFTER_EMPTY_PAGE, ""):
            changed["continuation-token"] = token
        target = self.path if changed == asked else f"{path}?{urlencode(changed, quote_via=quote)}"
        if (changed != asked or request.fault == "unconditional") and "AWS4" in self.headers.get("Authorization", ""):
            headers = _signed(self.command, f"http://{self.headers['Host']}{target}", headers, body)
        with closing(http.client.HTTPConnection(self.server.upstream, timeout=60)) as upstream:
            upstream.request(self.command, target, body, headers)
            response = upstream.getresponse()
            kept = [
                pair for pair in response.getheaders() if pair[0].lower() not in ("transfer-encoding", "connection")
            ]
            return response.status, response.read(), kept

    def answer(self, status, content, headers=(), cut_at=None):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        if not any(name.lower() == "content-length" for name, _ in headers):
            self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content[:cut_at])

    def cut(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)


def _signed(method, url, headers, body):
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    key, secret, region = CREDENTIALS.values()
    request = AWSRequest(method, url, headers, body)
    S3SigV4Auth(Credentials(key, secret), "s3", region).add_auth(request)
    return dict(request.headers)
