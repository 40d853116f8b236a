"""The `knowledge` step: the graph, with every name of its entities in one tokenizer's ids."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from orchestrator.corpus.inputs import Input
from orchestrator.errors import InputError
from orchestrator.knowledge import graph
from orchestrator.knowledge.bundle import FILE, Knowledge
from orchestrator.knowledge.mentions import LONGEST_NAME, Mentions, hash_of
from orchestrator.knowledge.reading import count_anchors, read_aliases
from orchestrator.knowledge.steps import inputs_of
from orchestrator.steps.job import WORK, Job
from orchestrator.steps.step import Result
from orchestrator.store.cache import view_tensors
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.tokenization.encoder import open_encoder
from orchestrator.tokenization.text import Vocabulary

_NAMES_AT_ONCE = 10_000


def build(job: Job) -> dict[str, Any]:
    dumps = inputs_of(job.inputs, "anchors")
    counted = job.map("reading links", _count, list(enumerate(dumps))) if dumps else []
    anchors = [file for task in counted for file in task.files.values()]
    join = partial(_join, job.needs["graph"], job.needs["tokenizer"], job.step.settings["inflected"], anchors)
    return job.needs["graph"].summary | job.call("spelling names", join, inputs_of(job.inputs, "aliases")).value


def _count(task: tuple[int, Input], output: Folder) -> None:
    output.write_json(f"{WORK}/anchors/{task[0]}.json", list(count_anchors(task[1]).items()))


def _join(
    learnt: Result, tokenizer: Result, inflected: bool, anchors: list[StoredFile], tables: list[Input], output: Folder
) -> dict[str, int]:
    names, vocabulary = json.loads(learnt.files[graph.NAMES].read()), Vocabulary(**tokenizer.summary["vocabulary"])
    cut, entity_of = open_encoder(tokenizer.files, vocabulary), dict[int, int]()
    encoder, special = Tokenizer.from_buffer(tokenizer.files["tokenizer.json"].read()), set(vocabulary.special)
    encoder.no_padding()
    # Spellings that this tokenizer cannot tell apart would only take time.
    is_cased, sees_spaces = (cut("a").ids.tolist() != cut(other).ids.tolist() for other in ("A", " a"))
    spellings = (
        (space + name, entity)
        for name, entity in _spellings(_entities_by_name(names["entities"], tables, anchors), is_cased, inflected)
        for space in ("", " ")[: 1 + sees_spaces]
    )
    while batch := list(itertools.islice(spellings, _NAMES_AT_ONCE)):
        encoded = encoder.encode_batch_fast([name for name, _ in batch], add_special_tokens=False)
        for (_, entity), pieces in zip(batch, (name.ids for name in encoded), strict=True):
            if 0 < len(pieces) <= LONGEST_NAME and special.isdisjoint(pieces):
                entity_of.setdefault(hash_of(pieces), entity)
    if not entity_of:
        raise InputError("names none of the entities in knowledge.triples", "knowledge.aliases")
    hashes = sorted(entity_of)
    mentions = Mentions(
        np.array(hashes, np.uint64),
        np.array([entity_of[value] for value in hashes]),
        cut.continues_word if cut.continues_word.any() else _unspaced(cut.pieces),
        np.isin(np.arange(vocabulary.size), vocabulary.special),
    )
    tensors = view_tensors(learnt.files[graph.TENSORS].read())
    bundle = Knowledge(tensors["triples"], tensors["entities"], tensors["relations"], mentions, names, vocabulary.sep)
    output.write(FILE, bundle.to_bytes())
    return {"named_entities": len(set(entity_of.values()))}


def _entities_by_name(entities: list[str], tables: list[Input], anchors: list[StoredFile]) -> dict[str, int]:
    """A name that several entities have goes to the first that a table gives, or else to the most linked one."""
    numbers, named = {entity: number for number, entity in enumerate(entities)}, dict[str, int]()
    own = ((entity.replace("_", " "), entity) for entity in entities)
    for name, entity in (row for table in tables for row in read_aliases(table)) if tables else own:
        if entity in numbers:
            named.setdefault(name, numbers[entity])
    by_title, links = {name.casefold(): entity for name, entity in reversed(named.items())}, Counter[tuple[str, str]]()
    for file in anchors:
        links.update({(text, title): count for (text, title), count in json.loads(file.read())})
    for (text, title), _ in links.most_common():
        if (linked := by_title.get(title.replace("_", " ").strip().casefold())) is not None:
            named.setdefault(text, linked)
    return named


def _spellings(named: Mapping[str, int], cased: bool, inflected: bool) -> Iterator[tuple[str, int]]:
    """The names as they are come first, so that they win over a form of another name."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    kept = {name: entity for name, entity in named.items() if len(name) > 1 and name.lower() not in ENGLISH_STOP_WORDS}
    yield from kept.items()
    for name, entity in kept.items():
        forms = {name.title(), name[0].upper() + name[1:]} if cased else set()
        if inflected:  # English endings, in place of a lemmatiser. A form that is no word never matches.
            first, space, rest = name.partition(" ")
            stem = first.removesuffix("e")
            forms |= {
                f"{name}s",
                f"{name}es",
                *(f"{form}{space}{rest}" for form in (f"{first}s", f"{stem}ed", f"{stem}ing")),
            }
        yield from ((form, entity) for form in sorted(forms - {name}))


def _unspaced(pieces: list[str]) -> np.ndarray:
    """Where pieces carry the space before a word, one that starts with a letter goes on with a word."""
    marks_ends = any(piece.endswith("</w>") for piece in pieces)
    return np.array([piece[:1].isalnum() and piece[0] != "Ġ" and not marks_ends for piece in pieces])
