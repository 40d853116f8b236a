"""The tasks that read and write one shard. Each pass also prepares the keys for the round of deduplication after it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.corpus.chain import Chain
from orchestrator.corpus.dedup.methods import NOWHERE, Keys, Method, no_verdicts
from orchestrator.corpus.dedup.survivors import ask, ledger
from orchestrator.corpus.document import Check, finished, parquet_bytes, read_table, to_table
from orchestrator.corpus.exchange import Parcel, receive, send
from orchestrator.corpus.extracts import Extract
from orchestrator.corpus.pieces import Piece
from orchestrator.corpus.rejects import Tally
from orchestrator.steps.job import WORK
from orchestrator.store.folder import Folder, StoredFile


@dataclass
class Handover:
    """What every pass does last: store the shard, and send out the keys of the next round."""

    number: int
    shards: int
    next_method: Method | None
    is_last: bool
    fields: list[str]
    """The `keep_fields` of all sources."""

    def name(self, kind: str, shard: int) -> str:
        return f"{kind}/{self.number}-{shard}"

    def __call__(self, table: pa.Table, shard: int, tally: Tally, output: Folder) -> dict[str, Any]:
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
        keys, copies = self.next_method.judge_shard(self.next_method.keys(table, shard))
        judges = keys.key % np.uint64(self.shards)
        return {
            "keys": send(pa.table(keys._asdict()), judges, range(self.shards), output, self.name("keys", shard)),
            "verdicts": send(
                copies, np.full(len(copies), shard), range(shard, shard + 1), output, self.name("copies", shard)
            ),
        }

    def write_ledger(self, entries: pa.Table, shard: int, output: Folder) -> dict[str, Any]:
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
class Filtering:
    extracts: list[Extract]
    chains: list[Chain]
    """One of each for each source."""
    handover: Handover

    def __call__(self, task: tuple[int, Piece], output: Folder) -> dict[str, Any]:
        shard, piece = task
        tally, tables = Tally(), [to_table([])]
        for batch in self.extracts[piece.origin].batches(piece):
            kept = []
            for document in batch:
                if failure := self.chains[piece.origin].failure(document, tally.edit):
                    tally.drop(document, failure)
                else:
                    kept.append(document)
            tables.append(to_table(kept))
        return self.handover(pa.concat_tables(tables), shard, tally, output)


@dataclass
class Judging:
    """Compares the keys that hash to one shard's number, and sends the verdicts to the shards that they concern."""

    method: Method
    number: int
    shards: int
    first_own_shard: int
    """Shards before this one belong to earlier corpora, from which nothing is removed."""

    def __call__(self, task: tuple[int, list[Parcel]], output: Folder) -> dict[str, Any]:
        shard, parcels = task
        found = self.method.judge(Keys.of(receive(parcels)))
        found = found.filter(found["position"].to_numpy() >> 32 >= self.first_own_shard)
        to = found["position"].to_numpy() >> 32
        return {"verdicts": send(found, to, range(self.shards), output, f"verdicts/{self.number}-{shard}")}


@dataclass
class Removing:
    method: Method
    handover: Handover

    def __call__(self, task: tuple[int, StoredFile, list[Parcel]], output: Folder) -> dict[str, Any]:
        shard, file, parcels = task
        found = receive(parcels) if parcels else no_verdicts()
        left, edited, dropped, originals = self.method.remove(read_table(file), found)
        tally = Tally()
        tally.edited[self.method.reason] = edited
        for document in dropped:
            tally.drop(document, Check(self.method.reason, False))
        gone = ledger(to_table(dropped), originals)
        # A document enters a ledger when it goes, or else in the last round.
        entries = gone if self.handover.next_method else pa.concat_tables([gone, ledger(left)])
        value = self.handover.write_ledger(entries, shard, output)
        copies = gone.filter(pc.not_equal(gone["original"], NOWHERE))
        copies = copies.append_column("reason", pa.array([self.method.reason] * len(copies), pa.string()))
        value["questions"] = ask(copies, self.handover.shards, output, self.handover.name("questions", shard))
        return value | self.handover(left, shard, tally, output)


@dataclass
class Recalling:
    """Sends out the keys of a shard of an earlier corpus."""

    handover: Handover

    def __call__(self, task: tuple[int, Piece], output: Folder) -> dict[str, Any]:
        shard, piece = task
        table = piece.read(["id", "text", "url", "source"])
        table = table.append_column("row", pa.array(np.arange(len(table), dtype=np.uint32)))
        return self.handover.write_ledger(ledger(table), shard, output) | self.handover.send_keys(table, shard, output)
