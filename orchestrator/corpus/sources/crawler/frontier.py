"""The URLs of a crawl: one spelling for each, which to follow, the seeds, and those that wait."""

from __future__ import annotations

import json
import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import xxhash
import zstandard
from yarl import URL

from orchestrator.corpus.sources.crawler import CrawlSettings
from orchestrator.corpus.sources.decoding import decode_text
from orchestrator.corpus.sources.formats import FORMATS, Options, open_content, records_of
from orchestrator.corpus.sources.records import Damage, Drop, Record, Tally, Unreadable
from orchestrator.corpus.sources.tables import pick
from orchestrator.errors import InputError
from orchestrator.steps.job import WORK
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.store.inputs import open_input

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


MAX_WAITING = 2_000_000


class Link(NamedTuple):
    url: str
    role: Literal["page", "listed", "sitemap"] = "page"
    """A `listed` page comes from `links`: it may be anywhere, and its own links are not followed."""
    depth: int = 0
    hops: int = 0
    """How many redirects, or sitemap indexes, in a row have led here."""


@dataclass
class Host:
    queue: deque[Link] = field(default_factory=deque)
    robots: dict[str, tuple[float, str]] = field(default_factory=dict)
    """By origin: when its robots.txt was fetched, and the text."""
    closed: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The reason and cause for which an origin is left alone. The key "" stands for the whole host."""
    delay: float = 0
    """What its robots.txt asks for."""
    ready_at: float = 0
    stored: int = 0
    requests: int = 0
    tries: int = 0
    """Failed requests for the first URL in the queue."""
    failures: int = 0
    """Failed requests in a row, for any URLs."""


def _key(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


def partition_of(url: str, partitions: int) -> int:
    return _key(host_of(url)) % partitions


def pack(value: Any) -> bytes:
    return zstandard.compress(json.dumps(value, default=list).encode(), 1)


def unpack(file: StoredFile) -> Any:
    return json.loads(zstandard.decompress(file.read()))


class Frontier:
    def __init__(self, saved: StoredFile | None, max_queue: int, tally: Tally) -> None:
        hosts, seen = unpack(saved) if saved else ({}, [])
        self.hosts = {
            name: Host(**fields | {"queue": deque(map(Link._make, fields["queue"]))}) for name, fields in hosts.items()
        }
        self.waiting = sum(len(host.queue) for host in self.hosts.values())
        self._seen: set[int] = set(seen)
        self._max_queue, self._tally = max_queue, tally

    def has_met(self, url: str) -> bool:
        return _key(url) in self._seen

    def add(self, link: Link) -> str | None:
        """Returns the name of the host if it had nothing waiting before."""
        if self.has_met(link.url):
            return None
        self._seen.add(_key(link.url))
        name = host_of(link.url)
        host = self.hosts.get(name) or self.hosts.setdefault(name, Host())
        if link.depth and (len(host.queue) >= self._max_queue or self.waiting >= MAX_WAITING):
            self._tally.dropped["frontier_full"] += 1
            return None
        host.queue.append(link)
        self.waiting += 1
        return name if len(host.queue) == 1 else None

    def finish(self, host: Host, drop: Drop | None) -> None:
        """Takes the first URL off the host's queue, as stored or as dropped."""
        url, host.tries = host.queue.popleft().url, 0
        self.waiting -= 1
        if drop:
            self._tally.drop(drop, url)
        else:
            self._tally.kept += 1
            host.stored += 1

    def dump(self) -> bytes:
        return pack([{name: vars(host) for name, host in self.hosts.items()}, self._seen])


class Outbox:
    """Links on their way to the partitions that own their hosts."""

    def __init__(self) -> None:
        self._links: dict[int, dict[str, Link]] = defaultdict(dict)
        self.size = 0

    def add(self, partition: int, link: Link) -> None:
        self.size += self._links[partition].setdefault(link.url, link) is link

    def write(self, output: Folder, prefix: str) -> list[tuple[int, str]]:
        """Returns the name of each partition's file."""
        names = [(partition, f"{WORK}/{prefix}-to-{partition}") for partition in self._links]
        for partition, name in names:
            output.write(name, pack(list(self._links[partition].values())))
        return names


def read_links(files: Iterable[StoredFile]) -> Iterable[Link]:
    return (Link._make(fields) for file in files for fields in unpack(file))


_LINKS_PER_FILE = 500_000
_LIST_FORMATS = {FORMATS[name]: name for name in ("csv", "jsonl", "text")}


@dataclass(frozen=True)
class SeedReader:
    settings: CrawlSettings
    key: str
    partitions: int

    def __call__(self, task: tuple[int, str | None], output: Folder) -> dict[str, Any]:
        """Posts the links in one file, or else the seeds, to their partitions."""
        number, file = task
        tally, outbox, scope, posted = Tally(), Outbox(), Scope(self.settings), 0
        mail: list[tuple[int, str]] = []
        for given in self._listed(file, tally) if file else self.settings.seeds:
            if not (url := normalise(given)):
                tally.drop(Drop("invalid_url", "it is not a web address"), f"{given!r:.200}")
            elif scope.excludes(url):
                tally.drop(Drop("excluded", "it matches `exclude`"), url)
            else:
                outbox.add(partition_of(url, self.partitions), Link(url, "listed" if file else "page"))
                posted += 1
            if outbox.size >= _LINKS_PER_FILE:
                mail, outbox = mail + outbox.write(output, f"starts/{number}-{len(mail)}"), Outbox()
        mail += outbox.write(output, f"starts/{number}-{len(mail)}")
        return {"mail": mail, "tally": tally.to_json(), "posted": posted}

    def _listed(self, file: str, tally: Tally) -> Iterator[str]:
        threshold, where = self.settings.min_score, file
        try:
            with open_input(file, wait=True) as stream:
                options = Options(text_field="url" if threshold is None else "score", split="line")
                format, content = open_content(stream, options)
                if format not in _LIST_FORMATS:
                    raise Unreadable("a list of links should be CSV, JSON or plain text")
                for record in records_of(format, content):
                    where = f"{file}, {record.place}" if record.place else file
                    if isinstance(record, Drop):
                        raise record if record.cause else Unreadable("it is empty")
                    url, score = _entry(record, _LIST_FORMATS[format])
                    if threshold is None or _number(score) >= threshold:
                        yield url
                    else:
                        tally.dropped["low_score"] += 1
        except (Drop, Unreadable, FileNotFoundError, PermissionError) as error:
            raise InputError(f"{where}: {getattr(error, 'cause', error)}", f"{self.key}.links") from None


def _entry(record: Record, format: str) -> tuple[str, Any]:
    text = decode_text(record.body, record.charset).strip()
    if format == "csv":
        return record.url or "", text
    if format == "text":
        url, *rest = text.split(maxsplit=1) or [""]
        return url, "".join(rest)
    try:
        fields = pick(json.loads(text), ("url", "score"))
        return str(fields["url"]), fields.get("score")
    except (ValueError, KeyError, RecursionError):
        raise Damage("it is not a JSON object with the field 'url'") from None


def _number(score: Any) -> float:
    try:
        if not math.isnan(number := float(score)):
            return number
    except (ValueError, TypeError, OverflowError):
        pass
    raise Damage("it has no score" if score in ("", None) else f"the score {score!r:.40} is not a number such as 2.5")
