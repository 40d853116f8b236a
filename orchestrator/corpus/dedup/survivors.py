"""Writes `duplicates/`, in which each removed copy names the document that survived in its place.

The original of a copy may itself be a copy, in another shard. So each copy sends a question along that chain, and
the shard where it ends records the answer. That takes one round for each shard on the longest chain, usually two or
three, and no process ever holds the graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from orchestrator.corpus.dedup.methods import NOWHERE, ROW_MASK
from orchestrator.corpus.document import parquet_bytes, read_table
from orchestrator.corpus.exchange import Parcel, deliver, receive, send
from orchestrator.steps.job import Done, Job
from orchestrator.store.folder import Folder, StoredFile


class _Questions(NamedTuple):
    hop: int
    shard: int
    shards: int
    parcels: list[Parcel]
    ledgers: list[StoredFile]
    earlier_corpus: int | None


def ledger(table: pa.Table, originals: Sequence[int] | None = None) -> pa.Table:
    """What is remembered of documents: who they are, and the position of what they copy, if anything."""
    column = np.full(len(table), NOWHERE) if originals is None else originals
    return table.select(["row", "id", "source"]).append_column("original", pa.array(column, pa.int64()))


def ask(copies: pa.Table, shards: int, output: Folder, name: str) -> dict[str, Any]:
    """Sends copies, with the columns `id`, `source`, `reason` and `original`, to the shards of their originals."""
    questions = copies.select(["id", "source", "reason", "original"])
    return send(questions, questions["original"].to_numpy() >> 32, range(shards), output, name)


def name_survivors(
    job: Job,
    askers: list[Done],
    ledgers: Sequence[list[StoredFile]],
    corpora: Sequence[int | None],
    workers: int | None,
) -> None:
    for hop in count(1):
        mail = deliver(job, f"copies {hop}", askers, "questions", workers)
        if not mail:
            return
        tasks = [_Questions(hop, shard, len(ledgers), mail[shard], ledgers[shard], corpora[shard]) for shard in mail]
        askers = job.map(f"naming survivors {hop}", _answer, tasks, workers=workers)


def _answer(task: _Questions, output: Folder) -> dict[str, Any]:
    known = pa.concat_tables(map(read_table, task.ledgers)).sort_by("row")
    rows, onward = known["row"].to_numpy(), known["original"].to_numpy()
    questions = receive(task.parcels)
    entries = np.searchsorted(rows, questions["original"].to_numpy() & ROW_MASK)
    # Where each document's chain leaves this shard or ends, by doubling.
    last = np.where(onward >> 32 == task.shard, np.searchsorted(rows, onward & ROW_MASK), np.arange(len(rows)))
    while not np.array_equal(further := last[last], last):
        last = further
    entries = last[entries]
    ends_here = onward[entries] == NOWHERE
    if ends_here.any():
        survivors = known.take(entries[ends_here])
        answers = questions.filter(ends_here).select(["id", "source", "reason"])
        answers = answers.append_column("survivor_id", survivors["id"])
        answers = answers.append_column("survivor_source", survivors["source"])
        answers = answers.append_column("survivor_corpus", pa.array([task.earlier_corpus] * len(answers), pa.int32()))
        output.write(f"duplicates/{task.shard:06d}-{task.hop}.parquet", parquet_bytes(answers))
    passed_on = questions.filter(~ends_here).drop_columns("original")
    passed_on = passed_on.append_column("original", pa.array(onward[entries[~ends_here]]))
    return {"questions": ask(passed_on, task.shards, output, f"questions/hop-{task.hop}-{task.shard}")}
