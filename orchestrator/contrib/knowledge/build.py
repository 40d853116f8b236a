"""Builds a graph: reads its files, learns its TransE vectors, and spells its names in one tokenizer's ids."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer

from orchestrator.contrib.knowledge.graph import FILE, LONGEST_NAME, KnowledgeGraph, Mentions, hash_of
from orchestrator.plugins import (
    FORMATS,
    WORK,
    Damage,
    Drop,
    Folder,
    Input,
    InputError,
    InputFile,
    Job,
    KnowledgeConfig,
    Options,
    Result,
    StoredFile,
    Vocabulary,
    find_layout,
    open_content,
    open_encoder,
    opened,
    read_rows,
    read_text,
    records_of,
    view_tensors,
)

_LINK = re.compile(r"\[\[([^\[\]|#:]+)(?:#[^\[\]|]*)?\|([^\[\]|]+)\]\]")
_LINE_END = re.compile(r"\r\n?|\n")
_NAMINGS = (("head", "relation", "tail"), ("subject", "predicate", "object"), ("name", "entity"), ("alias", "entity"))


def read_triples(given: Input) -> Iterator[tuple[str, ...]]:
    return _rows(given, read_text(given), ("head", "relation", "tail"))


def read_aliases(given: Input) -> Iterator[tuple[str, ...]]:
    text = read_text(given)
    if not re.match(r'\s*\{\s*"', text):
        yield from _rows(given, text, ("name", "entity"))
        return
    try:
        examples = [example for relation in json.loads(text).values() for example in relation]
        yield from [(str(example[end][0]), str(example[end][1])) for example in examples for end in "ht"]
    except json.JSONDecodeError as error:
        raise given.error(f"line {error.lineno}: it is not valid JSON: {error.msg}") from None
    except (KeyError, TypeError, IndexError):
        raise given.error("it is JSON, but not FewRel's, in which each example has an `h` and a `t`") from None


def count_anchors(given: Input) -> Counter[tuple[str, str]]:
    """How often each text links to each title. A link whose text is its title says nothing new, and is left out."""
    with opened(given) as stream:
        format, content = open_content(stream, Options())
        if format is not FORMATS["wikipedia"]:
            raise given.error("it is no MediaWiki XML dump")
        pages = (page.body.decode() for page in records_of(format, content) if not isinstance(page, Drop))
        return Counter((text.strip(), title) for page in pages for title, text in _LINK.findall(page))


def _rows(given: Input, text: str, columns: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    namings = [names for names in _NAMINGS if len(names) == len(columns)]

    def places_in(cells: list[str]) -> list[int]:
        folded = [cell.casefold() for cell in cells]
        return next(([folded.index(name) for name in names] for names in namings if set(names) <= set(folded)), [])

    lines = _LINE_END.split(text.removesuffix("\x1a"))
    if (layout := find_layout(lines, lambda cells: len(places_in(cells)), len(columns))) is None:
        return
    margin = layout.margin(len(columns))
    places = places_in(layout.first) or list(range(margin, margin + len(columns)))
    width = len(layout.first) if layout.is_known else places[-1] + 1
    for number, row in read_rows(lines, layout):
        if isinstance(row, Damage):
            raise given.error(f"line {number}: {row.cause}")
        cells = [cell.strip() for cell in row]
        if len(cells) <= max(places) or any(cells[width:]) or not all(cells[place] for place in places):
            raise given.error(f"line {number}: it should be {', '.join(columns)}, not {lines[number - 1]!r:.80}")
        if number > layout.line or not layout.is_known:
            yield tuple(cells[place] for place in places)


def inputs_of(files: list[InputFile], name: str) -> list[Input]:
    return [Input(file, f"knowledge.{name}") for file in files if file.digest.split()[0] == name]


TENSORS, NAMES = "graph.safetensors", "names.json"

_BATCH, _MARGIN, _RATE = 2048, 0.5, 0.1


def build_graph(job: Job) -> dict[str, Any]:
    learn = partial(_learn, job.config.knowledge or KnowledgeConfig(), job.config.data_seed)
    return job.call("learning the graph's vectors", learn, inputs_of(job.inputs, "triples")).value


def _learn(settings: KnowledgeConfig, seed: int, files: list[Input], output: Folder) -> dict[str, Any]:
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}
    numbers = (
        table.setdefault(name, len(table))
        for given in files
        for triple in read_triples(given)
        for name, table in zip(triple, (entities, relations, entities), strict=True)
    )
    triples = np.unique(np.fromiter(numbers, np.int64).reshape(-1, 3), axis=0)
    if not len(triples):
        raise InputError("holds no triple", "knowledge.triples")
    if settings.shuffle:
        triples[:, 2] = np.random.default_rng(seed).permutation(triples[:, 2])
    vectors = transe(triples, len(entities), len(relations), settings, seed)
    output.write(TENSORS, safetensors.numpy.save({"triples": triples, "entities": vectors[0], "relations": vectors[1]}))
    output.write_json(NAMES, {"entities": list(entities), "relations": list(relations)})
    return {"triples": len(triples), "entities": len(entities), "relations": len(relations)}


def transe(
    triples: np.ndarray, entities: int, relations: int, settings: KnowledgeConfig, seed: int
) -> list[np.ndarray]:
    """TransE (Bordes et al. 2013): h + r ≈ t, by a margin over a random head or tail. Entities have length 1."""
    import torch
    from torch.nn import functional

    generator = torch.Generator().manual_seed(seed)
    tables = [
        functional.normalize(torch.randn(count, settings.dimensions, generator=generator)).requires_grad_()
        for count in (entities, relations)
    ]
    optimizer, known = torch.optim.Adagrad(tables, lr=_RATE), torch.from_numpy(triples)
    for _ in range(settings.epochs):
        for batch in known[torch.randperm(len(known), generator=generator)].split(_BATCH):
            others = torch.randint(entities, (len(batch),), generator=generator)
            ends = functional.embedding(torch.stack([batch[:, 0], batch[:, 2], others]), tables[0], sparse=True)
            head, tail, other = functional.normalize(ends, dim=-1)
            relation = functional.embedding(batch[:, 1], tables[1], sparse=True)
            is_head = torch.rand(len(batch), 1, generator=generator) < 0.5
            wrong = torch.where(is_head, other + relation - tail, head + relation - other)
            optimizer.zero_grad()
            (_MARGIN + (head + relation - tail).norm(dim=1) - wrong.norm(dim=1)).relu().sum().backward()
            with torch.sparse.check_sparse_tensor_invariants(False):
                optimizer.step()
    return [functional.normalize(tables[0]).detach().numpy(), tables[1].detach().numpy()]


_NAMES_AT_ONCE = 10_000


def build_names(job: Job) -> dict[str, Any]:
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
    names, vocabulary = json.loads(learnt.files[NAMES].read()), Vocabulary(**tokenizer.summary["vocabulary"])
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
    tensors = view_tensors(learnt.files[TENSORS].read())
    bundle = KnowledgeGraph(
        tensors["triples"], tensors["entities"], tensors["relations"], mentions, names, vocabulary.sep
    )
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
