"""Builds the crawl step, round after round, with the hosts shared out among partitions."""

from __future__ import annotations

import asyncio
import heapq
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from orchestrator.config.corpus import SourceContext
from orchestrator.corpus.sources import ARCHIVES
from orchestrator.corpus.sources.crawler import CrawlSettings, CrawlSource
from orchestrator.corpus.sources.crawler.fetching import REQUESTS_PER_PAGE, SPARE_REQUESTS, Fetcher, TransientError
from orchestrator.corpus.sources.crawler.frontier import Frontier, Link, Outbox, SeedReader, partition_of, read_links
from orchestrator.corpus.sources.records import Tally
from orchestrator.errors import InputError
from orchestrator.steps.job import WORK, Done, Job, Progress
from orchestrator.steps.step import describe_files, locate_files
from orchestrator.store.folder import Folder, StoredFile

GRACE_SECONDS = 3.0
"""A request that outlasts its round by this much is cut off, so that a slow host holds up nobody else."""
_REQUESTS_AT_ONCE = 128
_MAX_ARCHIVE_BYTES = 128 << 20
_MAX_OUTBOX_LINKS = 500_000


@dataclass(frozen=True)
class RoundTask:
    settings: CrawlSettings
    round: int
    partition: int
    partitions: int
    frontier: StoredFile | None
    mail: list[StoredFile]
    quota: int
    """The most pages to store."""
    seconds: float


def crawl(task: RoundTask, output: Folder) -> dict[str, Any]:
    prefix = f"rounds/{task.round}/{task.partition}"
    again = output.exists(f"{WORK}/{prefix}-begun")
    output.write(f"{WORK}/{prefix}-begun", b"")
    scheduler = _HostScheduler(task)
    fetcher = asyncio.run(scheduler.run(again))
    frontier, mail = f"{WORK}/{prefix}-frontier", scheduler.outbox.write(output, prefix)
    output.write(frontier, scheduler.frontier.dump())
    if fetcher.archive.records:
        output.write(f"{ARCHIVES}{task.round:06d}-{task.partition:04d}.warc.gz", fetcher.archive.data)
    return {
        "frontier": frontier,
        "mail": mail,
        "tally": scheduler.tally.to_json(),
        "requests": fetcher.requests,
        "waiting": scheduler.frontier.waiting,
        "ready_at": min((host.ready_at for host in scheduler.frontier.hosts.values() if host.queue), default=0),
    }


class _HostScheduler:
    def __init__(self, task: RoundTask) -> None:
        self.task, self.tally, self.outbox = task, Tally(), Outbox()
        most_pages = task.settings.max_pages_per_host or task.settings.max_pages
        self.frontier = Frontier(task.frontier, SPARE_REQUESTS + REQUESTS_PER_PAGE * most_pages, self.tally)
        for link in read_links(task.mail):
            self.frontier.add(link)
        # A host with URLs waiting is in just one of these three, so it never has two requests at once.
        self._running: dict[str, asyncio.Task[None]] = {}
        self._resting: list[tuple[float, str]] = []
        self._unvisited: deque[str] = deque()

    async def run(self, again: bool) -> Fetcher:
        # Names are looked up in threads, and the default pool would let a few dead name servers block all others.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_REQUESTS_AT_ONCE))
        fetcher = Fetcher(self.task.settings, self.frontier, self._post)
        for name, host in self.frontier.hosts.items():
            if again and host.queue:  # The attempt that died may have asked this host a moment ago.
                host.ready_at = max(host.ready_at, time.time() + fetcher.delay(host, host.queue[0].url))
            self._line_up(name)
        async with fetcher.client.session:
            await self._give_turns(fetcher, time.time() + self.task.seconds)
            await self._wind_down(fetcher)
        return fetcher

    async def _give_turns(self, fetcher: Fetcher, deadline: float) -> None:
        finished: asyncio.Queue[str] = asyncio.Queue()

        async def turn(name: str) -> None:
            try:
                await fetcher.visit(self.frontier.hosts[name])
            finally:
                finished.put_nowait(name)

        while (now := time.time()) < deadline and not self._is_full(fetcher):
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

    async def _wind_down(self, fetcher: Fetcher) -> None:
        if self._running:
            await asyncio.wait(self._running.values(), timeout=GRACE_SECONDS)
        cut = [name for name, turn in self._running.items() if turn.cancel()]
        for name, turn in self._running.items():
            with suppress(asyncio.CancelledError):
                await turn
            if name in cut:  # Its next try starts with the next round, and has all of that.
                fetcher.fail(self.frontier.hosts[name], TransientError("timeout", "it outlasted its round"))

    def _is_full(self, fetcher: Fetcher) -> bool:
        too_much = len(fetcher.archive.data) > _MAX_ARCHIVE_BYTES or self.outbox.size > _MAX_OUTBOX_LINKS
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


