"""One partition's part of a round: gives each of its hosts a turn whenever that host may be asked again."""

from __future__ import annotations

import asyncio
import heapq
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestrator.config.crawl import CrawlSettings
from orchestrator.sources.crawling.client import Failure
from orchestrator.sources.crawling.frontier import Frontier, Link, Outbox, partition_of, read_mail
from orchestrator.sources.crawling.visits import REQUESTS_PER_PAGE, SPARE_REQUESTS, Visitor
from orchestrator.sources.kinds.base import ARCHIVES
from orchestrator.sources.tally import Tally
from orchestrator.steps.job import WORK
from orchestrator.store.folder import Folder, StoredFile

GRACE_SECONDS = 3.0
"""A request that outlasts its round by this much is cut off, so that a slow host holds up nobody else."""
_REQUESTS_AT_ONCE = 128
_MAX_ARCHIVE_BYTES = 128 << 20
_MAX_OUTBOX_LINKS = 500_000


@dataclass(frozen=True)
class Task:
    settings: CrawlSettings
    round: int
    partition: int
    partitions: int
    frontier: StoredFile | None
    mail: list[StoredFile]
    quota: int
    """The most pages to store."""
    seconds: float


def crawl(task: Task, output: Folder) -> dict[str, Any]:
    prefix = f"rounds/{task.round}/{task.partition}"
    again = output.exists(f"{WORK}/{prefix}-begun")
    output.write(f"{WORK}/{prefix}-begun", b"")
    turns = _Turns(task)
    visitor = asyncio.run(turns.run(again))
    frontier, mail = f"{WORK}/{prefix}-frontier", turns.outbox.write(output, prefix)
    output.write(frontier, turns.frontier.dump())
    if visitor.archive.records:
        output.write(f"{ARCHIVES}{task.round:06d}-{task.partition:04d}.warc.gz", visitor.archive.data)
    return {
        "frontier": frontier,
        "mail": mail,
        "tally": turns.tally.to_json(),
        "requests": visitor.requests,
        "waiting": turns.frontier.waiting,
        "ready_at": min((host.ready_at for host in turns.frontier.hosts.values() if host.queue), default=0),
    }


class _Turns:
    def __init__(self, task: Task) -> None:
        self.task, self.tally, self.outbox = task, Tally(), Outbox()
        most_pages = task.settings.max_pages_per_host or task.settings.max_pages
        self.frontier = Frontier(task.frontier, SPARE_REQUESTS + REQUESTS_PER_PAGE * most_pages, self.tally)
        for link in read_mail(task.mail):
            self.frontier.add(link)
        # A host with URLs waiting is in just one of these three, so it never has two requests at once.
        self._running: dict[str, asyncio.Task[None]] = {}
        self._resting: list[tuple[float, str]] = []
        self._unvisited: deque[str] = deque()

    async def run(self, again: bool) -> Visitor:
        # Names are looked up in threads, and the default pool would let a few dead name servers block all others.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_REQUESTS_AT_ONCE))
        visitor = Visitor(self.task.settings, self.frontier, self._post)
        for name, host in self.frontier.hosts.items():
            if again and host.queue:  # The attempt that died may have asked this host a moment ago.
                host.ready_at = max(host.ready_at, time.time() + visitor.delay(host, host.queue[0].url))
            self._line_up(name)
        async with visitor.client.session:
            await self._give_turns(visitor, time.time() + self.task.seconds)
            await self._wind_down(visitor)
        return visitor

    async def _give_turns(self, visitor: Visitor, deadline: float) -> None:
        finished: asyncio.Queue[str] = asyncio.Queue()

        async def turn(name: str) -> None:
            try:
                await visitor.visit(self.frontier.hosts[name])
            finally:
                finished.put_nowait(name)

        while (now := time.time()) < deadline and not self._is_full(visitor):
            # Any request under way may yet store a page, so it holds a place in the quota.
            room = min(_REQUESTS_AT_ONCE, self.task.quota - self.tally.kept)
            while len(self._running) < room and (name := self._next_host(now)):
                self._running[name] = asyncio.create_task(turn(name))
            wake = min(self._resting[0][0], deadline) if self._resting and len(self._running) < room else deadline
            if not self._running and wake == deadline:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(wake - now):
                    self._collect(await finished.get())
            while not finished.empty():
                self._collect(finished.get_nowait())

    async def _wind_down(self, visitor: Visitor) -> None:
        if self._running:
            await asyncio.wait(self._running.values(), timeout=GRACE_SECONDS)
        cut = [name for name, turn in self._running.items() if turn.cancel()]
        for name, turn in self._running.items():
            with suppress(asyncio.CancelledError):
                await turn
            if name in cut:  # Its next try starts with the next round, and has all of that.
                visitor.fail(self.frontier.hosts[name], Failure("timeout", "it outlasted its round"))

    def _is_full(self, visitor: Visitor) -> bool:
        too_much = len(visitor.archive.data) > _MAX_ARCHIVE_BYTES or self.outbox.size > _MAX_OUTBOX_LINKS
        return too_much or self.tally.kept >= self.task.quota

    def _next_host(self, now: float) -> str | None:
        if self._resting and self._resting[0][0] <= now:
            return heapq.heappop(self._resting)[1]
        return self._unvisited.popleft() if self._unvisited else None

    def _collect(self, name: str) -> None:
        self._running.pop(name).result()
        self._line_up(name)

    def _line_up(self, name: str) -> None:
        host = self.frontier.hosts[name]
        if host.queue and host.ready_at:
            heapq.heappush(self._resting, (host.ready_at, name))
        elif host.queue:
            self._unvisited.append(name)

    def _post(self, link: Link) -> None:
        if (partition := partition_of(link.url, self.task.partitions)) != self.task.partition:
            self.outbox.add(partition, link)
        elif (name := self.frontier.add(link)) and name not in self._running:
            self._line_up(name)
