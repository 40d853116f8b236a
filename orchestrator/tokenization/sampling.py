"""Draws the text that a tokenizer learns from, and the text that it is measured on."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from orchestrator.steps.job import WORK, Job
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.tokenization.documents import read_documents

# SentencePiece passes over long lines in silence, so they are cut, before a space where there is one.
_LINE = re.compile(r"[^\n]{1,1000}(?= |\n|\Z)|[^\n]{1,1000}")
_PROBE_CHARACTERS, _PROBE_DOCUMENT_CHARACTERS = 200_000, 2000


@dataclass(frozen=True)
class Sample:
    texts: list[StoredFile]
    probes: list[StoredFile]
    """JSON: the beginnings of some documents, by language."""


def draw_sample(job: Job, size: int, exponent: float = 1) -> Sample:
    """About `size` bytes of lines, or as many as the corpus has."""
    corpus = job.needs["corpus"]
    shards = corpus.summary["shards"]
    sizes = [shard["bytes"] for shard in shards]
    tasks = [(index, corpus.files[shard["name"]]) for index, shard in enumerate(shards)]
    by_language: Counter[str] = Counter()
    if exponent != 1:
        for task in job.map("weighing languages", _weigh, tasks, sizes=sizes, unit="bytes"):
            by_language.update(task.value)
    drawing = _Drawing(
        min(size / sum(sizes), 1),
        language_weights(by_language, exponent),
        _PROBE_CHARACTERS // len(shards),
        job.config.data_seed,
    )
    done = job.map("sampling", drawing, tasks, sizes=sizes, unit="bytes")
    files = [file for task in done for file in task.files.values()]
    return Sample(*([file for file in files if file.url.endswith(ending)] for ending in (".txt", ".json")))


def language_weights(sizes: Mapping[str, int], exponent: float) -> dict[str, float]:
    """What each language's text is multiplied by, so that its share is p^exponent / Σ p^exponent."""
    total, damped = sum(sizes.values()), sum(size**exponent for size in sizes.values() if size)
    return {language: size**exponent / damped * total / size for language, size in sizes.items() if size}


def _weigh(task: tuple[int, StoredFile], output: Folder) -> dict[str, int]:
    documents = read_documents(task[1], "text", "language")
    sizes: Counter[str] = Counter()
    for text, language in zip(documents["text"], documents["language"], strict=True):
        sizes[language] += len(text.encode())
    return sizes


@dataclass(frozen=True)
class _Drawing:
    share: float
    weights: dict[str, float]
    probe_characters: int
    seed: int

    def __call__(self, task: tuple[int, StoredFile], output: Folder) -> None:
        index, shard = task
        documents = read_documents(shard, "text", "language")
        texts, languages = documents["text"], documents["language"]
        random = np.random.default_rng([self.seed, index])
        lines = [_LINE.findall(text) for text in texts]
        wanted = np.repeat([self.share * self.weights.get(name, 1) for name in languages], list(map(len, lines)))
        copies = np.ceil(wanted - random.random(len(wanted))).astype(int)
        flat = [line for document in lines for line in document]
        chosen = np.repeat(np.arange(len(flat)), copies)
        if copies.max(initial=0) > 1:  # A long stretch that recurs takes SentencePiece quadratic time.
            random.shuffle(chosen)
        output.write(f"{WORK}/sample/{index}.txt", "\n".join(flat[line] for line in chosen).encode())

        probe: dict[str, list[str]] = defaultdict(list)
        taken: Counter[str] = Counter()
        for row in random.permutation(len(texts)):
            if taken[languages[row]] <= self.probe_characters:
                probe[languages[row]].append(texts[row][:_PROBE_DOCUMENT_CHARACTERS])
                taken[languages[row]] += len(probe[languages[row]][-1])
        output.write_json(f"{WORK}/sample/{index}.json", probe)
