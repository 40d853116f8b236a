"""Queries and documents that need no labels: a title and its text, or a sentence and the passage that it is from."""

from __future__ import annotations

import bisect
import itertools
import json
import random
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError
from orchestrator.evaluation.queries import beir_files
from orchestrator.steps.job import WORK, Job
from orchestrator.steps.step import Step
from orchestrator.store.folder import Folder, StoredFile

if TYPE_CHECKING:
    from orchestrator.corpus.document import ShardSlice

KIND = "pairs"
TITLE = "title"

# In bytes, since a script whose characters say more also takes more for each.
_PASSAGE_BYTES, _SHORTEST_QUERY_BYTES = 500, 20
_LONGEST_SENTENCE = 250
_FEWEST_SLICES = 64
_KEPT_SHARE = 0.5
"""Of training's passages, those that keep the query's sentence. Real queries share words with their documents too."""
_MOST_TEST_SHARE = 0.2


def pairs_step(name: str, key: str, counts: Mapping[str, int], seed: int, corpus: Step) -> Step:
    """Its result has a BEIR folder for `train`, for `test` or for both, with up to so many pairs."""
    return Step(
        name=f"evaluate.{KIND}.{name}",
        stage="evaluate",
        kind=KIND,
        version=1,
        settings={"evaluate.tasks.*.corpus_pairs": dict(counts), "data_seed": seed},
        build="orchestrator.evaluation.corpus_pairs:build",
        needs=(corpus,),
        argument=dict(counts),
        config_key=key,
    )


@dataclass(frozen=True)
class Pair:
    document: str
    """Tells which pairs are from the same one."""
    query: str
    passage: str
    rest: str
    """The passage without the query."""


def pairs_in(document: str, text: str, title: str | None, chance: random.Random) -> Iterator[Pair]:
    """One for each passage."""
    for number, sentences in enumerate(_passages(text)):
        passage = " ".join(sentences)
        if number == 0 and title and title.strip() not in ("", passage):
            yield Pair(document, title.strip(), passage, passage.removeprefix(title.strip()).strip())
            continue
        if len(sentences) == 1:  # As in a tweet, or a script that marks no sentences.
            sentences = textwrap.wrap(passage, len(passage) * 2 // 3 + 1)
        fit = [at for at, sentence in enumerate(sentences) if len(sentence.encode()) >= _SHORTEST_QUERY_BYTES]
        if fit and len(sentences) > 1:
            at = chance.choice(fit)
            yield Pair(document, sentences[at], passage, " ".join(sentences[:at] + sentences[at + 1 :]))


def _passages(text: str) -> Iterator[list[str]]:
    from orchestrator.corpus.words import sentence_starts  # It imports numba.

    line, sentences, size = " ".join(text.split()), list[str](), 0
    for start, end in itertools.pairwise([*sentence_starts(line), len(line)]):
        whole = line[start:end].strip()
        for sentence in textwrap.wrap(whole, _LONGEST_SENTENCE) if len(whole) > _LONGEST_SENTENCE else [whole]:
            sentences.append(sentence)
            if (size := size + len(sentence.encode())) >= _PASSAGE_BYTES:
                yield sentences
                sentences, size = [], 0
    if sentences:
        yield sentences


def build(job: Job) -> dict[str, Any]:
    from orchestrator.corpus.document import slices_of

    counts, seed = job.step.argument, job.config.data_seed
    parts, wanted = list(slices_of(job.needs["corpus"], 0)), sum(counts.values())
    random.Random(seed).shuffle(parts)
    enough = bisect.bisect(list(itertools.accumulate(part.size for part in parts)), 4 * _PASSAGE_BYTES * wanted)
    parts = parts[: max(enough + 1, _FEWEST_SLICES)]
    total = sum(part.size for part in parts)
    # More than their share, since some slices give fewer.
    tasks = [(number, part, 2 * wanted * part.size // total + 1) for number, part in enumerate(parts)]
    files = [file for done in job.map("making pairs", partial(_sample, seed), tasks) for file in done.files.values()]
    made = job.call("splitting pairs", partial(_split, seed, counts), files).value
    if min(made.values()) < 2:
        raise InputError("the corpus has too little text to make pairs from", job.step.config_key)
    if made.get("train", 0) < counts.get("train", 0):
        job.progress.note(f"evaluate: the corpus gives {made['train']:,} of the {counts['train']:,} pairs asked for")
    return made


def _sample(seed: int, task: tuple[int, ShardSlice, int], output: Folder) -> None:
    number, part, count = task
    table, chance = part.read(), random.Random(f"{seed} {number}")
    titles = table[TITLE].to_pylist() if TITLE in table.column_names else itertools.repeat(None)
    documents = enumerate(zip(table["text"].to_pylist(), titles, strict=False))
    pairs = [pair for row, (text, title) in documents for pair in pairs_in(f"{number} {row}", text, title, chance)]
    chosen = chance.sample(pairs, min(count, len(pairs)))
    output.write(f"{WORK}/pairs/{number}.json", json.dumps([vars(pair) for pair in chosen]).encode())


def _split(seed: int, counts: Mapping[str, int], files: list[StoredFile], output: Folder) -> dict[str, int]:
    chance = random.Random(seed)
    pairs = list({one["query"]: Pair(**one) for file in files for one in json.loads(file.read())}.values())
    chance.shuffle(pairs)
    held = min(counts.get("test", 0), int(len(pairs) * _MOST_TEST_SHARE) if "train" in counts else len(pairs))
    # The test takes whole documents, so that training sees at most one of them.
    rank = {document: chance.random() for document in dict.fromkeys(pair.document for pair in pairs)}
    pairs.sort(key=lambda pair: rank[pair.document] if "train" in counts else 0)
    train = chance.sample(pairs[held:], min(counts.get("train", 0), len(pairs) - held))
    splits = {
        "test": [(pair.query, pair.rest) for pair in pairs[:held]],
        "train": [(pair.query, pair.passage if chance.random() < _KEPT_SHARE else pair.rest) for pair in train],
    }
    for split in counts:
        for name, content in beir_files(splits[split], split):
            output.write(f"{split}/{name}", content)
    return {split: len(splits[split]) for split in counts}
