"""Builds a source's step: plans the tasks, and adds up what they report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from orchestrator.errors import InputError
from orchestrator.sources.kinds import kind_of
from orchestrator.sources.kinds.base import Kind
from orchestrator.sources.pieces import Piece, pack, task_bytes
from orchestrator.sources.shards import Shard, trim
from orchestrator.sources.tally import Tally, check_damage
from orchestrator.sources.tasks import Worker
from orchestrator.steps.job import Job

_FIRST_ROUND_TASKS = 4


def build(job: Job) -> dict[str, Any]:
    corpus = job.config.corpus
    assert corpus
    kind = kind_of(job.config, job.step.argument)
    for note in job.step.notes:
        job.progress.note(note)
    files = kind.files(job)
    reading = _Reading(job, Worker(kind, task_bytes(files)), corpus.workers)
    wholes = [Piece(number, file, file.size) for number, file in enumerate(files)]
    if (cap := kind.source.max_bytes) is None:
        reading.extract(pack(reading.cut(wholes), reading.worker.target))
    else:
        reading.extract_until(wholes, cap)

    by_file = [Tally.sum(tallies) for tallies in reading.tallies.values()]
    total = Tally.sum([kind.dropped_earlier(job), *by_file])
    check_damage(total, by_file, corpus.max_damaged_share)
    shards = reading.shards if cap is None else _cap(job, reading.shards, cap)
    kept = sum(shard["documents"] for shard in shards)
    total.dropped["over_max_bytes"], total.kept = total.kept - kept, kept
    if not kept:
        raise InputError(_describe_nothing(total, files[0].url if len(files) == 1 else "this source"), kind.key())
    _check_fields(kind, total.fields)
    for reason, example in total.examples.items():
        job.progress.note(
            f"Skipped {total.dropped[reason]:,} of {total.records:,} records as {reason}, first {example}"
        )
    dropped = dict(sorted((+total.dropped).items()))
    return {"documents_in": total.records, "documents_out": kept, "dropped": dropped, "shards": shards}


class _Reading:
    def __init__(self, job: Job, worker: Worker, workers: int | None) -> None:
        self.job, self.worker, self.workers = job, worker, workers
        self.tallies: dict[int, list[Tally]] = defaultdict(list)
        self.shards: list[Shard] = []
        self._tasks_done = 0

    def cut(self, wholes: list[Piece], label: str = "") -> list[Piece]:
        large = [whole for whole in wholes if whole.size > 2 * self.worker.target]
        parts: dict[int, list[Piece]] = {}
        outcomes = self._map(f"cutting large files{label}", self.worker.cut, large, [whole.size for whole in large])
        for whole, done in zip(large, outcomes, strict=True):
            spans, copies = done.value["spans"], [done.files[name] for name in done.value["copies"]]
            number, file = whole.number, whole.file
            self.tallies[number].append(Tally.from_json(done.value["tally"]))
            parts[number] = [Piece(number, file, stop - start, not start, (start, stop)) for start, stop in spans]
            parts[number] += [Piece(number, file, self.worker.target, copy is copies[0], copy=copy) for copy in copies]
        return [piece for whole in wholes for piece in parts.get(whole.number, [whole])]

    def extract(self, tasks: list[list[Piece]], label: str = "") -> None:
        numbered = list(enumerate(tasks, self._tasks_done))
        self._tasks_done += len(tasks)
        sizes = [sum(piece.size for piece in task) for task in tasks]
        for task, done in zip(tasks, self._map(f"reading{label}", self.worker.extract, numbered, sizes), strict=True):
            self.shards += done.value["shards"]
            for piece, tally in zip(task, done.value["tallies"], strict=True):
                self.tallies[piece.number].append(Tally.from_json(tally))

    def extract_until(self, wholes: list[Piece], cap: int) -> None:
        """Reads in growing rounds until there is enough text, so that the rest of a large source is never opened."""
        for tasks in _rounds(pack(wholes, self.worker.target), 1):
            group = [whole for task in tasks for whole in task]
            pieces = self.cut(group, f" from file {group[0].number + 1}")
            for batch in _rounds(pack(pieces, self.worker.target), max(_FIRST_ROUND_TASKS, self._tasks_done)):
                self.extract(batch, f" from part {self._tasks_done + 1}")
                if sum(shard["bytes"] for shard in self.shards) >= cap:
                    return

    def _map(self, phase: str, function: Any, tasks: list[Any], sizes: list[int]) -> list[Any]:
        return self.job.map(phase, function, tasks, workers=self.workers, sizes=sizes, unit="bytes") if tasks else []


def _rounds(tasks: list[list[Piece]], size: int) -> Iterator[list[list[Piece]]]:
    while tasks:
        yield tasks[:size]
        tasks, size = tasks[size:], 2 * size


def _cap(job: Job, shards: list[Shard], room: int) -> list[Shard]:
    """The shards that hold the first `room` bytes of text. The others are removed."""
    for index, shard in enumerate(shards):
        if shard["bytes"] > room:
            head = job.call("trimming", trim, (shard["name"], job.output.written[shard["name"]], room)).value
            for surplus in shards[index:]:
                job.output.remove(surplus["name"])
                del job.output.written[surplus["name"]]
            return shards[:index] + head
        room -= shard["bytes"]
    return shards


def _check_fields(kind: Kind, found: set[str]) -> None:
    """A field may be missing from some records. One that none has is misspelt."""
    options = kind.options()
    for setting, names in {"id_field": [options.id_field], "keep_fields": options.keep_fields}.items():
        if missing := [name for name in names if name and name not in found]:
            raise InputError(f"no document of this source has the field '{missing[0]}'", kind.key(setting))


def _describe_nothing(total: Tally, what: str) -> str:
    if not total.records:
        return f"{what} holds no documents"
    reason, count = total.dropped.most_common(1)[0]
    example = f" ({total.examples[reason]})" if reason in total.examples else ""
    return f"{what} gives no text: {count:,} of its {total.records:,} records were dropped as {reason}{example}"
