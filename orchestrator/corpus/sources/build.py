"""Builds a source's step. Workers plan the tasks and keep the plans in the store, so the driver holds only totals."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from orchestrator.config.corpus import SourceContext
from orchestrator.corpus.sources import extract
from orchestrator.corpus.sources.extract import ExtractionWorker, FilePart, pack, shard_totals, trim
from orchestrator.corpus.sources.listing import files_to_read
from orchestrator.corpus.sources.records import Options, Tally, check_damage
from orchestrator.errors import InputError
from orchestrator.steps.job import WORK, Job, Phase, add_up
from orchestrator.steps.pages import Pages, locate, paged, store
from orchestrator.steps.step import Result
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import InputFile

_FIRST_ROUND_TASKS = 4
_UNTRIMMED = f"{WORK}/documents"


def build(job: Job) -> dict[str, Any]:
    context = SourceContext(job.config, job.step.argument)
    corpus, source = context.corpus, context.source
    for note in job.step.notes:
        job.progress.note(note)
    files, left_out, parent = files_to_read(job, context)
    earlier: dict[str, Any] = parent.summary if parent else {"files": 0, "tasks": 0, "documents_out": 0, "dropped": {}}
    target = extract.task_bytes(job.call("measuring", _measure, files).value)
    reading = _Reading(job, ExtractionWorker(context, target), files, earlier["files"], earlier["tasks"])
    if (cap := source.max_bytes) is None:
        reading.extract_all()
        copied = _copy(job, parent, len(parent.shards)) if parent else ([], {})
        shards, sizes = copied[0] + reading.shards, add_up(copied[1], reading.sizes)
    else:
        reading.extract_until(cap)
        untrimmed = Result(job.output.url, {"summary": {"shards": reading.shards}})
        shards, sizes = _copy(job, untrimmed, *job.call("finding the end", partial(_find_end, cap), untrimmed).value)

    total = Tally.sum([*source.dropped_earlier(job), *left_out, Tally.of(reading.totals.get("tally", {}))])
    check_damage(total, reading.doubtful_files(), corpus.max_damaged_share)
    total = Tally.sum([total, Tally(earlier["documents_out"], Counter(earlier["dropped"]))])
    kept = sizes.get("documents", 0)
    total.dropped["over_max_bytes"], total.kept = total.kept - kept, kept
    if not kept:
        raise InputError(_describe_nothing(total, files[0].url if len(files) == 1 else "this source"), context.key())
    if not parent:
        _check_fields(context, reading.worker.options, total.fields)
    for reason, example in total.examples.items():
        job.progress.note(
            f"Skipped {total.dropped[reason]:,} of {total.records:,} records as {reason}, first {example}"
        )
    return {
        "documents_in": total.records,
        "documents_out": kept,
        "dropped": dict(sorted((+total.dropped).items())),
        "bytes": sizes["bytes"],
        "web": sizes["web"],
        "files": earlier["files"] + len(files),
        "tasks": reading.tasks,
        "origin": earlier.get("origin", job.output.name),  # The same for as long as files are only added.
        "shards": shards,
    }


def _measure(files: Sequence[InputFile], output: Folder) -> int:
    return sum(max(file.size, 0) for file in files)


@dataclass
class _Reading:
    job: Job
    worker: ExtractionWorker
    files: Sequence[InputFile]
    first_file: int
    """The number of the first of `files` in its source."""
    tasks: int
    totals: dict[str, Any] = field(default_factory=dict)
    shards: list[Any] = field(default_factory=list)

    @property
    def sizes(self) -> dict[str, int]:
        return {key: self.totals.get(key, 0) for key in ("documents", "bytes", "web")}

    def doubtful_files(self) -> list[Tally]:
        shared = sorted(
            (int(number), Tally.of(one).to_json()) for number, one in self.totals.get("shared_files", {}).items()
        )
        return [Tally.from_json(tally) for _, tally in [*self.totals.get("damaged_files", []), *shared]]

    def extract_all(self) -> None:
        plan = self._plan(range(len(self.files)), "")
        self._extract(plan, range(len(plan.starts)), "documents", "")

    def extract_until(self, cap: int) -> None:
        """Reads in growing rounds until there is enough text, so that the rest of a large source is never opened."""
        for group in _rounds(len(self.files), 1):
            plan = self._plan(group, f" from file {group.start + 1}")
            for batch in _rounds(len(plan.starts), max(_FIRST_ROUND_TASKS, self.tasks)):
                self._extract(plan, batch, _UNTRIMMED, f" from part {self.tasks + 1}")
                if self.sizes["bytes"] >= cap:
                    return

    def _plan(self, group: range, label: str) -> _Plan:
        job, planner = self.job, _Planner(self.worker, self.files, self.first_file, group)
        large = Pages(job.output.url, job.call(f"finding large files{label}", planner.find_large, None).value)
        cut = self._spread(f"cutting large files{label}", partial(planner.cut, large), len(large))
        tops = job.call(f"planning{label}", partial(planner.plan, large), cut).value
        return _Plan(planner, *(Pages(job.output.url, top) for top in tops))

    def _extract(self, plan: _Plan, batch: range, folder: str, label: str) -> None:
        context = self.worker.context
        context = replace(context, readers=min(context.corpus.workers or self.job.compute.cpus(), len(batch)))
        plan = replace(plan, planner=replace(plan.planner, worker=replace(self.worker, context=context)))
        done = self._spread(f"reading{label}", partial(plan.run, batch, self.tasks, folder), len(batch))
        self.shards += self.job.gather(done, self.worker.context.corpus.workers).get(folder, [])
        self.tasks += len(batch)

    def _spread(self, name: str, function: Any, count: int) -> Phase:
        phase = self.job.spread(name, function, count, self.worker.context.corpus.workers)
        add_up(self.totals, phase.totals)
        return phase


def _rounds(count: int, size: int) -> Iterator[range]:
    start = 0
    while start < count:
        yield range(start, min(start + size, count))
        start, size = start + size, 2 * size


@dataclass(frozen=True)
class _Planner:
    """Plans refer to files by their index, so that they hold no secret and survive a move."""

    worker: ExtractionWorker
    files: Sequence[InputFile]
    first_file: int
    group: range

    def part(self, index: int, *place: Any) -> FilePart:
        return FilePart(self.first_file + index, self.files[index], *place)

    def find_large(self, task: None, output: Folder) -> list[Any]:
        large = (index for index in self.group if self.files[index].size > 2 * self.worker.target)
        return paged(large, output, f"{WORK}/plans/large-{self.group.start}")

    def cut(self, large: Pages, task: int, output: Folder) -> dict[str, Any]:
        return self.worker.cut(self.part(large[task]), output)

    def plan(self, large: Pages, cut: Phase, output: Folder) -> list[list[Any]]:
        """The tops of two lists: the pieces, and the first piece of each task."""
        tasks, name = {index: task for task, index in enumerate(large)}, f"{WORK}/plans/{self.group.start}"
        pieces = (
            piece
            for index in self.group
            for piece in self._pieces(index, cut[tasks[index]] if index in tasks else None)
        )
        top = paged(pieces, output, f"{name}-pieces")
        return [
            top,
            paged(pack((size for size, *_ in Pages(output.url, top)), self.worker.target), output, f"{name}-tasks"),
        ]

    def _pieces(self, index: int, cut: dict[str, Any] | None) -> list[list[Any]]:
        """Each is its size, its file's index, whether it is the first, and its span or its copy."""
        if cut is None:
            return [[self.files[index].size, index, True, None, None]]
        return [[stop - start, index, not start, [start, stop], None] for start, stop in cut["spans"]] + [
            [self.worker.target, index, not number, None, copy] for number, copy in enumerate(cut["copies"])
        ]


