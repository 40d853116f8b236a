"""The `graph` step: numbers the triples, and learns TransE's vectors (Bordes et al. 2013), in which h + r ≈ t."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import safetensors.numpy

from orchestrator.config.knowledge import KnowledgeConfig
from orchestrator.corpus.inputs import Input
from orchestrator.errors import InputError
from orchestrator.knowledge.reading import read_triples
from orchestrator.knowledge.steps import inputs_of, settings_of
from orchestrator.steps.job import Job
from orchestrator.store.folder import Folder

TENSORS, NAMES = "graph.safetensors", "names.json"

_BATCH, _MARGIN, _RATE = 2048, 0.5, 0.1


def build(job: Job) -> dict[str, Any]:
    learn = partial(_learn, settings_of(job.config), job.config.data_seed)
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
    """A triple must be nearer, by a margin, than the same with a random head or tail. Entities have length 1."""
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
