"""Finds the document that survives each removed copy, and counts the copies of each survivor.

The original of a copy may itself be a copy, in another shard. So each copy sends a lookup along that chain, and
the shard where it ends records the answer. That takes one hop for each shard on the longest chain, usually two or
three, and no process ever holds the graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.corpus import exchange
from orchestrator.corpus.dedup import NOWHERE, ROW_MASK
from orchestrator.corpus.document import parquet_bytes, read_table
from orchestrator.corpus.exchange import Inbox, deliver, send
from orchestrator.steps.job import WORK, Job, Phase
from orchestrator.steps.pages import Pages, locate, store
from orchestrator.store.folder import Folder


class Hop(NamedTuple):
    tasks: Phase
    width: int
    """The shards that each task has answered for."""


def ledger_of(table: pa.Table, originals: Sequence[int] | None = None, reason: str | None = None) -> pa.Table:
    """The id and source of each document, why it went if it did, and the position of the one that it copies, if any."""
    column = pa.array(np.full(len(table), NOWHERE) if originals is None else originals, pa.int64())
    ledger = table.select(["row", "id", "source"]).append_column("original", column)
    return ledger.append_column("reason", pa.repeat(pa.scalar(reason, pa.string()), len(table)))


def send_lookups(ledger: pa.Table, shards: int, output: Folder, name: str) -> dict[str, Any]:
    """Sends the copies among these entries to the shards of their originals."""
    lookups = ledger.filter(pc.not_equal(ledger["original"], NOWHERE)).select(["id", "source", "reason", "original"])
    return send(lookups, lookups["original"].to_numpy() >> 32, shards, output, f"{WORK}/lookups/{name}")


def name_survivors(job: Job, states: Phase, origins: Pages, workers: int | None) -> list[Hop]:
    """Writes `duplicates/`. Each of `states` has its shard's ledger, and has sent its lookups."""
    hops, senders = list[Hop](), states
    while senders.totals.get("sent"):
        number = len(hops) + 1
        inbox = deliver(job, f"copies {number}", senders, states.count, exchange.SHARED_BYTES, workers)
        resolving = partial(_resolve, number, inbox, states, origins)
        senders = job.spread(f"naming survivors {number}", resolving, inbox.ranges, workers)
        job.gather(senders, workers)
        hops.append(Hop(senders, inbox.width))
    return hops


def _resolve(hop: int, inbox: Inbox, states: Phase, origins: Pages, task: int, output: Folder) -> dict[str, Any]:
    if not (received := inbox.read(task)):
        return {}
    answers, found, passed_on = [], [], []
    for shard in np.unique(received["to"]).tolist():
        lookups, known = (
            received.filter(received["to"].to_numpy() == shard),
            read_table(locate(output.url, states[shard]["ledger"])),
        )
        rows, onward = known["row"].to_numpy(), known["original"].to_numpy()
        # Where each document's chain leaves this shard or ends, by doubling.
        last = np.where(onward >> 32 == shard, np.searchsorted(rows, onward & ROW_MASK), np.arange(len(rows)))
        while not np.array_equal(further := last[last], last):
            last = further
        entries = last[np.searchsorted(rows, lookups["original"].to_numpy() & ROW_MASK)]
        ends_here, copies = onward[entries] == NOWHERE, lookups.select(["id", "source", "reason"])
        passed_on.append(copies.append_column("original", pa.array(onward[entries])).filter(~ends_here))
        survivors, corpus = known.take(entries[ends_here]), pa.scalar(origins[shard].get("earlier"), pa.int32())
        named = copies.filter(ends_here).append_column("survivor_id", survivors["id"])
        named = named.append_column("survivor_source", survivors["source"])
        answers.append(named.append_column("survivor_corpus", pa.repeat(corpus, len(named))))
        found.append((shard << 32) + entries[ends_here])
    value = send_lookups(pa.concat_tables(passed_on), states.count, output, f"{hop}-{task}")
    if len(ends := np.concatenate(found)):
        output.write(f"duplicates/{task * inbox.width:06d}-{hop}.parquet", parquet_bytes(pa.concat_tables(answers)))
        value["ends"] = store(output, f"{WORK}/survivors/{hop}-{task}", ends.astype("<i8").tobytes())
    return value


def cluster_sizes(ledger: pa.Table, hops: list[Hop], shard: int) -> np.ndarray:
    """For each document that is left, how many it stands for: itself and its removed copies."""
    sizes = np.ones(len(ledger), np.int64)
    for tasks, width in hops:
        if file := tasks[shard // width].get("ends"):
            ends = np.frombuffer(locate(tasks.url, file).read(), "<i8")
            sizes += np.bincount(ends[ends >> 32 == shard] & ROW_MASK, minlength=len(ledger))
    return sizes[pc.is_null(ledger["reason"]).to_numpy()]
