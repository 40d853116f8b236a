from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from orchestrator.corpus import exchange
from orchestrator.steps.job import Job
from orchestrator.steps.step import Step
from orchestrator.store.folder import Folder, StoredFile
from tests.support.jobs import InProcess


def to_everyone(shards, sender, output):
    return exchange.send(pa.table({"sender": [sender] * shards}), np.arange(shards), shards, output, str(sender))


def to_one(shards, sender, output):
    return exchange.send(pa.table({"sender": [sender]}), np.array([1]), shards, output, str(sender))


def deliver(folder, function, shards, most_bytes=0):
    job = Job(None, Step("corpus", "corpus", "corpus", 1, {}, ""), Folder(str(folder)), {}, [], InProcess())
    return exchange.deliver(
        job, "mail", job.spread("sending", partial(function, shards), shards), shards, most_bytes, None
    )


@pytest.mark.parametrize("most_bytes", [0, 5000, 1 << 20])
@pytest.mark.parametrize("shards", [1, 4, 5, 17, 70])
def test_every_record_arrives_once_in_far_fewer_reads_than_pairs(tmp_path, monkeypatch, shards, most_bytes):
    monkeypatch.setattr(exchange, "FAN_OUT", 4)
    monkeypatch.setattr(exchange, "RELAY_BLOCKS", 16)
    reads, read_range = [], StoredFile.read_range
    monkeypatch.setattr(StoredFile, "read_range", lambda *arguments: reads.append(1) or read_range(*arguments))
    inbox = deliver(tmp_path, to_everyone, shards, most_bytes)
    for shard in range(shards):
        assert sorted(inbox.of_shard(shard)["sender"].to_pylist()) == list(range(shards))
    assert len(reads) <= 10 * shards


def test_many_small_blocks_for_one_shard_are_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "RELAY_BLOCKS", 3)
    monkeypatch.setattr(exchange, "FAN_OUT", 3)
    inbox = deliver(tmp_path, to_one, 30)
    assert inbox.group <= 3 and inbox.of_shard(0) is None
    assert sorted(inbox.of_shard(1)["sender"].to_pylist()) == list(range(30))
