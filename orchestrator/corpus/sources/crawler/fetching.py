"""One HTTP request, bounded in size and time, to public addresses only, and robots.txt."""

from __future__ import annotations

import asyncio
import re
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import aiohttp
from aiohttp import ThreadedResolver
from aiohttp.abc import ResolveResult
from protego import Protego
from yarl import URL

from orchestrator.corpus.sources.crawler import CrawlSettings
from orchestrator.corpus.sources.crawler.frontier import normalise
from orchestrator.corpus.sources.http import software_version, undo_coding
from orchestrator.corpus.sources.records import TOO_LARGE, Drop
from orchestrator.store.remote import seconds_to_wait

PRIVATE_ADDRESS = "private_address"

_NAT64 = ip_network("64:ff9b::/96")


def is_public(address: str) -> bool:
    try:
        ip = ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, IPv6Address):
        if inner := IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour:
            return is_public(str(inner))
        if ip.is_site_local:
            return False
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_literal(host: str) -> None:
    """A host that is spelt as an address never reaches the resolver."""
    if ":" in host or host.replace(".", "").isdigit():
        _check(host, host)


class PublicResolver(ThreadedResolver):
    """Checks the very addresses that will be connected to, so a name cannot change its answer in between."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        results = await super().resolve(host, port, family)
        for result in results:
            _check(host, result["host"])
        return results


def _check(host: str, address: str) -> None:
    if not is_public(address):
        named = address if host == address else f"{host} is {address}, which"
        raise Drop(PRIVATE_ADDRESS, f"{named} is not a public address; set `allow_private` to crawl it")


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
        resolver = PublicResolver() if self._guarded else aiohttp.ThreadedResolver()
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
            check_literal(address.raw_host or "")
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


MAX_BYTES = 500 << 10
MAX_AGE_SECONDS = 24 * 3600
_MAX_REDIRECTS = 5
_ADDRESSED = re.compile(r"\s*(?!unavailable_after|max-)([\w-]+)\s*:(.*)")


async def fetch_rules(client: Client, origin: str) -> str:
    """The text of the rules, empty where all is allowed. Raises `Drop` where nothing is, for want of an answer."""
    url = f"{origin}/robots.txt"
    for _ in range(1 + _MAX_REDIRECTS):
        answer = await client.get(url, MAX_BYTES)
        if (status := answer.response.status) >= 500:
            raise Failure(f"http_{status}", f"HTTP {status}")
        if not answer.is_redirect or not (url := answer.location or ""):
            content = answer.start_of_content()
            if len(content) > MAX_BYTES:  # Half a line could allow more than the whole one.
                content = content[: max(content.rfind(end, 0, MAX_BYTES) for end in b"\r\n") + 1]
            return content.decode("utf-8-sig", "replace")
    return ""


def product_name(user_agent: str) -> str:
    return re.split("[/ ]", user_agent)[0].lower()


class Rules:
    def __init__(self, text: str, name: str) -> None:
        self._rules, self._name = Protego.parse(text), name
        rate = self._rules.request_rate(name)
        self.delay = max(self._rules.crawl_delay(name) or 0, rate.seconds / rate.requests if rate else 0)
        self.sitemaps = list(self._rules.sitemaps)

    def allow(self, url: str) -> bool:
        return self._rules.can_fetch(url, self._name)


def directives(values: Iterable[str], name: str) -> set[str]:
    """The words such as `noindex` in meta tags and X-Robots-Tag headers, less those for another crawler."""
    words: set[str] = set()
    for value in values:
        addressee = name
        for part in value.lower().split(","):
            if addressed := _ADDRESSED.match(part):
                addressee, part = addressed.groups()
            if addressee == name and ":" not in part:
                words.update(part.replace(";", " ").split())
    return words | {"noindex", "nofollow"} if "none" in words else words
