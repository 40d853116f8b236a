"""One spelling for each URL, and the rules on which of them to follow."""

from __future__ import annotations

import re
from collections import Counter
from functools import lru_cache

from yarl import URL

from orchestrator.config.crawl import CrawlSettings

MAX_URL_LENGTH = 2000
_MAX_SEGMENT_REPEATS = 3
_AS_BROWSERS_READ = str.maketrans("", "", "\t\r\n")
_HOST = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*|[0-9a-f.]*:[0-9a-f:.]+")
_PLAIN = re.compile(r"(https?://[\w.:-]++)?((?:/[\w~-][\w.~-]*+)++/?)", re.ASCII)
_TRACKING = re.compile(r"(utm_\w+|fbclid|gclid|msclkid|phpsessid|jsessionid)=", re.I)
_SESSION_IN_PATH = re.compile(r";jsessionid=[^/]*", re.I)
_NOT_A_PAGE = re.compile(r"[^?]*\.(avif|css|exe|gif|ico|jpe?g|mov|mp[34]|pdf|png|svg|webm|webp|woff2?|zip)$", re.I)


def normalise(reference: str, base: str = "") -> str | None:
    """The URL that `reference` stands for on the page `base`, or None if that is no web address."""
    reference = reference.strip().partition("#")[0]
    if len(reference) > MAX_URL_LENGTH:
        return None
    if plain := _PLAIN.fullmatch(reference):  # Most paths need no change, and parsing takes ten times as long.
        root = _normalise(plain[1], "") if plain[1] else base
        url = origin_of(root) + plain[2] if root else None
    else:
        url = _normalise(reference, origin_of(base) if base and reference.startswith("/") else base)
    return url if url and len(url) <= MAX_URL_LENGTH else None


@lru_cache(maxsize=1 << 16)
def _normalise(reference: str, base: str) -> str | None:
    path, mark, query = reference.translate(_AS_BROWSERS_READ).partition("?")
    try:
        url = URL(base, encoded=True).join(URL(path.replace("\\", "/") + mark + query))
        host, port = (url.raw_host or "").removesuffix("."), "" if url.is_default_port() else f":{url.port}"
    except (ValueError, IndexError):  # yarl raises the second for some misplaced brackets.
        return None
    if url.scheme not in ("http", "https") or not _HOST.fullmatch(host):
        return None
    query = "&".join(pair for pair in url.raw_query_string.split("&") if pair and not _TRACKING.match(pair))
    host = f"[{host}]" if ":" in host else host
    return f"{url.scheme}://{host}{port}{_SESSION_IN_PATH.sub('', url.raw_path)}{'?' if query else ''}{query}"


def origin_of(url: str) -> str:
    """The scheme, host and port of a normalised URL. Each origin has its own robots.txt."""
    return url[: url.index("/", len("https://"))]


def host_of(url: str) -> str:
    """The host of a normalised URL, with the port if that is not the usual one."""
    return url.split("/", 3)[2]


class Scope:
    """Says which normalised URLs may be fetched. A host counts as the same with and without `www.`."""

    def __init__(self, settings: CrawlSettings) -> None:
        self._rule = settings.scope
        self._excluded = [re.compile(pattern) for pattern in settings.exclude]
        self._folders: dict[str, list[str]] = {}
        for seed in filter(None, map(normalise, settings.seeds)):
            path = seed[len(origin_of(seed)) :].partition("?")[0]
            self._folders.setdefault(_site_of(seed), []).append(path[: path.rindex("/") + 1])

    def excludes(self, url: str) -> bool:
        return any(pattern.search(url) for pattern in self._excluded)

    def has_host_of(self, url: str) -> bool:
        site = _site_of(url)
        while self._rule == "subdomains" and site not in self._folders and "." in site:
            site = site.partition(".")[2]
        return self._rule == "any" or site in self._folders

    def has(self, url: str) -> bool:
        if not self.has_host_of(url):
            return False
        return self._rule != "prefix" or url.startswith(tuple(self._folders[_site_of(url)]), len(origin_of(url)))


def looks_like_a_page(url: str) -> bool:
    """False for media files, and for the ever longer paths that a wrong relative link produces."""
    segments = url.partition("?")[0].split("/")[3:]
    if len(segments) > _MAX_SEGMENT_REPEATS and max(Counter(segments).values()) > _MAX_SEGMENT_REPEATS:
        return False
    return not _NOT_A_PAGE.match(url)


def _site_of(url: str) -> str:
    return host_of(url).removeprefix("www.")
