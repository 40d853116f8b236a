import numpy as np
import pyarrow as pa
import pytest

from orchestrator.corpus import exchange
from orchestrator.steps.job import Job
from orchestrator.steps.step import Step
from orchestrator.store.folder import Folder, StoredFile
from tests.support.jobs import InProcess


def everyone_to_everyone(task, output):
    sender, shards = task
    records = pa.table({"sender": [sender] * shards})
    return {"mail": exchange.send(records, np.arange(shards), range(shards), output, str(sender))}


def everyone_to_one(task, output):
    sender, shards = task
    return {"mail": exchange.send(pa.table({"sender": [sender]}), np.array([1]), range(shards), output, str(sender))}


def deliver(folder, function, shards):
    job = Job(None, Step("corpus", "corpus", "corpus", 1, {}, ""), Folder(str(folder)), {}, [], InProcess())
    senders = job.map("sending", function, [(sender, shards) for sender in range(shards)])
    return exchange.deliver(job, "mail", senders, "mail", None)


@pytest.mark.parametrize("shards", [1, 4, 5, 17, 100])
def test_every_record_arrives_once_in_far_fewer_reads_than_pairs(tmp_path, monkeypatch, shards):
    monkeypatch.setattr(exchange, "FAN_OUT", 4)
    reads, read_range = [], StoredFile.read_range
    monkeypatch.setattr(StoredFile, "read_range", lambda *arguments: reads.append(1) or read_range(*arguments))
    received = deliver(tmp_path, everyone_to_everyone, shards)
    assert list(received) == list(range(shards))
    for shard, blocks in received.items():
        records = exchange.receive(blocks)
        assert sorted(records["sender"].to_pylist()) == list(range(shards))
        assert set(records["to"].to_pylist()) == {shard}
    assert len(reads) <= 8 * shards


def test_many_small_parcels_for_one_shard_are_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "RELAY_BLOCKS", 3)
    (blocks,) = deliver(tmp_path, everyone_to_one, 16).values()
    assert len(blocks) <= 3
    assert sorted(exchange.receive(blocks)["sender"].to_pylist()) == list(range(16))
