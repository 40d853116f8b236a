"""The distributed passes over the shards: filtering, a round for each kind of deduplication, and shuffling lines.

In a round, shards send out their keys, reducers compare them, and shards remove the matches.

The original of a copy may itself be a copy, in another shard. So each copy sends a lookup along that chain, and
the shard where it ends records the answer. That takes one round for each shard on the longest chain, usually two or
three, and no process ever holds the graph.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from orchestrator.config.corpus import CorpusConfig
from orchestrator.corpus.dedup import NOWHERE, ROW_MASK, DedupMethod, Keys, no_matches
from orchestrator.corpus.document import Document, ShardSlice, finished, parquet_bytes, read_table, to_table
from orchestrator.corpus.exchange import ShuffleBlock, deliver, receive, send
from orchestrator.corpus.filtering import FilterChain, RejectLog
from orchestrator.corpus.filters import Check
from orchestrator.corpus.steps import source_names
from orchestrator.steps.job import WORK, Done, Job
from orchestrator.steps.step import Result
from orchestrator.store.folder import Folder, StoredFile

_BATCH = 256


class Extract(NamedTuple):
    name: str
    fields: list[str]
    web: bool
    """Stands in for the column `web` in shards that were stored without it."""

    @classmethod
    def of(cls, corpus: CorpusConfig, index: int, result: Result) -> Extract:
        source = corpus.sources[index]
        fields = source.read_options().get("keep_fields", [])
        urls = [file["url"] for file in result.manifest.get("inputs", ())]
        return cls(source_names(corpus)[index], fields, source.holds_web_pages(urls))

    def batches(self, piece: ShardSlice) -> Iterator[list[Document]]:
        return self.documents(piece.read())

    def documents(self, table: pa.Table) -> Iterator[list[Document]]:
        for start in range(0, len(table), _BATCH):
            yield [
                Document(
                    values["id"],
                    values["text"],
                    values["url"],
                    self.name,
                    row=row,
                    fields={name: values[name] for name in self.fields},
                    web=values.get("web", self.web),
                )
                for row, values in enumerate(table.slice(start, _BATCH).to_pylist(), start)
            ]


@dataclass
class ShardOutput:
    """What every pass does last: store the shard, and send out the keys of the next round."""

    number: int
    shards: int
    next_method: DedupMethod | None
    is_last: bool
    fields: list[str]
    """The `keep_fields` of all sources."""

    def name(self, kind: str, shard: int) -> str:
        return f"{kind}/{self.number}-{shard}"

    def __call__(self, table: pa.Table, shard: int, tally: RejectLog, output: Folder) -> dict[str, Any]:
        value: dict[str, Any] = {"shard": shard, **tally.report(output, f"{self.number}-{shard}"), **describe(table)}
        if not len(table):
            return value
        if self.is_last:
            value["file"] = f"documents/{shard:06d}.parquet"
            output.write(value["file"], parquet_bytes(finished(table, self.fields)))
        else:
            value["file"] = f"{WORK}/{self.name('documents', shard)}"
            output.write(value["file"], parquet_bytes(table, "lz4"))
        return value | self.send_keys(table, shard, output)

    def send_keys(self, table: pa.Table, shard: int, output: Folder) -> dict[str, Any]:
        if not self.next_method:
            return {}
        keys, copies = self.next_method.match_locally(self.next_method.keys(table, shard))
        reducers = keys.key % np.uint64(self.shards)
        return {
            "keys": send(pa.table(keys._asdict()), reducers, range(self.shards), output, self.name("keys", shard)),
            "verdicts": send(
                copies, np.full(len(copies), shard), range(shard, shard + 1), output, self.name("copies", shard)
            ),
        }

    def write_lineage(self, entries: pa.Table, shard: int, output: Folder) -> dict[str, Any]:
        name = f"{WORK}/{self.name('ledgers', shard)}"
        output.write(name, parquet_bytes(entries))
        return {"ledger": name}


def describe(table: pa.Table) -> dict[str, Any]:
    return {
        "documents": len(table),
        "bytes": pc.sum(pc.binary_length(table["text"])).as_py() or 0,
        "languages": Counter(table["language"].to_pylist()),
    }


@dataclass
class FilterShard:
    extracts: list[Extract]
    chains: list[FilterChain]
    """One of each for each source."""
    shard_output: ShardOutput

    def __call__(self, task: tuple[int, ShardSlice], output: Folder) -> dict[str, Any]:
        shard, piece = task
        tally, tables = RejectLog(), [to_table([])]
        for batch in self.extracts[piece.origin].batches(piece):
            kept = []
            for document in batch:
                if failure := self.chains[piece.origin].failure(document, tally.edit):
                    tally.drop(document, failure)
                else:
                    kept.append(document)
            tables.append(to_table(kept))
        return self.shard_output(pa.concat_tables(tables), shard, tally, output)


@dataclass
class CompareKeys:
    """Compares the keys that hash to one shard's number, and sends the matches to the shards that they concern."""

    method: DedupMethod
    number: int
    shards: int
    first_own_shard: int
    """Shards before this one belong to earlier corpora, from which nothing is removed."""

    def __call__(self, task: tuple[int, list[ShuffleBlock]], output: Folder) -> dict[str, Any]:
        shard, blocks = task
        found = self.method.find_matches(Keys.of(receive(blocks)))
        found = found.filter(found["position"].to_numpy() >> 32 >= self.first_own_shard)
        to = found["position"].to_numpy() >> 32
        return {"verdicts": send(found, to, range(self.shards), output, f"verdicts/{self.number}-{shard}")}


