"""`orchestrator search`: the documents nearest to a query, in one pass over the vectors that `predict` wrote."""

from __future__ import annotations

import heapq
import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.errors import InputError
from orchestrator.evaluation.models import open_device
from orchestrator.evaluation.stored import StoredModel
from orchestrator.evaluation.tasks.embedding import EmbeddingModel, unit
from orchestrator.store.inputs import open_input

_SAME_MODEL_FROM = 0.999
Hit = dict[str, Any]


def search(stored: StoredModel, vectors: str, query: str, count: int) -> list[Hit]:
    """Each document once, with its best passage."""
    documents = _documents(vectors)
    if (first := next(documents, None)) is None:
        raise InputError(f"{vectors} has no documents")
    _, passages = first
    model = stored.with_pooling(dimension=len(passages[0]["embedding"])).open(open_device())
    assert isinstance(model, EmbeddingModel)
    (again,), _ = model.embed([_text_of(first[0], passages[0])], model.pooling.document_prompt)
    if unit(again) @ unit(np.asarray(passages[0]["embedding"])) < _SAME_MODEL_FROM:
        raise InputError(f"{vectors} was made with another model than this task's. Make it again with `predict`")
    (asked,), _ = model.embed([query], model.pooling.query_prompt)

    def best_in(document: Hit, passages: list[Hit]) -> tuple[float, Hit, Hit]:
        scores = [float(asked @ passage["embedding"]) for passage in passages]
        return max(scores), document, passages[scores.index(max(scores))]

    found = heapq.nlargest(count, itertools.starmap(best_in, itertools.chain([first], documents)), lambda one: one[0])
    return [
        {"score": round(score, 6), **document, "text": _text_of(document, at), "start": at["start"], "end": at["end"]}
        for score, document, at in found
    ]


def _text_of(document: Hit, passage: Hit) -> str:
    return document["text"][passage["start"] : passage["end"]]


def _documents(url: str) -> Iterator[tuple[Hit, list[Hit]]]:
    """Each document's fields, and its passages. A short one is its own only passage."""
    width = None
    try:
        for number, row in enumerate(_rows(url), 1):
            whole = {"start": 0, "end": len(row["text"]), "embedding": row.pop("embedding")}
            passages = row.pop("passages") or [whole]
            for passage in passages:
                vector = passage["embedding"] = np.asarray(passage["embedding"], np.float32)
                if vector.shape != (width := width or (len(vector),)) or not np.isfinite(vector).all():
                    raise InputError(f"{url}, document {number}: its vector should be {width[0]} finite numbers")
            yield row, passages
    except OSError as error:
        raise InputError(f"{url} cannot be read: {error.strerror or error}") from None
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{url} holds no vectors as `orchestrator predict RUN --input DOCUMENTS --output FILE` writes them"
        ) from None


def _rows(url: str) -> Iterator[Hit]:
    with open_input(url) as stream:
        if not url.lower().endswith(".parquet"):
            yield from (json.loads(line) for line in stream if line.strip())
            return
        for batch in pq.ParquetFile(stream).iter_batches(1024):
            # As arrays: a Python float for each number would take most of a search's time.
            passages, lengths = batch["passages"].flatten(), batch["passages"].value_lengths().to_pylist()
            own = iter(_with_vectors(pa.RecordBatch.from_struct_array(passages)) if len(passages) else ())
            for row, length in zip(_with_vectors(batch.drop_columns("passages")), lengths, strict=True):
                yield row | {"passages": list(itertools.islice(own, length))}


def _with_vectors(batch: pa.RecordBatch) -> Iterator[Hit]:
    vectors = batch["embedding"].flatten().to_numpy().reshape(len(batch), -1)
    rows = batch.drop_columns("embedding").to_pylist()
    return (row | {"embedding": vector} for row, vector in zip(rows, vectors, strict=True))
