"""What a step's `build` function is given: its inputs, progress, and resumable work on the cluster."""

from __future__ import annotations

import json
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from orchestrator.errors import DamagedError, InputError, OrchestratorError, StoppedError
from orchestrator.steps import pages
from orchestrator.steps.process import uninterruptible
from orchestrator.steps.step import EXTENDED, FILE_LISTS, Result, Step, describe_files, locate_files
from orchestrator.store.folder import WORK as WORK
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.store.inputs import InputFile

if TYPE_CHECKING:
    from orchestrator.config.schema import Config


class Progress:
    """Ignores everything. The terminal overrides these methods."""

    def begin(self, title: str, total: int | None = None, unit: str = "", done: int = 0) -> None:
        """A new piece of work starts, and the one before it is over. `done` of it was finished earlier."""

    def update(self, done: int, detail: str = "") -> None:
        """`done` units of the current piece are finished. It raises when the work is no longer wanted."""

    def note(self, message: str) -> None:
        """Something that the user should read."""

    def stage_finished(self, stage: str, cached: bool, seconds: float) -> None:
        """All steps of a stage are in the store."""


_SECONDS_BETWEEN_UPDATES, _PROGRESS_UNITS = 0.5, 10_000

Task = TypeVar("Task")

logger = logging.getLogger(__name__)


class RanksLostError(OrchestratorError):
    """A rank or its machine died. Starting them again may help."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class RanksNotPlacedError(RanksLostError):
    """The cluster had no free room for the ranks."""


class RanksOutOfMemoryError(RanksLostError):
    """A rank could not allocate memory, or was killed for using too much."""


@dataclass(frozen=True)
class Capacity:
    ranks: int
    """One for each GPU, or for each CPU where there are no GPUs."""
    gpus: bool = False
    leaving: frozenset[str] = frozenset()
    """The nodes that run ranks and are being drained, as a spot node is shortly before it goes."""
    can_grow: bool = False
    """Whether this is a cluster that we have joined, and not a private one on this machine."""
    promised: int = 0
    """The GPUs that the launcher says there will be, once all workers have started."""
    coming_cpus: int = 0
    """Where there are no GPUs, the CPUs that the launcher has promised and that have not started yet."""


class Compute(Protocol):
    """Where work runs. Functions, tasks and results cross processes, so they are picklable and small."""

    def cpus(self) -> int:
        """The number of CPUs in the cluster."""

    def map(
        self, function: Callable[[Task], Any], tasks: Sequence[Task], workers: int | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Yields (index, result) as tasks finish. Each worker keeps its copy of `function` from task to task."""

    def map_on_devices(
        self, function: Callable[[Task], Any], tasks: Sequence[Task], workers: int | None = None
    ) -> Iterator[tuple[int, Any]]:
        """As `map`, where each worker has a GPU if the cluster has any."""

    def call(self, function: Callable[[], Any], concurrency: int, poll: Callable[[], None]) -> Any:
        """Returns `function()` from a worker that has one GPU, or else its share of the CPUs among so many calls.

        Threads may call at once. `poll` is called here meanwhile, and ends the work by raising.
        """

    def capacity(self) -> Capacity:
        """What the nodes that are alive and staying can hold, beside the work of others."""

    def make_room(self, ranks: int) -> None:
        """Frees what `map` holds, and asks a cluster that scales for so many ranks beyond those that run."""

    def part(self, parts: int, least: int = 1) -> Compute:
        """A view that keeps to one of so many equal parts of the cluster, for runs that go on side by side.

        If the cluster shrinks, a part still claims `least` ranks, so that some runs go on while the others wait.
        """

    def spare(self) -> Compute | None:
        """A view whose `call` starts now, beside ranks that are at work. None where it would have to wait for them."""

    def on_every_node(self, function: Callable[[], Any], within: float | None = None) -> dict[str, Any]:
        """What `function` returns on each node, by its name. With `within`, on those that take so many seconds."""

    def suspect(self, node: str) -> None:
        """Has the launcher leave this node out, if it starts the job again."""

    def run_ranks(self, function: Callable[[], None], workers: int, poll: Callable[[], None], timeout: float) -> None:
        """Runs `function` once on each rank of a torch.distributed group, and calls `poll` here while they work.

        Raises the OrchestratorError that a rank raised, and RanksLostError when they failed in any other way or one
        gave no sign of life for `timeout` seconds.
        """


@dataclass(frozen=True)
class Done:
    """A finished task: the JSON value that it returned, and the files that it wrote."""

    value: Any
    files: dict[str, StoredFile]