@dataclass
class RemoveMatches:
    method: DedupMethod
    shard_output: ShardOutput

    def __call__(self, task: tuple[int, StoredFile, list[ShuffleBlock]], output: Folder) -> dict[str, Any]:
        shard, file, blocks = task
        found = receive(blocks) if blocks else no_matches()
        left, edited, dropped, originals = self.method.remove(read_table(file), found)
        tally = RejectLog()
        tally.edited[self.method.reason] = edited
        for document in dropped:
            tally.drop(document, Check(self.method.reason, False))
        gone = lineage(to_table(dropped), originals)
        # A document enters a lineage table when it goes, or else in the last round.
        entries = gone if self.shard_output.next_method else pa.concat_tables([gone, lineage(left)])
        value = self.shard_output.write_lineage(entries, shard, output)
        copies = gone.filter(pc.not_equal(gone["original"], NOWHERE))
        copies = copies.append_column("reason", pa.array([self.method.reason] * len(copies), pa.string()))
        value["questions"] = send_lookups(
            copies, self.shard_output.shards, output, self.shard_output.name("questions", shard)
        )
        return value | self.shard_output(left, shard, tally, output)


@dataclass
class HashEarlierShard:
    """Sends out the keys of a shard of an earlier corpus."""

    shard_output: ShardOutput

    def __call__(self, task: tuple[int, ShardSlice], output: Folder) -> dict[str, Any]:
        shard, piece = task
        table = piece.read(["id", "text", "url", "source"])
        table = table.append_column("row", pa.array(np.arange(len(table), dtype=np.uint32)))
        value = self.shard_output.write_lineage(lineage(table), shard, output)
        return value | self.shard_output.send_keys(table, shard, output)


