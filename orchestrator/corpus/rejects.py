"""Counts what is dropped, and keeps a sample for each reason in `rejects/<reason>.jsonl`."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

from xxhash import xxh3_64_intdigest

from orchestrator.config.corpus import Filter
from orchestrator.corpus.document import Document
from orchestrator.corpus.filters import Check
from orchestrator.steps.job import WORK, Done, Job
from orchestrator.store.folder import Folder, StoredFile

SAMPLE_SIZE = 20
SHOWN_CHARACTERS = 2000


class RejectLog:
    """What one task dropped and edited."""

    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()
        self.edited: Counter[str] = Counter()
        self._samples: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def edit(self, name: str, before: str, after: str) -> None:
        self.edited[name] += 1

    def drop(self, document: Document, check: Check) -> None:
        self.dropped[check.rule] += 1
        sample = self._samples[check.rule]
        sample.append(
            {
                "id": document.id,
                "source": document.source,
                "url": document.url,
                "value": check.value[:SHOWN_CHARACTERS] if isinstance(check.value, str) else check.value,
                "threshold": check.threshold,
                "text": document.text[:SHOWN_CHARACTERS],
            }
        )
        if len(sample) > 4 * SAMPLE_SIZE:
            sample[:] = _draw(sample)

    def report(self, output: Folder, name: str) -> dict[str, Any]:
        """The part of the task's value that `write_samples` and the statistics read."""
        file = f"{WORK}/rejects/{name}.json"
        if self.dropped:
            output.write(file, json.dumps({reason: _draw(found) for reason, found in self._samples.items()}).encode())
        return {"dropped": self.dropped, "edited": self.edited, "rejects": file}


def write_samples(job: Job, tasks: Sequence[Done], filters: Sequence[Filter]) -> None:
    holders = defaultdict(list)
    for task in tasks:
        for reason in task.value["dropped"]:
            holders[reason].append(task.files[task.value["rejects"]])
    # A few shards from all over the corpus are enough to draw from.
    chosen = {reason: files[:: max(len(files) // SAMPLE_SIZE, 1)] for reason, files in holders.items()}
    if chosen:
        job.call("sampling rejects", partial(_merge, filters), chosen)


def _merge(filters: Sequence[Filter], chosen: dict[str, list[StoredFile]], output: Folder) -> None:
    samples: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for file in dict.fromkeys(file for files in chosen.values() for file in files):
        for reason, found in json.loads(file.read()).items():
            samples[reason] = _draw(samples[reason] + found)
    for reason, sample in samples.items():
        for reject, key, filter in product(sample, ("text", "value"), filters):
            if isinstance(reject[key], str):
                reject[key] = filter.redact(reject[key])
        lines = (json.dumps(reject, ensure_ascii=False) + "\n" for reject in sample)
        output.write(f"rejects/{reason}.jsonl", "".join(lines).encode())


def _draw(rejects: list[dict[str, Any]]) -> list[dict[str, Any]]:
    # Not by the id alone, which many documents may share.
    return sorted(rejects, key=lambda reject: xxh3_64_intdigest((reject["id"] + reject["text"]).encode()))[:SAMPLE_SIZE]