@dataclass
class Job:
    config: Config
    step: Step
    output: Folder
    """The manifest will list what is written through this object or by the tasks of `map`, apart from `work/`."""
    needs: dict[str, Result]
    """The results of `step.needs`, by name and in their order."""
    inputs: list[InputFile]
    """What `step.find_inputs` found."""
    compute: Compute
    progress: Progress = field(default_factory=Progress)
    concurrency: int = 1
    """How many steps are being built at once, this one included."""
    version: int | None = None
    """The version that is built. It is below the step's where an earlier release began the work."""

    def map(
        self,
        phase: str,
        function: Callable[[Task, Folder], Any],
        tasks: Sequence[Task],
        *,
        workers: int | None = None,
        sizes: Sequence[int] | None = None,
        unit: str = "tasks",
        on_devices: bool = False,
    ) -> list[Done]:
        """Runs `function(task, output)` for each task on the cluster, and returns the outcomes in the tasks' order.

        After a crash, a task whose files are intact is not run again. So `tasks` must follow from the step's settings
        and inputs alone, never from the number of workers. `phase` is a few words that name this work, once in a step.
        Progress is counted in `sizes` of `unit`, such as "bytes".
        """
        sizes = sizes or [1] * len(tasks)
        self.progress.begin(f"{self.step.stage}: {phase}", sum(sizes), unit)
        resumable = _Resumable(function, Folder(self.output.url, self.output.fence), _receipts(phase, len(tasks)))
        outcomes: dict[int, Done] = {}
        finished = 0
        run = self.compute.map_on_devices if on_devices else self.compute.map
        for index, outcome in run(resumable, list(enumerate(tasks)), workers):
            outcomes[index] = outcome
            self.output.written.update(outcome.files)
            finished += sizes[index]
            self.progress.update(finished)
        return [outcomes[index] for index in range(len(tasks))]

    def call(self, phase: str, function: Callable[[Task, Folder], Any], task: Task) -> Done:
        """Runs one task on a worker, because no document or tensor may pass through the driver."""
        return self.map(phase, function, [task])[0]

    def spread(
        self, phase: str, function: Callable[[int, Folder], dict[str, Any]], count: int, workers: int | None = None
    ) -> Phase:
        """As `map` over `range(count)`, but the driver keeps nothing of a task: its value stays in the store.

        Only what values hold under `totals` comes back, added up. The tasks' files enter the manifest through `gather`.
        """
        self.progress.begin(f"{self.step.stage}: {phase}", count, "tasks")
        receipts, totals = _receipts(phase, count), dict[str, Any]()
        counted = _Counted(function, Folder(self.output.url, self.output.fence), receipts)
        for finished, (_, found) in enumerate(self.compute.map(counted, range(count), workers), 1):
            add_up(totals, found)
            self.progress.update(finished)
        return Phase(self.output.url, phase, count, totals)

    def gather(self, phase: Phase, workers: int | None = None) -> dict[str, list[Any]]:
        """Joins what the tasks' values hold under `lists`, in their order and as a tree. Returns each list's top."""
        for level in range(phase.count):
            merging = _Merge(phase, phase.name.replace(" ", "-"), is_first=not level)
            phase = self.spread(f"{phase.name} merged", merging, -(-phase.count // pages.PAGE), workers)
            if phase.count == 1:
                self.output.written |= locate_files(self.output, (top := phase[0])["files"])
                return top["lists"]
        return {}

    @property
    def parent(self) -> Result | None:
        """The earlier result that this step grows from."""
        if not (found := next((file for file in self.inputs if file.name == EXTENDED), None)):
            return None
        if not (result := Result.open(url := self.output.parent.url_of(found.digest))):
            raise InputError(f"{url}, from which this run grows, is gone. --restart builds without it")
        return result


def _receipts(phase: str, count: int) -> str:
    return f"{WORK}/receipts/{phase.replace(' ', '-')}-{count}"


KEPT_OF_A_LIST = 20


def add_up(totals: dict[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """In place, and alike in any order. Numbers add, mappings merge, and of lists the lowest few entries stay."""
    for key, value in more.items():
        if isinstance(value, Mapping):
            add_up(totals.setdefault(key, {}), value)
        elif isinstance(value, list):
            totals[key] = sorted(totals.get(key, []) + value)[:KEPT_OF_A_LIST]
        else:
            totals[key] = totals.get(key, 0) + value
    return totals


@dataclass(frozen=True)
class Phase:
    """The finished tasks of one `spread`. Later tasks look their values up by number."""

    url: str
    name: str
    count: int
    totals: dict[str, Any]

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.receipt(index)["value"]

    def receipt(self, index: int) -> dict[str, Any]:
        name, folder = f"{_receipts(self.name, self.count)}/{index}.json", Folder(self.url)
        if (receipt := folder.read_json(name)) is None:
            raise DamagedError(f"{folder.url_of(name)} is missing", folder.url_of(name))
        return receipt


@dataclass(frozen=True)
class _Merge:
    below: Phase
    name: str
    is_first: bool

    def __call__(self, index: int, output: Folder) -> dict[str, Any]:
        lists: dict[str, list[Any]] = defaultdict(list)
        files: dict[str, Any] = {}
        for number in range(index * pages.PAGE, min((index + 1) * pages.PAGE, self.below.count)):
            receipt = self.below.receipt(number)
            for key, entries in receipt["value"].get("lists", {}).items():
                lists[key] += entries
            files |= (receipt if self.is_first else receipt["value"])["files"]
        # A list with a name such as `work/documents` is scaffolding too.
        tops = {
            key: pages.paged(
                entries, output, f"{key}/{self.name}-{index}" if "/" in key else f"pages/{key}-{self.name}-{index}"
            )
            for key, entries in lists.items()
        }
        files = {
            name: file
            for name, file in (files | describe_files(output.written)).items()
            if not name.startswith(f"{WORK}/")
        }
        if len(files) > pages.PAGE:
            name = f"{FILE_LISTS}{self.name}-{index}.json"
            files = describe_files({name: output.write(name, json.dumps(files).encode())})
        return {"lists": tops, "files": files}


@dataclass(frozen=True)
class _Resumable(Generic[Task]):
    """Leaves a receipt for each task, and trusts an earlier receipt if the files on it have their sizes.

    They are not read, so that a resume costs little. Whoever reads one later checks it.
    """

    function: Callable[[Task, Folder], Any]
    output: Folder
    receipts: str

    def __call__(self, numbered: Any) -> Any:
        return self.run(*numbered)

    def run(self, index: int, task: Task) -> Done:
        receipt = f"{self.receipts}/{index}.json"
        if earlier := self._intact(receipt):
            return earlier
        output = Folder(self.output.url, self.output.fence)
        # Through JSON now, so that a fresh value looks just like one read from a receipt.
        value = json.loads(json.dumps(self.function(task, output)))
        files = dict(output.written)
        output.write(receipt, json.dumps({"value": value, "files": describe_files(files)}).encode())
        return Done(value, files)

    def _intact(self, name: str) -> Done | None:
        try:
            receipt = self.output.read_json(name)
            if receipt is None:
                return None
            files = locate_files(self.output, receipt["files"])
            for file in files.values():
                file.check_size()
        except DamagedError as error:
            logger.warning("%s; its task is done again", error)
            return None
        return Done(receipt["value"], files)


class _Counted(_Resumable[int]):
    may_run_twice = True  # Both runs write the same bytes.

    def __call__(self, index: int) -> dict[str, Any]:
        return self.run(index, index).value.get("totals", {})


class _ThreadProgress(Progress):
    """The progress of one of several concurrent tasks. No signal reaches its thread, so it raises to stop it."""

    def __init__(self, name: str, progress: Progress, stopping: threading.Event) -> None:
        self._name, self._progress, self._stopping = name, progress, stopping
        self._title, self._total = "", 0
        self.activity, self.share = "", 0.0

    def begin(self, title: str, total: int | None = None, unit: str = "", done: int = 0) -> None:
        self._title, self._total = title, total or 0
        self.update(done)

    def update(self, done: int, detail: str = "") -> None:
        # Training hears of a signal by itself, and saves a checkpoint first.
        if self._stopping.is_set() and self._title != "train":
            raise StoppedError("stopped")
        share = done / self._total if self._total else 0
        self.activity = f"{self._title} {detail or (f'{share:.0%}' if self._total else '')}".strip()
        self.share = max(self.share, share)

    def note(self, message: str) -> None:
        self._progress.note(f"{self._name}: {message}")


def run_concurrently(
    title: str, tasks: Sequence[tuple[str, Callable[[Progress], None]]], width: int, progress: Progress
) -> None:
    """Runs named tasks in `width` threads. After a failure no more start, and those under way keep their work."""
    stopping, failures = threading.Event(), list[BaseException]()
    reports = [_ThreadProgress(name, progress, stopping) for name, _ in tasks]

    def attempt(name: str, task: Callable[[Progress], None], report: _ThreadProgress) -> None:
        try:
            if not failures and not stopping.is_set():
                task(report)
        except BaseException as error:
            if isinstance(error, StoppedError):
                stopping.set()
            elif not failures and width > 1:
                progress.note(f"{name} failed. The others that are under way are finished first")
            failures.append(error)
        report.activity, report.share = "", 1

    progress.begin(f"{title}, {width} at a time", _PROGRESS_UNITS * len(tasks))
    threads = ThreadPoolExecutor(width, thread_name_prefix="task")
    try:
        futures = [threads.submit(attempt, *task, report) for task, report in zip(tasks, reports, strict=True)]
        while wait(futures, _SECONDS_BETWEEN_UPDATES).not_done:
            activities = [report.activity for report in reports if report.activity]
            progress.update(int(_PROGRESS_UNITS * sum(report.share for report in reports)), "; ".join(activities[:3]))
    finally:
        stopping.set()
        with uninterruptible():  # A thread that outlived the cluster would make Ray start another.
            threads.shutdown()
    if failures:
        raise failures[0]