# Short at first, while links still have to reach the other partitions. A crash loses at most one round.
ROUND_SECONDS = (5.0, 10.0, 20.0, 30.0)
_STATE = f"{WORK}/ledger.json"

Files = dict[str, Any]
"""Files as a manifest describes them."""


@dataclass
class _HostPartition:
    frontier: Files = field(default_factory=dict)
    mail: Files = field(default_factory=dict)
    waiting: int = 0
    ready_at: float = 0
    pace: int = 0
    """The pages that it stored in its last round."""


@dataclass
class _CrawlState:
    """All that the next round follows from. It is saved after each round, so a new driver plans the same tasks."""

    partitions: list[_HostPartition]
    round: int = -1
    """The next one. The one before the first reads the seeds and the links."""
    seconds: float = 0
    requests: int = 0
    max_requests: int = SPARE_REQUESTS
    tally: list[Any] = field(default_factory=lambda: Tally().to_json())
    archives: Files = field(default_factory=dict)

    def enter(self, done: Done) -> None:
        self.tally = Tally.sum(map(Tally.from_json, (self.tally, done.value["tally"]))).to_json()
        self.archives |= describe_files({name: file for name, file in done.files.items() if name.startswith(ARCHIVES)})
        for number, name in done.value["mail"]:
            self.partitions[number].mail |= describe_files({name: done.files[name]})


def build(job: Job) -> dict[str, Any]:
    context = SourceContext(job.config, job.step.argument)
    assert isinstance(context.source, CrawlSource)
    crawl = _Crawl(job, context.source.crawl, context.key("crawl"))
    state = crawl.state
    if state.round < 0:
        crawl.start()
    job.progress.begin("corpus: crawling", crawl.settings.max_pages, "pages", crawl.stored)
    while not (ended_by := crawl.end()):
        if not crawl.rest():
            crawl.run_round(crawl.quotas())
        job.progress.update(crawl.stored, f"{sum(part.waiting for part in state.partitions):,} URLs wait")
    crawl.deliver_mail()

    tally = Tally.from_json(state.tally)
    tally.dropped["not_reached"] = sum(partition.waiting for partition in state.partitions)
    skipped = dict((+tally.dropped).most_common())
    counts = ", ".join(f"{count:,} {reason}" for reason, count in skipped.items()) or "none"
    if not tally.kept:
        job.output.remove(WORK)  # Or the next run would resume at this same end, and not try again.
        causes = [tally.examples[reason] for reason in skipped if reason in tally.examples][:3]
        message = f"the crawl stored no page and ended by {ended_by}. URLs skipped: {counts}"
        raise InputError(". ".join([message, *causes]), crawl.key)
    job.output.written.update(locate_files(job.output, state.archives))
    job.progress.note(f"Crawled {tally.kept:,} pages into {job.output.url_of(ARCHIVES)}. URLs skipped: {counts}")
    summary = {"pages": tally.kept, "requests": state.requests, "ended_by": ended_by}
    return summary | {"skipped": skipped, "examples": tally.examples}


