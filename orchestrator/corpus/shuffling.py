"""Shuffles the lines of each source and language over all its shards, as in the OSCAR that RobBERT was trained on.

A document keeps its id and its number of lines, and gets other lines. Multiplying a line's number by a stride deals
each shard exactly as many lines as it gave, evenly from the whole corpus, and the shard then shuffles those.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from orchestrator.corpus.document import finished, parquet_bytes, read_table
from orchestrator.corpus.exchange import ShuffleBlock, deliver, receive, send
from orchestrator.corpus.passes import describe
from orchestrator.steps.job import Done, Job
from orchestrator.store.folder import Folder, StoredFile

Group = tuple[int, str]
"""A source and a language."""


def shuffle_lines(
    job: Job, shards: dict[int, Done], sources: dict[int, int], fields: list[str], workers: int | None
) -> dict[int, Done]:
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
