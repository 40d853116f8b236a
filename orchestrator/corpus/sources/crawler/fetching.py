"""Fetches a host's next URL: one bounded request to a public address, robots.txt, and the links that it finds."""

from __future__ import annotations

import asyncio
import re
import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from html import unescape
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import aiohttp
from aiohttp import ThreadedResolver
from aiohttp.abc import ResolveResult
from yarl import URL

from orchestrator.corpus.sources.crawler import CrawlSettings
from orchestrator.corpus.sources.crawler.frontier import (
    Frontier,
    Host,
    Link,
    Scope,
    looks_like_a_page,
    normalise,
    origin_of,
)
from orchestrator.corpus.sources.crawler.robots import RobotsRules
from orchestrator.corpus.sources.decoding import decode_page
from orchestrator.corpus.sources.formats.web import (
    HTTP_RESPONSE,
    WarcWriter,
    digest,
    media_of,
    software_version,
    undo_coding,
)
from orchestrator.corpus.sources.records import MAX_PAGE_BYTES, NOT_TEXT, TOO_LARGE, Damage, Drop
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


class TransientError(Drop):
    """The host gave no answer to use, but may do so later."""

    def __init__(self, reason: str, cause: str, retry_after: float = 0) -> None:
        super().__init__(reason, cause)
        self.retry_after = retry_after


@dataclass(frozen=True)
class Response:
    url: str
    raw: aiohttp.ClientResponse
    body: bytes
    """As it was sent, and cut off soon after `limit`."""
    limit: int

    @property
    def is_redirect(self) -> bool:
        return self.raw.status in _REDIRECTS and "Location" in self.raw.headers

    @property
    def location(self) -> str | None:
        return normalise(self.raw.headers["Location"], self.url)

    def check_status(self) -> None:
        if (status := self.raw.status) != 200:
            raise Drop(f"http_{status}", f"HTTP {status}")

    def content(self) -> bytes:
        """The body without its compression."""
        if len(self.body) > self.limit or len(content := self.start_of_content()) > self.limit:
            raise Drop(TOO_LARGE, f"it is larger than the limit of {self.limit >> 20} MiB")
        return content

    def start_of_content(self) -> bytes:
        return undo_coding(self.body, self.raw.headers.get("Content-Encoding", "").lower(), self.limit)

    def as_http(self) -> bytes:
        """The response for an archive. Its chunks have been joined, so the header that announces them is left out."""
        version = self.raw.version or aiohttp.HttpVersion11
        lines = [f"HTTP/{version.major}.{version.minor} {self.raw.status} OK".encode()]
        lines += [b"%s: %s" % pair for pair in self.raw.raw_headers if pair[0].lower() != b"transfer-encoding"]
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

    async def get(self, url: str, limit: int, wanted: Callable[[str], bool] = lambda content_type: True) -> Response:
        """The body is read only if its type is `wanted`. Raises `TransientError`, or `Drop` for a permanent one."""
        address = URL(url, encoded=True)
        if self._guarded:
            check_literal(address.raw_host or "")
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), self.session.get(address, allow_redirects=False) as response:
                status, headers, body = response.status, response.headers, bytearray()
                if status in _BUSY:
                    raise TransientError(
                        f"http_{status}", f"HTTP {status}", seconds_to_wait(headers.get("Retry-After", ""))
                    )
                if status == 200 and wanted(headers.get("Content-Type", "")):
                    while len(body) <= limit and (chunk := await response.content.readany()):
                        body += chunk
                return Response(url, response, bytes(body), limit)
        except TimeoutError:
            raise TransientError("timeout", f"it took more than {TIMEOUT_SECONDS:g} s") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            raise TransientError("connection_failed", f"{str(error) or type(error).__name__:.200}") from None


MAX_ROBOTS_BYTES = 500 << 10
MAX_AGE_SECONDS = 24 * 3600
_MAX_REDIRECTS = 5
_ADDRESSED = re.compile(r"\s*(?!unavailable_after|max-)([\w-]+)\s*:(.*)")


