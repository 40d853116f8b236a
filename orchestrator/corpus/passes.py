"""The tasks that read and write one shard. Each pass also prepares the keys for the round of deduplication after it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.corpus.chain import Chain
from orchestrator.corpus.dedup.method import NOWHERE, Keys, Method
from orchestrator.corpus.dedup.survivors import ask, ledger
from orchestrator.corpus.document import Check, Document
from orchestrator.corpus.exchange import Parcel, receive, send
from orchestrator.corpus.rejects import Tally
from orchestrator.corpus.tables import parquet_bytes, read_table, to_documents, to_table
from orchestrator.steps.job import WORK
from orchestrator.store.folder import Folder, StoredFile


class Piece(NamedTuple):
    """The rows of a stored file that make one shard."""

    file: StoredFile
    rows: range
    source: str = ""

    def read(self, columns: list[str]) -> pa.Table:
        # A copy, so that the rest of the file is freed.
        table = read_table(self.file, columns).take(np.arange(self.rows.start, self.rows.stop))
        return table.append_column("row", pa.array(np.arange(len(table), dtype=np.uint32)))


@dataclass
class Handover:
    """What every pass does last: store the shard, and send out the keys of the next round."""

    number: int
    shards: int
    next_method: Method | None
    is_last: bool

    def name(self, kind: str, shard: int) -> str:
        return f"{kind}/{self.number}-{shard}"

    def __call__(self, table: pa.Table, shard: int, tally: Tally, output: Folder) -> dict[str, Any]:
        value = tally.report(output, f"{self.number}-{shard}") | describe(table)
        if not len(table):
            return value
        if self.is_last:
            value["file"] = f"documents/{shard:06d}.parquet"
            output.write(value["file"], parquet_bytes(table.drop_columns("row")))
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
    chain: Chain
    handover: Handover

    def __call__(self, task: tuple[int, Piece], output: Folder) -> dict[str, Any]:
        shard, piece = task
        tally, kept = Tally(), [to_table([])]
        for batch in piece.read(["id", "text", "url"]).to_batches(max_chunksize=256):
            documents = [Document(source=piece.source, **row) for row in batch.to_pylist()]
            kept.append(to_table([document for document in documents if self._keeps(document, tally)]))
        return self.handover(pa.concat_tables(kept), shard, tally, output)

    def _keeps(self, document: Document, tally: Tally) -> bool:
        failure = self.chain.failure(document, tally.edited)
        if failure:
            tally.drop(document, failure)
        return not failure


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
        table, tally = read_table(file), Tally()
        originals = np.full(len(table), NOWHERE)
        stays, result = np.ones(len(table), bool), table
        if parcels:
            result = self._remove(table, receive(parcels), stays, originals, tally)
        # A document enters a ledger when it goes, or else in the last round.
        listed = ~stays if self.handover.next_method else np.ones(len(table), bool)
        value = self.handover.write_ledger(ledger(table, originals).filter(listed), shard, output)
        copies = ledger(table, originals).filter(originals != NOWHERE)
        copies = copies.append_column("reason", pa.array([self.method.reason] * len(copies), pa.string()))
        value["questions"] = ask(copies, self.handover.shards, output, self.handover.name("questions", shard))
        return value | self.handover(result, shard, tally, output)

    def _remove(
        self, table: pa.Table, found: pa.Table, stays: np.ndarray, originals: np.ndarray, tally: Tally
    ) -> pa.Table:
        """Returns what is left, and notes in `stays` and `originals` which documents went and what they copy."""
        indices = np.searchsorted(table["row"].to_numpy(), found["position"].to_numpy() & 0xFFFFFFFF)
        order = np.argsort(indices)
        touched, starts = np.unique(indices[order], return_index=True)
        parts = np.split(found["part"].to_numpy()[order], starts[1:])
        earliest = np.minimum.reduceat(found["original"].to_numpy()[order], starts)
        edited = []
        for index, document, cuts, original in zip(
            touched, to_documents(table.take(touched)), parts, earliest, strict=True
        ):
            left = self.method.cut(document, sorted(set(cuts.tolist())))
            if left.strip():
                document.text = left
                edited.append(document)
                tally.edited[self.method.reason] += 1
            else:
                stays[index], originals[index] = False, original
                tally.drop(document, Check(self.method.reason, False))
        untouched = np.ones(len(table), bool)
        untouched[touched] = False
        rest = table.filter(untouched)
        return pa.concat_tables([rest, to_table(edited).cast(rest.schema)]).sort_by("row") if edited else rest
