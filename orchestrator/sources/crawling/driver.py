"""Builds the crawl step: starts round after round, and shares out what is left of `max_pages`."""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from orchestrator.config.crawl import CrawlSettings
from orchestrator.errors import InputError
from orchestrator.sources.crawling import rounds
from orchestrator.sources.crawling.starts import Starts
from orchestrator.sources.crawling.visits import REQUESTS_PER_PAGE, SPARE_REQUESTS
from orchestrator.sources.kinds import kind_of
from orchestrator.sources.kinds.base import ARCHIVES
from orchestrator.sources.tally import Tally
from orchestrator.steps.job import WORK, Done, Job
from orchestrator.steps.progress import Progress
from orchestrator.steps.result import describe_files, locate_files

# Short at first, while links still have to reach the other partitions. A crash loses at most one round.
ROUND_SECONDS = (5.0, 10.0, 20.0, 30.0)
_LEDGER = f"{WORK}/ledger.json"

Files = dict[str, Any]
"""Files as a manifest describes them."""


@dataclass
class _Partition:
    frontier: Files = field(default_factory=dict)
    mail: Files = field(default_factory=dict)
    waiting: int = 0
    ready_at: float = 0
    pace: int = 0
    """The pages that it stored in its last round."""


@dataclass
class _Ledger:
    """All that the next round follows from. It is saved after each round, so a new driver plans the same tasks."""

    partitions: list[_Partition]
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
    kind = kind_of(job.config, job.step.argument)
    crawl = _Crawl(job, kind.source.crawl, kind.key("crawl"))
    ledger = crawl.ledger
    if ledger.round < 0:
        crawl.start()
    job.progress.begin("corpus: crawling", crawl.settings.max_pages, "pages", crawl.stored)
    while not (ended_by := crawl.end()):
        if not crawl.rest():
            crawl.run_round()
        job.progress.update(crawl.stored, f"{sum(part.waiting for part in ledger.partitions):,} URLs wait")

    tally = Tally.from_json(ledger.tally)
    tally.dropped["not_reached"] = sum(partition.waiting for partition in ledger.partitions)
    skipped = dict((+tally.dropped).most_common())
    counts = ", ".join(f"{count:,} {reason}" for reason, count in skipped.items()) or "none"
    if not tally.kept:
        job.output.remove(WORK)  # Or the next run would resume at this same end, and not try again.
        causes = [tally.examples[reason] for reason in skipped if reason in tally.examples][:3]
        message = f"the crawl stored no page and ended by {ended_by}. URLs skipped: {counts}"
        raise InputError(". ".join([message, *causes]), crawl.key)
    job.output.written.update(locate_files(job.output, ledger.archives))
    job.progress.note(f"Crawled {tally.kept:,} pages into {job.output.url_of(ARCHIVES)}. URLs skipped: {counts}")
    summary = {"pages": tally.kept, "requests": ledger.requests, "ended_by": ended_by}
    return summary | {"skipped": skipped, "examples": tally.examples}


class _Crawl:
    def __init__(self, job: Job, settings: CrawlSettings, key: str) -> None:
        assert job.config.corpus
        self.job, self.settings, self.key, self.workers = job, settings, key, job.config.corpus.workers
        if saved := job.output.read_json(_LEDGER):
            self.ledger = _Ledger(**saved | {"partitions": [_Partition(**fields) for fields in saved["partitions"]]})
        else:  # A partition mostly waits for its hosts, so more partitions than can run at once would only queue.
            cpus = max(1, job.compute.cpus())
            self.ledger = _Ledger([_Partition() for _ in range(min(self.workers or cpus, cpus))])
            job.output.write_json(_LEDGER, asdict(self.ledger))

    @property
    def stored(self) -> int:
        return Tally.from_json(self.ledger.tally).kept

    def start(self) -> None:
        starts = Starts(self.settings, self.key, len(self.ledger.partitions))
        files = list(enumerate([None, *(file.url for file in self.job.inputs)]))
        posted = 0
        for done in self.job.map("reading the seeds and links", starts, files, workers=self.workers, unit="files"):
            self.ledger.enter(done)
            posted += done.value["posted"]
        self.ledger.max_requests += REQUESTS_PER_PAGE * (self.settings.max_pages + posted)
        self._advance()

    def end(self) -> str | None:
        """What has ended the crawl, if anything has."""
        ledger, settings = self.ledger, self.settings
        ends = {
            "max_pages": self.stored >= settings.max_pages,
            "running out of URLs": not any(part.waiting or part.mail for part in ledger.partitions),
            "max_seconds": settings.max_seconds is not None and ledger.seconds >= settings.max_seconds,
            "too many fruitless requests": ledger.requests >= ledger.max_requests,
        }
        return next((name for name, reached in ends.items() if reached), None)

    def rest(self) -> bool:
        """Waits a moment if no host may be asked yet, and says whether it did."""
        busy = (part for part in self.ledger.partitions if part.waiting or part.mail)
        pause = min(1.0, min(0 if part.mail else part.ready_at for part in busy) - time.time())
        if pause > 0:
            time.sleep(pause)
            self.ledger.seconds += pause
        return pause > 0

    def run_round(self) -> None:
        ledger, began, tasks = self.ledger, time.time(), self._plan()
        parts = [ledger.partitions[task.partition] for task in tasks]
        quiet = replace(self.job, progress=Progress())
        outcomes = quiet.map(f"round {ledger.round}", rounds.crawl, tasks, workers=self.workers)
        spent = [name for part in parts for name in (*part.frontier, *part.mail)]
        for task, done in zip(tasks, outcomes, strict=True):
            value, name = done.value, done.value["frontier"]
            frontier, pace = describe_files({name: done.files[name]}), Tally.from_json(value["tally"]).kept
            ledger.partitions[task.partition] = _Partition(frontier, {}, value["waiting"], value["ready_at"], pace)
            ledger.requests += value["requests"]
        for done in outcomes:
            ledger.enter(done)
        ledger.seconds += time.time() - began
        self._advance()
        for name in spent:
            self.job.output.remove(name)

    def _plan(self) -> list[rounds.Task]:
        ledger, settings, output = self.ledger, self.settings, self.job.output
        seconds = ROUND_SECONDS[min(ledger.round, len(ROUND_SECONDS) - 1)]
        if settings.max_seconds is not None:
            seconds = min(seconds, settings.max_seconds - ledger.seconds)
        busy = [(number, part) for number, part in enumerate(ledger.partitions) if part.waiting or part.mail]
        # The last few pages go to each partition in turn, so that a slow one cannot sit on them.
        busy = busy[ledger.round % len(busy) :] + busy[: ledger.round % len(busy)]
        quotas = share_out(settings.max_pages - self.stored, [1 + part.pace for _, part in busy])
        tasks = []
        for (number, part), quota in zip(busy, quotas, strict=True):
            frontier = next(iter(locate_files(output, part.frontier).values()), None)
            mail = list(locate_files(output, part.mail).values())
            if quota:
                count = len(ledger.partitions)
                tasks.append(rounds.Task(settings, ledger.round, number, count, frontier, mail, quota, seconds))
        return tasks

    def _advance(self) -> None:
        self.ledger.round += 1
        self.job.output.write_json(_LEDGER, asdict(self.ledger))


def share_out(total: int, weights: list[int]) -> list[int]:
    """Whole shares that add up to `total`: half of it in equal parts, half by weight, and the rest from the front."""
    shares = [total // (2 * len(weights)) + total * weight // (2 * sum(weights)) for weight in weights]
    each, extra = divmod(total - sum(shares), len(weights))
    return [share + each + (number < extra) for number, share in enumerate(shares)]
