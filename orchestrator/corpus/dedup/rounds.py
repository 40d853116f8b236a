"""Runs each kind of deduplication as a round: shards send keys, judges compare them, and shards remove what must go."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from orchestrator.config.corpus import CorpusConfig
from orchestrator.corpus.context import Context
from orchestrator.corpus.dedup import contamination, methods
from orchestrator.corpus.dedup.methods import Method
from orchestrator.corpus.dedup.survivors import name_survivors
from orchestrator.corpus.exchange import deliver
from orchestrator.corpus.passes import Handover, Judging, Recalling, Removing
from orchestrator.corpus.pieces import Piece
from orchestrator.steps.job import Done, Job
from orchestrator.store.folder import StoredFile

METHODS: dict[str, type[Method]] = {
    "url": methods.Url,
    "exact": methods.Exact,
    "minhash": methods.MinHash,
    "line": methods.Lines,
    "paragraph": methods.Paragraphs,
    "span": methods.Spans,
}


def methods_of(corpus: CorpusConfig, context: Context) -> list[Method]:
    methods = [METHODS[entry.name](entry.name, entry.settings, context) for entry in corpus.dedup]
    if corpus.decontaminate:
        methods.append(contamination.Contamination("contamination", corpus.decontaminate, context))
    return methods


@dataclass
class Rounds:
    job: Job
    corpus: CorpusConfig
    methods: list[Method]
    earlier: list[Piece]
    """The shards of earlier corpora. They have the lowest numbers, so their text always survives."""
    shards: int
    fields: list[str]
    history: list[Done] = field(default_factory=list)
    _ledgers: dict[int, list[StoredFile]] = field(default_factory=lambda: defaultdict(list))

    def handover(self, number: int) -> Handover:
        """For the pass that ends round `number`. Filtering is round 0."""
        following = self.methods[number] if number < len(self.methods) else None
        return Handover(number, self.shards, following, not (following or self.corpus.shuffle_lines), self.fields)

    def run(self, filtered: dict[int, Done]) -> dict[int, Done]:
        """Returns the last pass of each shard that still has documents."""
        current = self._note(filtered)
        for number, method in enumerate(self.methods, 1):
            current = self._note(self._round(number, method, current)) if current else {}
        if current:
            corpora = [piece.origin for piece in self.earlier] + [None] * (self.shards - len(self.earlier))
            ledgers = [self._ledgers[shard] for shard in range(self.shards)]
            name_survivors(self.job, self.history, ledgers, corpora, self.corpus.workers)
        return current

    def _round(self, number: int, method: Method, current: dict[int, Done]) -> dict[int, Done]:
        job, workers = self.job, self.corpus.workers
        repeated = sum(other.name == method.name for other in self.methods) > 1
        label = f"{method.name} {number}" if repeated else method.name
        senders = list(current.values())
        if self.earlier and method.finds_copies:
            recalling = Recalling(self.handover(number - 1))
            recalled = job.map(
                f"hashing earlier corpora for {label}", recalling, list(enumerate(self.earlier)), workers=workers
            )
            self._ledgers |= {shard: [task.files[task.value["ledger"]]] for shard, task in enumerate(recalled)}
            senders += recalled
        keys = deliver(job, f"{label} keys", senders, "keys", workers)
        judging = Judging(method, number, self.shards, len(self.earlier))
        judged = job.map(f"comparing {label} keys", judging, list(keys.items()), workers=workers) if keys else []
        found = deliver(job, f"{label} matches", [*current.values(), *judged], "verdicts", workers)
        tasks = [(shard, task.files[task.value["file"]], found.get(shard, [])) for shard, task in current.items()]
        done = job.map(f"removing {label} matches", Removing(method, self.handover(number)), tasks, workers=workers)
        for shard, task in zip(current, done, strict=True):
            self._ledgers[shard].append(task.files[task.value["ledger"]])
        return dict(zip(current, done, strict=True))

    def _note(self, passes: dict[int, Done]) -> dict[int, Done]:
        self.history += passes.values()
        return {shard: task for shard, task in passes.items() if task.value["documents"]}
