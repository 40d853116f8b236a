"""Shuffles the lines of each source and language over all its shards, as in the OSCAR that RobBERT was trained on.

A document keeps its id and its number of lines, and gets other lines. Multiplying a line's number by a stride deals
each shard exactly as many lines as it gave, evenly from the whole corpus, and the shard then shuffles those.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, islice
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from orchestrator.corpus import exchange
from orchestrator.corpus.document import parquet_bytes, read_table
from orchestrator.corpus.exchange import Inbox, deliver, send
from orchestrator.corpus.passes import describe
from orchestrator.steps.job import WORK, Job, Phase
from orchestrator.steps.pages import Pages, Reference, locate, store
from orchestrator.store.folder import Folder


def shuffle_lines(job: Job, shards: Pages, workers: int | None) -> Phase:
    """`shards` is the list of the finished, unshuffled ones."""
    counted = job.spread("counting lines", partial(_count, shards), len(shards), workers)
    holders = job.call("adding up lines", _add_up, counted).value
    scattered = job.spread("dealing lines", _Scatter(shards, holders, job.config.data_seed), len(shards), workers)
    inbox = deliver(job, "lines", scattered, len(shards), exchange.SHARED_BYTES, workers)
    return job.spread("shuffling lines", partial(_gather, shards, inbox), len(shards), workers)


def _lines_by_document(table: pa.Table) -> list[tuple[str, list[str]]]:
    pairs = zip(table["language"].to_pylist(), table["text"].to_pylist(), strict=True)
    return [(language, [line for line in text.split("\n") if line.strip()]) for language, text in pairs]


def _lines_by_group(shards: Pages, shard: int) -> dict[str, list[str]]:
    """A group is a source and a language."""
    groups: dict[str, list[str]] = defaultdict(list)
    for language, lines in _lines_by_document(read_table(locate(shards.url, shards[shard]), ["language", "text"])):
        groups[f"{shards[shard]['source']} {language}"] += lines
    return groups


def _count(shards: Pages, shard: int, output: Folder) -> dict[str, Any]:
    return {"lines": {group: len(lines) for group, lines in _lines_by_group(shards, shard).items()}}


def _add_up(counted: Phase, output: Folder) -> Reference:
    """Stores, for each group, its shards and their numbers of lines."""
    holders = defaultdict(list)
    for shard in range(counted.count):
        for group, lines in counted[shard]["lines"].items():
            holders[group].append([shard, lines])
    return store(output, f"{WORK}/plans/lines", json.dumps(holders).encode())


@dataclass(frozen=True)
class _Scatter:
    shards: Pages
    holders: Reference
    seed: int

    @cached_property
    def _groups(self) -> dict[str, np.ndarray]:
        return {
            group: np.array(held).T for group, held in json.loads(locate(self.shards.url, self.holders).read()).items()
        }

    def __call__(self, shard: int, output: Folder) -> dict[str, Any]:
        tables, targets = [], []
        for group, lines in _lines_by_group(self.shards, shard).items():
            holders, ends = self._groups[group][0], np.cumsum(self._groups[group][1])
            total, first = int(ends[-1]), int(ends[np.searchsorted(holders, shard)]) - len(lines)
            stride = next(n for n in count(total * 618 // 1000) if math.gcd(n, total) == 1)
            places = [(number * stride + self.seed) % total for number in range(first, first + len(lines))]
            targets.append(holders[np.searchsorted(ends, places, side="right")])
            ranks = pa.array([xxh3_64_intdigest(b"%d" % place, self.seed) for place in places], pa.uint64())
            tables.append(pa.table({"language": [group.partition(" ")[2]] * len(lines), "line": lines, "rank": ranks}))
        return send(
            pa.concat_tables(tables), np.concatenate(targets), len(self.shards), output, f"{WORK}/lines/{shard}"
        )


def _gather(shards: Pages, inbox: Inbox, shard: int, output: Folder) -> dict[str, Any]:
    entry, arrived = shards[shard], inbox.of_shard(shard)
    assert arrived
    table, arrived = read_table(locate(shards.url, entry)), arrived.sort_by("rank")
    pools = defaultdict(list)
    for language, line in zip(arrived["language"].to_pylist(), arrived["line"].to_pylist(), strict=True):
        pools[language].append(line)
    supplies = {language: iter(pool) for language, pool in pools.items()}
    texts = ["\n".join(islice(supplies[language], len(lines))) for language, lines in _lines_by_document(table)]
    # Addresses, scores, annotations and fields described the text that a document had before.
    columns = {column.name: pa.nulls(len(table), column.type) for column in table.schema}
    columns |= {name: table[name] for name in ("id", "language", "source")} | {"text": texts}
    shuffled = pa.table(columns, schema=table.schema)
    size = describe(shuffled)["bytes"]
    written = entry | {"bytes": size} | store(output, entry["name"].removeprefix(f"{WORK}/"), parquet_bytes(shuffled))
    return {"totals": {str(entry["source"]): {"bytes": size - entry["bytes"]}}, "lists": {"documents": [written]}}