@dataclass(frozen=True)
class _Plan:
    planner: _Planner
    pieces: Pages
    starts: Pages

    def run(self, batch: range, first_number: int, folder: str, task: int, output: Folder) -> dict[str, Any]:
        stop = self.starts[batch[task] + 1] if batch[task] + 1 < len(self.starts) else len(self.pieces)
        parts = (
            self.planner.part(index, first, span and tuple(span), copy and locate(output.url, copy))
            for _, index, first, span, copy in map(self.pieces.__getitem__, range(self.starts[batch[task]], stop))
        )
        return self.planner.worker.extract(first_number + task, parts, folder, output)


def _find_end(room: int, untrimmed: Result, output: Folder) -> tuple[int, int | None]:
    """How many shards hold the first `room` bytes of text, and how much of the last is wanted unless it all is."""
    for count, shard in enumerate(untrimmed.shards, 1):
        if shard["bytes"] > room:
            return count, room
        room -= shard["bytes"]
    return len(untrimmed.shards), None


def _copy(job: Job, origin: Result, count: int, room: int | None = None) -> tuple[list[Any], dict[str, Any]]:
    """Takes over the first shards of another list. Returns the top of the new one, and its sizes."""
    assert job.config.corpus
    copied = job.spread("copying shards", partial(_copy_shard, origin, count, room), count, job.config.corpus.workers)
    return job.gather(copied, job.config.corpus.workers).get("documents", []), copied.totals


def _copy_shard(origin: Result, count: int, room: int | None, index: int, output: Folder) -> dict[str, Any]:
    shard = origin.shards[index]
    name, file = shard["name"].removeprefix(f"{WORK}/"), origin.shard_file(shard)
    if room is not None and index == count - 1:
        shards = trim(name, file, room, output)
    else:
        shards = [shard | store(output, name, file.read())]
    return {"totals": shard_totals(shards), "lists": {"documents": shards}}


def _check_fields(context: SourceContext, options: Options, found: set[str]) -> None:
    """A field may be missing from some records. One that none has is misspelt."""
    for setting, names in {"id_field": [options.id_field], "keep_fields": options.keep_fields}.items():
        if missing := [name for name in names if name and name not in found]:
            raise InputError(f"no document of this source has the field '{missing[0]}'", context.key(setting))


def _describe_nothing(total: Tally, what: str) -> str:
    if not total.records:
        return f"{what} holds no documents"
    reason, count = total.dropped.most_common(1)[0]
    example = f" ({total.examples[reason]})" if reason in total.examples else ""
    return f"{what} gives no text: {count:,} of its {total.records:,} records were dropped as {reason}{example}"
