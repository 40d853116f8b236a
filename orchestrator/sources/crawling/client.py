"""One HTTP request, bounded in size and time. Redirects are left to the caller."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp
from yarl import URL

from orchestrator.config.crawl import CrawlSettings
from orchestrator.sources.archive import software_version
from orchestrator.sources.crawling import addresses
from orchestrator.sources.crawling.urls import normalise
from orchestrator.sources.http import undo_coding
from orchestrator.sources.records import TOO_LARGE, Drop
from orchestrator.store.remote import seconds_to_wait

TIMEOUT_SECONDS = 30.0
_REDIRECTS = (301, 302, 303, 307, 308)
_BUSY = (408, 429, 502, 503, 504)
_MAX_HEADER_BYTES = 32 << 10


class Failure(Drop):
    """The host gave no answer to use, but may do so later."""

    def __init__(self, reason: str, cause: str, retry_after: float = 0) -> None:
        super().__init__(reason, cause)
        self.retry_after = retry_after


@dataclass(frozen=True)
class Answer:
    url: str
    response: aiohttp.ClientResponse
    body: bytes
    """As it was sent, and cut off soon after `limit`."""
    limit: int

    @property
    def is_redirect(self) -> bool:
        return self.response.status in _REDIRECTS and "Location" in self.response.headers

    @property
    def location(self) -> str | None:
        return normalise(self.response.headers["Location"], self.url)

    def check_status(self) -> None:
        if (status := self.response.status) != 200:
            raise Drop(f"http_{status}", f"HTTP {status}")

    def content(self) -> bytes:
        """The body without its compression."""
        if len(self.body) > self.limit or len(content := self.start_of_content()) > self.limit:
            raise Drop(TOO_LARGE, f"it is larger than the limit of {self.limit >> 20} MiB")
        return content

    def start_of_content(self) -> bytes:
        return undo_coding(self.body, self.response.headers.get("Content-Encoding", "").lower(), self.limit)

    def as_http(self) -> bytes:
        """The response for an archive. Its chunks have been joined, so the header that announces them is left out."""
        version = self.response.version or aiohttp.HttpVersion11
        lines = [f"HTTP/{version.major}.{version.minor} {self.response.status} OK".encode()]
        lines += [b"%s: %s" % pair for pair in self.response.raw_headers if pair[0].lower() != b"transfer-encoding"]
        return b"\r\n".join([*lines, b"", self.body])


def user_agent(settings: CrawlSettings) -> str:
    return settings.user_agent or f"orchestrator/{software_version()} (collects text for language models)"


class Client:
    def __init__(self, settings: CrawlSettings) -> None:
        self._guarded = not settings.allow_private
        resolver = addresses.PublicResolver() if self._guarded else aiohttp.ThreadedResolver()
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, resolver=resolver, ttl_dns_cache=300, keepalive_timeout=3),
            headers={
                "User-Agent": user_agent(settings),
                "Accept": "text/html,application/xhtml+xml,*/*;q=0.5",
                "Accept-Encoding": "gzip, br",
            },
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            max_field_size=_MAX_HEADER_BYTES,
        )

    async def get(self, url: str, limit: int, wanted: Callable[[str], bool] = lambda content_type: True) -> Answer:
        """The body is read only if its type is `wanted`. Raises `Failure`, or `Drop` where trying again is no use."""
        address = URL(url, encoded=True)
        if self._guarded:
            addresses.check_literal(address.raw_host or "")
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), self.session.get(address, allow_redirects=False) as response:
                status, headers, body = response.status, response.headers, bytearray()
                if status in _BUSY:
                    raise Failure(f"http_{status}", f"HTTP {status}", seconds_to_wait(headers.get("Retry-After", "")))
                if status == 200 and wanted(headers.get("Content-Type", "")):
                    while len(body) <= limit and (chunk := await response.content.readany()):
                        body += chunk
                return Answer(url, response, bytes(body), limit)
        except TimeoutError:
            raise Failure("timeout", f"it took more than {TIMEOUT_SECONDS:g} s") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            raise Failure("connection_failed", f"{str(error) or type(error).__name__:.200}") from None