class _Crawl:
    def __init__(self, job: Job, settings: CrawlSettings, key: str) -> None:
        assert job.config.corpus
        self.job, self.settings, self.key, self.workers = job, settings, key, job.config.corpus.workers
        if saved := job.output.read_json(_STATE):
            self.state = _CrawlState(
                **saved | {"partitions": [_HostPartition(**fields) for fields in saved["partitions"]]}
            )
        else:  # A partition mostly waits for its hosts, so more partitions than can run at once would only queue.
            cpus = max(1, job.compute.cpus())
            self.state = _CrawlState([_HostPartition() for _ in range(min(self.workers or cpus, cpus))])
            job.output.write_json(_STATE, asdict(self.state))

    @property
    def stored(self) -> int:
        return Tally.from_json(self.state.tally).kept

    def start(self) -> None:
        starts = SeedReader(self.settings, self.key, len(self.state.partitions))
        files = list(enumerate([None, *(file.url for file in self.job.inputs)]))
        posted = 0
        for done in self.job.map("reading the seeds and links", starts, files, workers=self.workers, unit="files"):
            self.state.enter(done)
            posted += done.value["posted"]
        self.state.max_requests += REQUESTS_PER_PAGE * (self.settings.max_pages + posted)
        self._advance()

    def end(self) -> str | None:
        """What has ended the crawl, if anything has."""
        state, settings = self.state, self.settings
        ends = {
            "max_pages": self.stored >= settings.max_pages,
            "running out of URLs": not any(part.waiting or part.mail for part in state.partitions),
            "max_seconds": settings.max_seconds is not None and state.seconds >= settings.max_seconds,
            "too many fruitless requests": state.requests >= state.max_requests,
        }
        return next((name for name, reached in ends.items() if reached), None)

    def rest(self) -> bool:
        """Waits a moment if no host may be asked yet, and says whether it did."""
        busy = (part for part in self.state.partitions if part.waiting or part.mail)
        pause = min(1.0, min(0 if part.mail else part.ready_at for part in busy) - time.time())
        if pause > 0:
            time.sleep(pause)
            self.state.seconds += pause
        return pause > 0

    def deliver_mail(self) -> None:
        """A round that fetches nothing. Only its own partition can tell whether a link is new, and so count it."""
        if idle := {number: 0 for number, part in enumerate(self.state.partitions) if part.mail}:
            self.run_round(idle)

    def quotas(self) -> dict[int, int]:
        """The most pages that each partition of the next round may store."""
        state = self.state
        busy = [number for number, part in enumerate(state.partitions) if part.waiting or part.mail]
        # The last few pages go to each partition in turn, so that a slow one cannot sit on them.
        busy = busy[state.round % len(busy) :] + busy[: state.round % len(busy)]
        paces = [1 + state.partitions[number].pace for number in busy]
        shares = share_out(self.settings.max_pages - self.stored, paces)
        return {number: share for number, share in zip(busy, shares, strict=True) if share}

    def run_round(self, quotas: dict[int, int]) -> None:
        state, began, tasks = self.state, time.time(), self._plan(quotas)
        parts = [state.partitions[task.partition] for task in tasks]
        quiet = replace(self.job, progress=Progress())
        outcomes = quiet.map(f"round {state.round}", crawl, tasks, workers=self.workers)
        spent = [name for part in parts for name in (*part.frontier, *part.mail)]
        for task, done in zip(tasks, outcomes, strict=True):
            value, name = done.value, done.value["frontier"]
            frontier, pace = describe_files({name: done.files[name]}), Tally.from_json(value["tally"]).kept
            state.partitions[task.partition] = _HostPartition(frontier, {}, value["waiting"], value["ready_at"], pace)
            state.requests += value["requests"]
        for done in outcomes:
            state.enter(done)
        state.seconds += time.time() - began
        self._advance()
        for name in spent:
            self.job.output.remove(name)

    def _plan(self, quotas: dict[int, int]) -> list[RoundTask]:
        state, settings, output = self.state, self.settings, self.job.output
        seconds = ROUND_SECONDS[min(state.round, len(ROUND_SECONDS) - 1)]
        if settings.max_seconds is not None:
            seconds = min(seconds, settings.max_seconds - state.seconds)
        tasks, count = [], len(state.partitions)
        for number, quota in quotas.items():
            part = state.partitions[number]
            frontier = next(iter(locate_files(output, part.frontier).values()), None)
            mail = list(locate_files(output, part.mail).values())
            tasks.append(RoundTask(settings, state.round, number, count, frontier, mail, quota, seconds))
        return tasks

    def _advance(self) -> None:
        self.state.round += 1
        self.job.output.write_json(_STATE, asdict(self.state))


def share_out(total: int, weights: list[int]) -> list[int]:
    """Whole shares that add up to `total`: half of it in equal parts, half by weight, and the rest from the front."""
    shares = [total // (2 * len(weights)) + total * weight // (2 * sum(weights)) for weight in weights]
    each, extra = divmod(total - sum(shares), len(weights))
    return [share + each + (number < extra) for number, share in enumerate(shares)]