@dataclass
class DedupRounds:
    job: Job
    corpus: CorpusConfig
    methods: list[DedupMethod]
    earlier: list[ShardSlice]
    """The shards of earlier corpora. They have the lowest numbers, so their text always survives."""
    shards: int
    fields: list[str]
    history: list[Done] = field(default_factory=list)
    _lineages: dict[int, list[StoredFile]] = field(default_factory=lambda: defaultdict(list))

    def shard_output(self, number: int) -> ShardOutput:
        """For the pass that ends round `number`. Filtering is round 0."""
        following = self.methods[number] if number < len(self.methods) else None
        return ShardOutput(number, self.shards, following, not (following or self.corpus.shuffle_lines), self.fields)

    def run(self, filtered: dict[int, Done]) -> dict[int, Done]:
        """Returns the last pass of each shard that still has documents."""
        current = self._note(filtered)
        for number, method in enumerate(self.methods, 1):
            current = self._note(self._round(number, method, current)) if current else {}
        if current:
            corpora = [piece.origin for piece in self.earlier] + [None] * (self.shards - len(self.earlier))
            lineages = [self._lineages[shard] for shard in range(self.shards)]
            name_survivors(self.job, self.history, lineages, corpora, self.corpus.workers)
        return current

    def _round(self, number: int, method: DedupMethod, current: dict[int, Done]) -> dict[int, Done]:
        job, workers = self.job, self.corpus.workers
        repeated = sum(other.name == method.name for other in self.methods) > 1
        label = f"{method.name} {number}" if repeated else method.name
        senders = list(current.values())
        if self.earlier and method.finds_copies:
            hashing = HashEarlierShard(self.shard_output(number - 1))
            hashed = job.map(
                f"hashing earlier corpora for {label}", hashing, list(enumerate(self.earlier)), workers=workers
            )
            self._lineages |= {shard: [task.files[task.value["ledger"]]] for shard, task in enumerate(hashed)}
            senders += hashed
        keys = deliver(job, f"{label} keys", senders, "keys", workers)
        comparing = CompareKeys(method, number, self.shards, len(self.earlier))
        compared = job.map(f"comparing {label} keys", comparing, list(keys.items()), workers=workers) if keys else []
        found = deliver(job, f"{label} matches", [*current.values(), *compared], "verdicts", workers)
        tasks = [(shard, task.files[task.value["file"]], found.get(shard, [])) for shard, task in current.items()]
        done = job.map(
            f"removing {label} matches", RemoveMatches(method, self.shard_output(number)), tasks, workers=workers
        )
        for shard, task in zip(current, done, strict=True):
            self._lineages[shard].append(task.files[task.value["ledger"]])
        return dict(zip(current, done, strict=True))

    def _note(self, passes: dict[int, Done]) -> dict[int, Done]:
        self.history += passes.values()
        return {shard: task for shard, task in passes.items() if task.value["documents"]}


class _Lookup(NamedTuple):
    hop: int
    shard: int
    shards: int
    blocks: list[ShuffleBlock]
    lineages: list[StoredFile]
    earlier_corpus: int | None


def lineage(table: pa.Table, originals: Sequence[int] | None = None) -> pa.Table:
    """The id and source of each document, and the position of the one that it copies, if any."""
    column = np.full(len(table), NOWHERE) if originals is None else originals
    return table.select(["row", "id", "source"]).append_column("original", pa.array(column, pa.int64()))


def send_lookups(copies: pa.Table, shards: int, output: Folder, name: str) -> dict[str, Any]:
    """Sends copies, with the columns `id`, `source`, `reason` and `original`, to the shards of their originals."""
    lookups = copies.select(["id", "source", "reason", "original"])
    return send(lookups, lookups["original"].to_numpy() >> 32, range(shards), output, name)


def name_survivors(
    job: Job,
    senders: list[Done],
    lineages: Sequence[list[StoredFile]],
    corpora: Sequence[int | None],
    workers: int | None,
) -> None:
    for hop in count(1):
        received = deliver(job, f"copies {hop}", senders, "questions", workers)
        if not received:
            return
        tasks = [
            _Lookup(hop, shard, len(lineages), received[shard], lineages[shard], corpora[shard]) for shard in received
        ]
        senders = job.map(f"naming survivors {hop}", _resolve, tasks, workers=workers)


def _resolve(task: _Lookup, output: Folder) -> dict[str, Any]:
    known = pa.concat_tables(map(read_table, task.lineages)).sort_by("row")
    rows, onward = known["row"].to_numpy(), known["original"].to_numpy()
    lookups = receive(task.blocks)
    entries = np.searchsorted(rows, lookups["original"].to_numpy() & ROW_MASK)
    # Where each document's chain leaves this shard or ends, by doubling.
    last = np.where(onward >> 32 == task.shard, np.searchsorted(rows, onward & ROW_MASK), np.arange(len(rows)))
    while not np.array_equal(further := last[last], last):
        last = further
    entries = last[entries]
    ends_here = onward[entries] == NOWHERE
    if ends_here.any():
        survivors = known.take(entries[ends_here])
        answers = lookups.filter(ends_here).select(["id", "source", "reason"])
        answers = answers.append_column("survivor_id", survivors["id"])
        answers = answers.append_column("survivor_source", survivors["source"])
        answers = answers.append_column("survivor_corpus", pa.array([task.earlier_corpus] * len(answers), pa.int32()))
        output.write(f"duplicates/{task.shard:06d}-{task.hop}.parquet", parquet_bytes(answers))
    passed_on = lookups.filter(~ends_here).drop_columns("original")
    passed_on = passed_on.append_column("original", pa.array(onward[entries[~ends_here]]))
    return {"questions": send_lookups(passed_on, task.shards, output, f"questions/hop-{task.hop}-{task.shard}")}


