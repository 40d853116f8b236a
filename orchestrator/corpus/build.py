"""Builds the corpus: one pass that filters, then one round for each kind of deduplication.

Shards follow from the sources alone, and a document's position is its shard and its row. So nothing depends on the
number of workers or on the order in which tasks finish.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from orchestrator.corpus.chain import Chain
from orchestrator.corpus.dedup import documents, minhash, passages
from orchestrator.corpus.dedup.method import Method
from orchestrator.corpus.dedup.survivors import name_survivors
from orchestrator.corpus.exchange import deliver
from orchestrator.corpus.passes import Filtering, Handover, Judging, Piece, Removing
from orchestrator.corpus.rejects import write_samples
from orchestrator.corpus.steps import source_names
from orchestrator.errors import InputError
from orchestrator.steps.job import Done, Job

SHARD_BYTES = 16 << 20
SHARD_DOCUMENTS = 50_000

METHODS: dict[str, type[Method]] = {
    "url": documents.Url,
    "exact": documents.Exact,
    "minhash": minhash.MinHash,
    "line": passages.Lines,
    "paragraph": passages.Paragraphs,
    "span": passages.Spans,
}


def build(job: Job) -> dict[str, Any]:
    corpus = job.config.corpus
    assert corpus
    workers = corpus.workers
    names = source_names(corpus)
    pieces, sources, sizes = [], [], []
    for index, result in enumerate(job.needs.values()):
        for shard in result.summary["shards"]:
            for rows in _split(shard):
                pieces.append(Piece(result.files[shard["name"]], rows, names[index]))
                sources.append(index)
                sizes.append(shard["bytes"] * len(rows) // shard["documents"])
    methods = [METHODS[entry.name](entry.name, entry.settings, job.config.data_seed) for entry in corpus.dedup]
    handovers = [Handover(number, len(pieces), method, not method) for number, method in enumerate([*methods, None])]
    filtering = Filtering(Chain.of(job.config), handovers[0])
    done = job.map("filtering", filtering, list(enumerate(pieces)), workers=workers, sizes=sizes, unit="bytes")
    history = list(done)
    ledgers = defaultdict(list)
    current = {shard: task for shard, task in enumerate(done) if task.value["documents"]}
    for number, method in enumerate(methods, 1):
        label = f"{method.name} {number}"
        keys = deliver(job, f"keys {label}", current.values(), "keys", workers)
        judged = job.map(
            f"comparing {label}", Judging(method, number, len(pieces), 0), list(keys.items()), workers=workers
        )
        found = deliver(job, f"verdicts {label}", [*current.values(), *judged], "verdicts", workers)
        tasks = [(shard, task.files[task.value["file"]], found.get(shard, [])) for shard, task in current.items()]
        done = job.map(f"removing {label}", Removing(method, handovers[number]), tasks, workers=workers)
        history += done
        for shard, task in zip(current, done, strict=True):
            ledgers[shard].append(task.files[task.value["ledger"]])
        current = {shard: task for shard, task in zip(current, done, strict=True) if task.value["documents"]}
    stats = _statistics(job, history, list(current.values()))
    if not current:
        reason, most = Counter(stats["dropped"]).most_common(1)[0]
        raise InputError(
            f"no document is left of {stats['documents_in']}: {reason} dropped most, {most}", "corpus.filters"
        )
    name_survivors(job, history, [ledgers[shard] for shard in range(len(pieces))], [None] * len(pieces), workers)
    write_samples(job, history)
    job.output.write_json("stats.json", stats)
    shards = [
        {
            "name": task.value["file"],
            "documents": task.value["documents"],
            "bytes": task.value["bytes"],
            "source": sources[shard],
        }
        for shard, task in current.items()
    ]
    return stats | {"shards": shards}


def _split(shard: dict[str, Any]) -> Iterator[range]:
    rows = shard["documents"]
    count = min(rows, max(-(-shard["bytes"] // SHARD_BYTES), -(-rows // SHARD_DOCUMENTS)))
    return (range(*edges) for edges in pairwise(rows * index // max(count, 1) for index in range(count + 1)))


def _statistics(job: Job, history: list[Done], final: list[Done]) -> dict[str, Any]:
    dropped: Counter[str] = Counter()
    for counts in (*(result.summary for result in job.needs.values()), *(task.value for task in history)):
        dropped.update(counts["dropped"])
    return {
        "documents_in": sum(result.summary["documents_in"] for result in job.needs.values()),
        "documents_out": sum(task.value["documents"] for task in final),
        "dropped": dict(dropped),
    }
