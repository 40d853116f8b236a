"""What one partition knows of its hosts: the URLs that wait, those that it has met, and when it may ask again."""

from __future__ import annotations

import json
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import xxhash
import zstandard

from orchestrator.sources.crawling.urls import host_of
from orchestrator.sources.records import Drop
from orchestrator.sources.tally import Tally
from orchestrator.steps.job import WORK
from orchestrator.store.folder import Folder, StoredFile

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


def read_mail(files: Iterable[StoredFile]) -> Iterable[Link]:
    return (Link._make(fields) for file in files for fields in unpack(file))
