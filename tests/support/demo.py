"""Checks finished demos: `python -m tests.support.demo STORE…`."""

import sys

import pyarrow.parquet as pq
import xxhash

from orchestrator.steps.step import StoredRun

CORPUS = "da0ecf39a8a9e7d2"
"""A hash of the demo's documents, which are the same on every machine."""


def hash_of(corpus):
    texts = (text for file in corpus.files_under("documents/") for text in pq.read_table(file.url)["text"].to_pylist())
    return xxhash.xxh3_64_hexdigest("\0".join(texts).encode())


def check(store):
    run = StoredRun.open(f"{store}/runs/quickstart")
    results = {name: run.result(name) for name in run.lock.steps}
    train = results["train"].summary
    assert hash_of(results["corpus"]) == CORPUS
    assert (train["workers"], train["zero_stage"]) == (2, 2)
    assert train["validation_loss"] < train["unigram_loss"] - 1, train
    assert results["export"].summary["checked"] == "logits"
    assert results["report"].summary["examples"]
    print(f"{store}: validation loss {train['validation_loss']:.2f}, unigram loss {train['unigram_loss']:.2f}")


if __name__ == "__main__":
    for store in sys.argv[1:]:
        check(store)
