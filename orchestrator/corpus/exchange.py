"""Moves records between shards through the store, as a shuffle does.

A task writes all that it sends as one file of at most `FAN_OUT` blocks, each for a range of shards. While a range
holds several shards, a round of relay tasks splits it further. So n shards take about n * FAN_OUT reads in each of
log(n) / log(FAN_OUT) rounds, never n * n, and no task holds much more than its own share.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from orchestrator.steps.job import WORK, Done, Job
from orchestrator.store.folder import Folder, StoredFile, checksum

FAN_OUT = 16
RELAY_BYTES = 32 << 20
RELAY_BLOCKS = 256


class ShuffleBlock(NamedTuple):
    file: StoredFile
    start: int
    stop: int
    checksum: str


def send(records: pa.Table, to: np.ndarray, shards: range, output: Folder, name: str) -> dict[str, Any]:
    """Addresses each record to a shard. The task returns the result, and the driver hands that to `deliver`."""
    records = records.append_column("to", pa.array(to, pa.uint32()))
    width = -(-len(shards) // FAN_OUT)
    parts = ((to.astype(np.int64) - shards.start) // width).astype(np.uint8)
    order = np.argsort(parts, kind="stable")
    edges = np.searchsorted(parts[order], np.arange(FAN_OUT + 1))
    data, blocks = bytearray(), []
    for part, (begin, end) in enumerate(pairwise(edges)):
        if end > begin:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, records.schema) as stream:
                stream.write_table(records.take(order[begin:end]))
            content, first = memoryview(sink.getvalue()), shards.start + part * width
            last = min(first + width, shards.stop)
            blocks.append([first, last, len(data), len(data) + len(content), checksum(content)])
            data += content
    if blocks:
        output.write(f"{WORK}/{name}", bytes(data))
    return {"file": f"{WORK}/{name}", "parcels": blocks}


def receive(blocks: Sequence[ShuffleBlock]) -> pa.Table:
    """The records in one or more blocks, with the column `to`."""
    contents = (file.read_range(start, stop, expected) for file, start, stop, expected in blocks)
    return pa.concat_tables(pa.ipc.open_stream(content).read_all() for content in contents)


def deliver(
    job: Job, name: str, senders: Iterable[Done], key: str, workers: int | None
) -> dict[int, list[ShuffleBlock]]:
    """The blocks for each shard that has any. A sender's value holds what `send` returned under `key`."""
    arrived: dict[int, list[ShuffleBlock]] = defaultdict(list)
    for level in count(1):
        relays: list[tuple[str, range, list[ShuffleBlock]]] = []
        for shards, blocks in _by_range(senders, key).items():
            batches = list(_batches(blocks))
            # Too many blocks for one shard are merged, for as long as that makes them fewer.
            if len(shards) == 1 and (len(blocks) <= RELAY_BLOCKS or len(batches) == len(blocks)):
                arrived[shards.start] += blocks
            else:
                for batch in batches:
                    relays.append((f"{name.replace(' ', '-')}/relay-{level}-{len(relays)}", shards, batch))
        if not relays:
            break
        senders, key = job.map(f"routing {name} {level}", _relay, relays, workers=workers), "relayed"
    return dict(sorted(arrived.items()))


def _by_range(senders: Iterable[Done], key: str) -> dict[range, list[ShuffleBlock]]:
    grouped = defaultdict(list)
    for sender in senders:
        if sent := sender.value.get(key):
            for first, last, *place in sent["parcels"]:
                grouped[range(first, last)].append(ShuffleBlock(sender.files[sent["file"]], *place))
    return grouped


def _batches(blocks: list[ShuffleBlock]) -> Iterator[list[ShuffleBlock]]:
    batch: list[ShuffleBlock] = []
    size = 0
    for block in blocks:
        if batch and (size + block.stop - block.start > RELAY_BYTES or len(batch) == RELAY_BLOCKS):
            yield batch
            batch, size = [], 0
        batch.append(block)
        size += block.stop - block.start
    yield batch


def _relay(task: tuple[str, range, list[ShuffleBlock]], output: Folder) -> dict[str, Any]:
    name, shards, blocks = task
    records = receive(blocks)
    return {"relayed": send(records.drop_columns("to"), records["to"].to_numpy(), shards, output, name)}
