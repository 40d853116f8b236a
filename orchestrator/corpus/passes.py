"""The distributed passes over the shards: filtering, a round for each kind of deduplication, and writing the result.

In a round, shards send out their keys, reducers compare them, and shards remove the matches. A settled shard only
sends its keys: it belongs to an earlier corpus, or is unchanged since the corpus that this one grows from.

A task's value is its shard's state, which the shard's task in the next pass looks up.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.corpus import exchange
from orchestrator.corpus.dedup import DedupMethod, Keys, no_matches
from orchestrator.corpus.document import CLUSTER_SIZE, finished, parquet_bytes, read_table, to_table
from orchestrator.corpus.exchange import Inbox, deliver, send
from orchestrator.corpus.filtering import FilterChain, RejectLog
from orchestrator.corpus.filters import Check
from orchestrator.corpus.shards import Sources
from orchestrator.corpus.survivors import Hop, cluster_sizes, ledger_of, name_survivors, send_lookups
from orchestrator.steps.job import WORK, Job, Phase, add_up
from orchestrator.steps.pages import Pages, Reference, locate, store
from orchestrator.store.folder import Folder

State = dict[str, Any]


@dataclass(frozen=True)
class Cleaning:
    sources: Sources
    shards: Pages
    """The origin of each."""
    chains: list[FilterChain]
    methods: list[DedupMethod]
    earlier: int
    """How many shards belong to earlier corpora."""
    unchanged: int
    index: Pages | None
    """Of the corpus that this one grows from."""
    index_folder: str
    documents_folder: str
    """Under `work/`, where these are not kept."""

    def run(self, job: Job, workers: int | None) -> tuple[Phase, dict[str, Any]]:
        """The last pass, and the totals of those before it."""
        count = len(self.shards)
        passes = [job.spread("filtering", self.filter, count, workers)]
        for number, method in enumerate(self.methods, 1):
            repeated = sum(other.name == method.name for other in self.methods) > 1
            label = f"{method.name} {number}" if repeated else method.name
            keys = deliver(job, f"{label} keys", passes[-1], count, exchange.RELAY_BYTES, workers)
            compared = job.spread(f"comparing {label} keys", partial(self.compare, number, keys), keys.ranges, workers)
            found = deliver(job, f"{label} matches", compared, count, exchange.SHARED_BYTES, workers)
            removing = partial(self.remove, number, passes[-1], found)
            passes.append(job.spread(f"removing {label} matches", removing, count, workers))
        hops = name_survivors(job, passes[-1], self.shards, workers)
        totals: dict[str, Any] = {}
        for done in passes:
            add_up(totals, done.totals)
        return job.spread("writing", partial(self.finish, passes[-1], hops), count, workers), totals

    def filter(self, shard: int, output: Folder) -> State:
        state: State = {"counts": {"dropped": {}, "edited": {}}, "keys": [], "ledger": None, "unprofiled": []}
        if shard < max(self.earlier, self.unchanged):
            return self._pass_on_settled(0, shard, state, output)
        piece = self.sources.slice_of(self.shards[shard])
        chain, log, tables, unprofiled = self.chains[piece.origin], RejectLog(), [to_table([])], set()
        for batch in self.sources.extracts[piece.origin].documents(piece.read()):
            kept = []
            for document in batch:
                if failure := chain.failure(document, log.edit):
                    log.drop(document, failure)
                else:
                    kept.append(document)
                if document.label and document.language not in unprofiled and chain.lacks_profile(document):
                    unprofiled.add(document.language)
            tables.append(to_table(kept))
        state["unprofiled"] = sorted(unprofiled)
        return self._pass_on(0, shard, state, pa.concat_tables(tables), log, output)

    def compare(self, number: int, inbox: Inbox, task: int, output: Folder) -> dict[str, Any]:
        """Compares the keys that hash to a range of shards, and sends the matches to the shards that they concern."""
        if not (keys := inbox.read(task)):
            return {}
        found = self.methods[number - 1].find_matches(Keys.of(keys))
        found = found.filter(found["position"].to_numpy() >> 32 >= max(self.earlier, self.unchanged))
        to = found["position"].to_numpy() >> 32
        return send(found, to, len(self.shards), output, f"{WORK}/matches/{number}-{task}")

    def remove(self, number: int, before: Phase, inbox: Inbox, shard: int, output: Folder) -> State:
        state, method = before[shard], self.methods[number - 1]
        if shard < max(self.earlier, self.unchanged):
            return self._pass_on_settled(number, shard, state, output)
        table, log = _read(output.url, state["table"]), RejectLog()
        received = inbox.of_shard(shard)
        own = _read(output.url, state["matches"]) if state["matches"] else no_matches()
        found = pa.concat_tables([own, received.drop_columns("to")]) if received else own
        left, log.edited[method.reason], dropped, originals = method.remove(table, found)
        for document in dropped:
            log.drop(document, Check(method.reason, False))
        # A document enters the ledger when it goes, or else after the last round.
        entries = [_read(output.url, state["ledger"])] if state["ledger"] else []
        entries += [ledger_of(to_table(dropped), originals, method.reason)] if dropped else []
        entries += [ledger_of(left)] if number == len(self.methods) else []
        if number == len(self.methods) or dropped:
            state |= self._keep_ledger(number, shard, pa.concat_tables(entries), output)
        return self._pass_on(number, shard, state, left, log, output, is_changed=bool(len(found)))

    def _pass_on(
        self,
        number: int,
        shard: int,
        state: State,
        table: pa.Table,
        log: RejectLog,
        output: Folder,
        is_changed: bool = True,
    ) -> State:
        if is_changed:
            state["table"] = store(output, f"{WORK}/documents/{number}-{shard}", parquet_bytes(table, "lz4"))
        add_up(state["counts"], {"dropped": log.dropped, "edited": +log.edited})
        if number < len(self.methods):
            method = self.methods[number]
            keys, own = method.match_locally(method.keys(table, shard))
            state["matches"] = (
                store(output, f"{WORK}/own/{number}-{shard}", parquet_bytes(own, "lz4")) if len(own) else None
            )
            state |= self._send_keys(number, shard, state, pa.table(keys._asdict()), output)
        sent = state["totals"] if self.methods else {}
        return state | {"totals": {"sent": sent.get("sent", 0)} | log.save(output, f"{number}-{shard}")}

    def _pass_on_settled(self, number: int, shard: int, state: State, output: Folder) -> State:
        old = self.index[shard] if self.index and shard < self.unchanged else None
        url = self.index.url if self.index else ""
        if old:
            state |= {key: old[key] for key in ("counts", "unprofiled")}
        if not self.methods:
            return state
        if number == len(self.methods):
            ledger = _read(url, old["ledger"]) if old else ledger_of(self._earlier_documents(shard))
            return state | self._keep_ledger(number, shard, ledger, output)
        method, keys = self.methods[number], pa.table(Keys(*np.empty((4, 0), np.uint64))._asdict())
        if old and old["keys"][number]:
            keys = exchange.sent_earlier(url, old["keys"][number])
        elif not old and method.finds_copies:
            keys = pa.table(method.match_locally(method.keys(self._earlier_documents(shard), shard))[0]._asdict())
        return state | self._send_keys(number, shard, state, keys, output)

    def _earlier_documents(self, shard: int) -> pa.Table:
        table = self.sources.slice_of(self.shards[shard]).read(["id", "text", "url", "source"])
        return table.append_column("row", pa.array(np.arange(len(table), dtype=np.uint32)))

    def _send_keys(self, number: int, shard: int, state: State, keys: pa.Table, output: Folder) -> State:
        reducers = keys["key"].to_numpy() % np.uint64(len(self.shards))
        sent = send(keys, reducers, len(self.shards), output, f"{self.index_folder}/keys/{number}-{shard}")
        return sent | {"keys": [*state["keys"], sent["mail"]]}

    def _keep_ledger(self, number: int, shard: int, ledger: pa.Table, output: Folder) -> State:
        if number < len(self.methods):
            return {"ledger": store(output, f"{WORK}/ledgers/{number}-{shard}", parquet_bytes(ledger))}
        file = store(output, f"{self.index_folder}/ledgers/{shard}", parquet_bytes(ledger.sort_by("row")))
        return {"ledger": file} | send_lookups(ledger, len(self.shards), output, f"0-{shard}")

    def finish(self, before: Phase, hops: list[Hop], shard: int, output: Folder) -> dict[str, Any]:
        state, origin = before[shard], self.shards[shard]
        entry = {"origin": origin} | {key: state[key] for key in ("counts", "keys", "ledger", "unprofiled")}
        for file in filter(None, [*state["keys"], state["ledger"]]):  # So that the manifest lists them.
            output.written[file["name"]] = locate(output.url, file)
        if shard < self.earlier:
            return {"lists": {self.index_folder: [entry]}}
        sizes = cluster_sizes(_read(output.url, state["ledger"]), hops, shard) if state["ledger"] else None
        written = (
            self._rewrite(shard, sizes, output) if shard < self.unchanged else self._write(shard, state, sizes, output)
        )
        entry["written"] = written
        listed = (
            [{key: value for key, value in written.items() if key != "languages"} | {"source": origin["source"]}]
            if written["documents"]
            else []
        )
        counts = state["counts"] | {key: written[key] for key in ("documents", "bytes", "languages")}
        return {
            "totals": {str(origin["source"]): counts},
            "lists": {self.index_folder: [entry], self.documents_folder: listed},
        }

    def _write(self, shard: int, state: State, sizes: np.ndarray | None, output: Folder) -> dict[str, Any]:
        table = _read(output.url, state["table"])
        table = finished(table, self.sources.fields, np.ones(len(table), int) if sizes is None else sizes)
        return describe(table) | (store(output, self._name(shard), parquet_bytes(table)) if len(table) else {})

    def _rewrite(self, shard: int, sizes: np.ndarray | None, output: Folder) -> dict[str, Any]:
        """New text may add copies of an old document, and a new source may add columns."""
        assert self.index
        if not (written := self.index[shard]["written"])["documents"]:
            return written
        data = locate(self.index.url, written).read()
        old = pq.ParquetFile(pa.BufferReader(data))
        added = [name for name in self.sources.fields if name not in old.schema_arrow.names]
        if added or (sizes is not None and not np.array_equal(old.read([CLUSTER_SIZE])[0], sizes)):
            table = old.read(use_threads=False)
            if sizes is not None:
                table = table.set_column(
                    table.column_names.index(CLUSTER_SIZE), CLUSTER_SIZE, pa.array(sizes, pa.int64())
                )
            for name in added:
                table = table.append_column(name, pa.nulls(len(table), pa.string()))
            data = parquet_bytes(table)
        return written | store(output, self._name(shard), data)

    def _name(self, shard: int) -> str:
        return f"{self.documents_folder}/{shard:06d}.parquet"


def _read(url: str, reference: Reference) -> pa.Table:
    return read_table(locate(url, reference))


def describe(table: pa.Table) -> dict[str, Any]:
    return {
        "documents": len(table),
        "bytes": pc.sum(pc.binary_length(table["text"])).as_py() or 0,
        "languages": Counter(table["language"].to_pylist()),
    }