Group = tuple[int, str]
"""A source and a language."""


def shuffle_lines(
    job: Job, shards: dict[int, Done], sources: dict[int, int], fields: list[str], workers: int | None
) -> dict[int, Done]:
    """Shuffles the lines of each source and language over all its shards, as in the OSCAR that RobBERT was trained on.

    A document keeps its id and its number of lines, and gets other lines. Multiplying a line's number by a stride deals
    each shard exactly as many lines as it gave, evenly from the whole corpus, and the shard then shuffles those.
    """
    files = {shard: task.files[task.value["file"]] for shard, task in shards.items()}
    counted = job.map("counting lines", _count, list(files.values()), workers=workers)
    groups: dict[Group, dict[int, int]] = defaultdict(dict)
    for shard, task in zip(files, counted, strict=True):
        for language, lines in task.value.items():
            groups[sources[shard], language][shard] = lines
    tasks = [(shard, sources[shard], file) for shard, file in files.items()]
    scattered = job.map(
        "dealing lines", _ScatterLines(groups, max(files) + 1, job.config.data_seed), tasks, workers=workers
    )
    received = deliver(job, "lines", scattered, "lines", workers)
    gathered = job.map(
        "shuffling lines",
        partial(_gather, fields),
        [(shard, files[shard], received[shard]) for shard in files],
        workers=workers,
    )
    return dict(zip(files, gathered, strict=True))


def _lines_by_document(table: pa.Table) -> list[tuple[str, list[str]]]:
    pairs = zip(table["language"].to_pylist(), table["text"].to_pylist(), strict=True)
    return [(language, [line for line in text.split("\n") if line.strip()]) for language, text in pairs]


def _count(file: StoredFile, output: Folder) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for language, lines in _lines_by_document(read_table(file, ["language", "text"])):
        counts[language] += len(lines)
    return counts


@dataclass
class _ScatterLines:
    groups: dict[Group, dict[int, int]]
    """The number of lines in each shard."""
    shards: int
    seed: int

    def __call__(self, task: tuple[int, int, StoredFile], output: Folder) -> dict[str, Any]:
        shard, source, file = task
        by_language: dict[str, list[str]] = defaultdict(list)
        for language, lines in _lines_by_document(read_table(file, ["language", "text"])):
            by_language[language] += lines
        tables, targets = [], []
        for language, lines in by_language.items():
            holders = self.groups[source, language]
            ends = np.cumsum(list(holders.values()))
            total, first = int(ends[-1]), int(ends[list(holders).index(shard)]) - len(lines)
            stride = next(n for n in count(total * 618 // 1000) if math.gcd(n, total) == 1)
            places = [(number * stride + self.seed) % total for number in range(first, first + len(lines))]
            targets.append(np.array(list(holders))[np.searchsorted(ends, places, side="right")])
            ranks = pa.array([xxh3_64_intdigest(b"%d" % place, self.seed) for place in places], pa.uint64())
            tables.append(pa.table({"language": [language] * len(lines), "line": lines, "rank": ranks}))
        return {
            "lines": send(
                pa.concat_tables(tables), np.concatenate(targets), range(self.shards), output, f"lines/{shard}"
            )
        }


def _gather(fields: list[str], task: tuple[int, StoredFile, list[ShuffleBlock]], output: Folder) -> dict[str, Any]:
    shard, file, blocks = task
    table, arrived = read_table(file), receive(blocks).sort_by("rank")
    pools = defaultdict(list)
    for language, line in zip(arrived["language"].to_pylist(), arrived["line"].to_pylist(), strict=True):
        pools[language].append(line)
    supplies = {language: iter(pool) for language, pool in pools.items()}
    texts = ["\n".join(islice(supplies[language], len(lines))) for language, lines in _lines_by_document(table)]
    # Addresses, scores, annotations and fields described the text that a document had before.
    schema = finished(table, fields).schema
    columns = {column.name: pa.nulls(len(table), column.type) for column in schema}
    columns |= {name: table[name] for name in ("id", "language", "source")} | {"text": texts}
    shuffled, name = pa.table(columns, schema=schema), f"documents/{shard:06d}.parquet"
    output.write(name, parquet_bytes(shuffled))
    return describe(shuffled) | {"file": name, "shard": shard}