async def fetch_rules(client: Client, origin: str) -> str:
    """The text of the rules, empty where all is allowed. Raises `Drop` where nothing is, for want of an answer."""
    url = f"{origin}/robots.txt"
    for _ in range(1 + _MAX_REDIRECTS):
        response = await client.get(url, MAX_ROBOTS_BYTES)
        if (status := response.raw.status) >= 500:
            raise TransientError(f"http_{status}", f"HTTP {status}")
        if not response.is_redirect or not (url := response.location or ""):
            content = response.start_of_content()
            if len(content) > MAX_ROBOTS_BYTES:  # Half a line could allow more than the whole one.
                content = content[: max(content.rfind(end, 0, MAX_ROBOTS_BYTES) for end in b"\r\n") + 1]
            # A path in another character set than UTF-8 stands for those very bytes.
            text = content.decode("utf-8-sig", "surrogateescape")
            return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:02X}", text)
    return ""


def product_name(user_agent: str) -> str:
    return re.split("[/ ]", user_agent)[0].lower()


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


MAX_SITEMAP_BYTES = 50 << 20
MAX_LINKS = 50_000

_TAG = re.compile(
    r"""<(?=[abfmst!])(?:(a|area|base|frame|meta)\s((?:[^<>"']++|"[^"]{0,4096}+"|'[^']{0,4096}+'|["'])*+)>"""
    r"|!--.*?(?:-->|\Z)|(script|style|textarea)[\s>].*?(?:</\3|\Z))",
    re.I | re.S | re.A,
)
_PLAIN_LINK = re.compile(
    r"""<a (?:(?!rel=|href=)[a-z-]++="[^"]*+" )*+href="([^"&]++)"(?: (?!rel=)[a-z-]++="[^"]*+")*+>"""
)
_ATTRIBUTE = re.compile(r"""([^\s="'/]++)(?:\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|(\S*+)))?""")
# Only with its semicolon: in a URL, `&copy=1` is a parameter.
_ENTITY = re.compile(r"&#?\w{1,32};")
_REFRESH = re.compile(r"""url\s*=\s*['"]?([^'"]+)""", re.I)
_SITEMAP = re.compile(r"<(?:\w{1,20}:)?(urlset|sitemapindex)[\s>]")
_LOCATION = re.compile(r"<(?:\w{1,20}:)?loc>\s*+(?:<!\[CDATA\[([^<>]*)\]\]>|([^<]*+))")


@dataclass
class Markup:
    links: list[str] = field(default_factory=list)
    base: str | None = None
    robots: list[str] = field(default_factory=list)
    """The content of the meta tags that address all crawlers, or ours."""


def read_markup(page: str, crawler: str) -> Markup:
    markup = Markup()
    for match in _TAG.finditer(page):
        if not match[1]:
            continue
        if plain := _PLAIN_LINK.fullmatch(match[0]):  # Most are, and need no closer look.
            markup.links.append(plain[1])
            continue
        tag, found = match[1].lower(), reversed(_ATTRIBUTE.findall(match[2]))
        attributes = {name.lower(): double or single or bare for name, double, single, bare in found}
        target = attributes.get("src" if tag == "frame" else "href")
        if tag == "meta":
            content = attributes.get("content", "")
            if attributes.get("name", "").strip().lower() in ("robots", crawler):
                markup.robots.append(content)
            refresh = attributes.get("http-equiv", "").lower() == "refresh" and _REFRESH.search(content)
            target = refresh[1] if refresh else None
        if not target:
            continue
        if tag == "base":
            markup.base = markup.base or _unescape(target)
        elif "nofollow" not in attributes.get("rel", "").lower():
            markup.links.append(_unescape(target))
    del markup.links[MAX_LINKS:]
    return markup


def is_sitemap(text: str) -> bool:
    return bool(_SITEMAP.search(text, 0, 4096))


def read_sitemap(text: str) -> tuple[list[str], bool]:
    """The URLs in a sitemap of XML or plain text, and whether they are sitemaps themselves."""
    if not (root := _SITEMAP.search(text, 0, 4096)):
        return [line for line in text.split("\n", MAX_LINKS)[:MAX_LINKS] if line.startswith("http")], False
    matches = zip(range(MAX_LINKS), _LOCATION.finditer(text), strict=False)
    return [match[1] or _unescape(match[2] or "") for _, match in matches], root[1] == "sitemapindex"


