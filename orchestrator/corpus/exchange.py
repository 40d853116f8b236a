"""Moves records between shards through the store, as a shuffle does.

A task writes all that it sends as one file of at most `FAN_OUT` blocks, each for a range of shards. While a range
holds too much, a round of relay tasks splits it further. So n shards take about n * FAN_OUT reads in each of
log(n) / log(FAN_OUT) rounds, never n * n. Who reads which block follows from a few numbers, so no one holds a plan.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.steps.job import WORK, Job, Phase
from orchestrator.steps.pages import Reference, locate, store
from orchestrator.store.folder import Folder, StoredFile, checksum

FAN_OUT = 16
RELAY_BYTES = 32 << 20
RELAY_BLOCKS = 256
SHARED_BYTES = 256 << 10
"""So much may each shard of a range read, to find its own records in it."""


def _first_width(shards: int) -> int:
    return next(FAN_OUT**power for power in count() if FAN_OUT ** (power + 1) >= shards)


def send(records: pa.Table, to: np.ndarray, shards: int, output: Folder, name: str) -> dict[str, Any]:
    """Addresses each record to a shard. The result goes into the task's value, with its `totals` among the task's."""
    return _write(records.append_column("to", pa.array(to, pa.uint32())), _first_width(shards), output, name)


def _write(records: pa.Table, width: int, output: Folder, name: str) -> dict[str, Any]:
    ranges = records["to"].to_numpy() // width
    order = np.argsort((ranges % FAN_OUT).astype(np.uint8), kind="stable")
    numbers, starts = np.unique(ranges[order], return_index=True)
    data, blocks = bytearray(), {}
    for number, rows in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, records.schema) as stream:
            stream.write_table(records.take(rows))
        content = memoryview(sink.getvalue())
        blocks[number] = [len(data), len(data) + len(content), checksum(content)]
        data += content
    return {"mail": store(output, name, data) if blocks else None, "blocks": blocks, "totals": {"sent": len(data)}}


def sent_earlier(url: str, mail: Reference) -> pa.Table:
    """All the records that `send` wrote to a file."""
    stream, tables = pa.BufferReader(locate(url, mail).read()), []
    while stream.tell() < stream.size():
        tables.append(pa.ipc.open_stream(stream).read_all())
    return pa.concat_tables(tables).drop_columns("to")


@dataclass(frozen=True)
class Inbox:
    senders: Phase
    shards: int
    width: int
    """The shards in a range."""
    group: int
    """How many senders have a block for a range."""
    ranges_per_group: int

    @property
    def ranges(self) -> int:
        return -(-self.shards // self.width)

    def read(self, number: int, members: slice = slice(None)) -> pa.Table | None:
        """The records for a range of shards, with the column `to`. None if there are none."""
        first, tables = number // self.ranges_per_group * self.group, []
        for sender in range(first, first + self.group)[members] if self.senders.totals.get("sent") else ():
            value = self.senders[sender]
            if block := value.get("blocks", {}).get(str(number)):
                file: StoredFile = locate(self.senders.url, value["mail"])
                tables.append(pa.ipc.open_stream(file.read_range(*block)).read_all())
        return pa.concat_tables(tables) if tables else None

    def of_shard(self, shard: int) -> pa.Table | None:
        records = self.read(shard // self.width)
        return records and (records.filter(records["to"].to_numpy() == shard) or None)


def deliver(job: Job, name: str, senders: Phase, shards: int, most_bytes: int, workers: int | None) -> Inbox:
    """Relays what was sent until a range is one shard or has at most so many bytes, in few blocks."""
    inbox = Inbox(senders, shards, _first_width(shards), senders.count, FAN_OUT)
    for level in count(1):
        size = inbox.senders.totals.get("sent", 0) / inbox.ranges
        batch = int(np.clip(RELAY_BYTES * inbox.group // max(size, 1), 1, RELAY_BLOCKS))
        width = inbox.width if inbox.width == 1 or size <= most_bytes else inbox.width // FAN_OUT
        if not size or (width == inbox.width and (inbox.group <= FAN_OUT or batch == 1)):
            break
        group = -(-inbox.group // batch)
        relay = partial(_relay, inbox, batch, width, f"{WORK}/{name.replace(' ', '-')}/relay-{level}")
        relayed = job.spread(f"routing {name} {level}", relay, inbox.ranges * group, workers)
        inbox = Inbox(relayed, shards, width, group, inbox.width // width)
    return inbox


def _relay(inbox: Inbox, batch: int, width: int, name: str, task: int, output: Folder) -> dict[str, Any]:
    number, part = divmod(task, -(-inbox.group // batch))
    records = inbox.read(number, slice(part * batch, (part + 1) * batch))
    return _write(records, width, output, f"{name}-{task}") if records else {}