def _unescape(value: str) -> str:
    return _ENTITY.sub(lambda entity: unescape(entity[0]), value) if "&" in value else value


DEFAULT_DELAY_SECONDS = 1.0
FIRST_BACK_OFF_SECONDS = 1.0
MAX_WAIT_SECONDS = 600
MAX_TRIES = 3
MAX_FAILURES_IN_A_ROW = 10
MAX_HOPS = 10
REQUESTS_PER_PAGE = 10
SPARE_REQUESTS = 1000
"""With these two, an endless run of pages that are not stored, such as a calendar marked `noindex`, ends too."""


class Fetcher:
    def __init__(self, settings: CrawlSettings, frontier: Frontier, post: Callable[[Link], None]) -> None:
        self.settings, self._frontier, self._post = settings, frontier, post
        self.client, self.requests = Client(settings), 0
        self.archive = WarcWriter({"http-header-user-agent": user_agent(settings), "robots": "obey"})
        self._name, self._scope = product_name(user_agent(settings)), Scope(settings)
        self._rules: dict[str, RobotsRules] = {}

    async def visit(self, host: Host) -> None:
        while host.queue and (refusal := self._refusal(host, host.queue[0].url)):
            self._frontier.finish(host, refusal)
        if not host.queue:
            return
        link, wait = host.queue[0], 0.0
        has_rules = self._rules_of(host, origin_of(link.url)) is not None
        host.requests, self.requests = host.requests + 1, self.requests + 1
        try:
            await (self._fetch if has_rules else self._fetch_rules)(host, link)
            host.tries = host.failures = 0
        except TransientError as failure:
            wait = max(failure.retry_after, FIRST_BACK_OFF_SECONDS * 2**host.tries)
            self.fail(host, failure)
        except Drop as drop:
            host.failures = 0
            self._give_up(host, drop)
        except Exception as error:  # Or one odd answer would end the crawl, and every attempt to resume it.
            self._give_up(host, Damage(f"it could not be handled: {error!r:.200}"))
        finally:
            host.ready_at = time.time() + (0 if "" in host.closed else max(wait, self.delay(host, link.url)))

    def delay(self, host: Host, url: str) -> float:
        if (delay := self.settings.delay) is None:
            delay = 0 if is_loopback(URL(origin_of(url), encoded=True).raw_host or "") else DEFAULT_DELAY_SECONDS
        return max(delay, host.delay)

    def fail(self, host: Host, failure: TransientError) -> None:
        host.tries, host.failures = host.tries + 1, host.failures + 1
        if failure.retry_after > MAX_WAIT_SECONDS:
            host.closed[""] = ("wait_too_long", f"its host asks to come back in {failure.retry_after:.0f} s")
        elif host.failures >= MAX_FAILURES_IN_A_ROW:
            host.closed[""] = ("host_failing", f"{host.failures} requests in a row failed ({failure.cause})")
        elif host.tries >= MAX_TRIES:
            self._give_up(host, failure)

    def _give_up(self, host: Host, drop: Drop) -> None:
        origin = origin_of(host.queue[0].url)
        if self._rules_of(host, origin) is None:
            if drop.reason != PRIVATE_ADDRESS:
                drop = Drop("robots_unreachable", f"robots.txt cannot be read, which forbids all ({drop.cause})")
            host.closed[origin] = (drop.reason, drop.cause)
        self._frontier.finish(host, drop)

    def _refusal(self, host: Host, url: str) -> Drop | None:
        origin = origin_of(url)
        if closed := host.closed.get("") or host.closed.get(origin):
            return Drop(*closed)
        if host.stored == self.settings.max_pages_per_host:
            return Drop("max_pages_per_host")
        if host.requests >= SPARE_REQUESTS + REQUESTS_PER_PAGE * host.stored:
            return Drop("host_fruitless", f"{host.requests:,} requests to its host gave {host.stored:,} pages")
        if (rules := self._rules_of(host, origin)) and not rules.allow(url):
            return Drop("robots", "robots.txt forbids it")
        return None

    def _rules_of(self, host: Host, origin: str) -> RobotsRules | None:
        """None while robots.txt has to be fetched. Rules that are fresh at their first use serve the whole round."""
        if origin not in self._rules and origin in host.robots:
            fetched, text = host.robots[origin]
            if time.time() - fetched < MAX_AGE_SECONDS:
                self._rules[origin] = RobotsRules(text, self._name)
        return self._rules.get(origin)

    async def _fetch_rules(self, host: Host, link: Link) -> None:
        origin = origin_of(link.url)
        text = await fetch_rules(self.client, origin)
        rules = self._rules[origin] = RobotsRules(text, self._name)
        host.robots[origin] = (time.time(), text)
        host.delay = max(host.delay, rules.delay)
        if host.delay > MAX_WAIT_SECONDS:
            host.closed[""] = ("wait_too_long", f"robots.txt asks for {host.delay:g} s between requests")
        if link.role != "listed":
            self._follow(rules.sitemaps, link.url, Link("", "sitemap", depth=1))

    async def _fetch(self, host: Host, link: Link) -> None:
        if link.role == "sitemap":
            response = await self.client.get(link.url, MAX_SITEMAP_BYTES)
        elif link.role == "page" and not link.depth:  # A seed may turn out to be a sitemap.
            response = await self.client.get(link.url, MAX_PAGE_BYTES)
        else:
            response = await self.client.get(link.url, MAX_PAGE_BYTES, _may_be_text)
        if response.is_redirect:
            raise self._redirect(link, response)
        response.check_status()
        content = response.content()
        media, charset = media_of(response.raw.headers.get("Content-Type", ""), content)
        if link.role == "sitemap" or (media != "html" and is_sitemap(content[:4096].decode("latin-1"))):
            raise self._sitemap(link, content)
        if not media:
            raise Drop(NOT_TEXT, "it is neither HTML nor plain text")
        self._page(link, response, decode_page(content, charset) if media == "html" else "")
        self._frontier.finish(host, None)

    def _redirect(self, link: Link, response: Response) -> Drop:
        if not (target := response.location):
            return Drop("invalid_url", "it redirects to something that is not a web address")
        if link.hops >= MAX_HOPS:
            return Drop("too_many_redirects", f"it is the last of {MAX_HOPS + 1} redirects in a row")
        following = link._replace(url=target, hops=link.hops + 1)
        if not self._is_in_scope(following):
            return Drop("out_of_scope", f"it redirects to {target}, which `scope` or `exclude` leaves out")
        self._post(following)
        return Drop("redirect", f"it redirects to {target}")

    def _sitemap(self, link: Link, content: bytes) -> Drop:
        urls, is_index = read_sitemap(decode_page(content))
        if link.role != "listed" and link.hops < MAX_HOPS:
            self._follow(urls, link.url, Link("", "sitemap", 1, link.hops + 1) if is_index else Link("", depth=1))
        return Drop("sitemap")

    def _page(self, link: Link, response: Response, html: str) -> None:
        markup = read_markup(html, self._name)
        words = directives([*markup.robots, *response.raw.headers.getall("X-Robots-Tag", ())], self._name)
        if link.role == "page" and "nofollow" not in words:
            base = normalise(markup.base, link.url) if markup.base else None
            self._follow(markup.links, base or link.url, Link("", depth=link.depth + 1))
        if "noindex" in words:
            raise Drop("noindex", "it asks not to be indexed")
        headers = {"WARC-Type": "response", "WARC-Target-URI": link.url, "Content-Type": HTTP_RESPONSE}
        self.archive.add(headers | {"WARC-Payload-Digest": digest(response.body)}, response.as_http())

    def _follow(self, references: Iterable[str], base: str, like: Link) -> None:
        if self.settings.max_depth is not None and like.depth > self.settings.max_depth:
            return
        for reference in references:
            if (url := normalise(reference, base)) and not self._frontier.has_met(url):
                link = Link(url, *like[1:])
                if self._is_in_scope(link) and looks_like_a_page(url):
                    self._post(link)

    def _is_in_scope(self, link: Link) -> bool:
        rule = self._scope.has_host_of if link.role == "sitemap" else self._scope.has
        return (link.role == "listed" or rule(link.url)) and not self._scope.excludes(link.url)


def _may_be_text(content_type: str) -> bool:
    return bool(media_of(content_type, b"<html>")[0])
