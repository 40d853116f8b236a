"""Contrastive training with the batch's other documents as negatives, in little memory and over several ranks.

Gradient caching (Gao et al. 2021) is activation checkpointing of each part of the batch: the parts are encoded with no
activations kept, the loss is taken over all vectors, and the backward pass encodes one part at a time again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from orchestrator.evaluation.dataset import Dataset
from orchestrator.evaluation.encoding import batch_of, padded
from orchestrator.evaluation.fine_tuning import EpochLoader, Session, run_loop, schedule_of
from orchestrator.evaluation.tasks.retrieval import RetrievalModel
from orchestrator.objectives.base import Batch


class PairLoader(EpochLoader):
    """A step is one batch, which has this rank's texts in parts, and where each text's vector belongs."""

    def __init__(self, task_model: RetrievalModel, queries: Sequence[Any], seed: int) -> None:
        task, pooling, documents = task_model.task, task_model.pooling, queries[0].documents
        negatives = [[name for name in one.label if one.label[name] <= 0][: task.max_negatives] for one in queries]
        names = {name: None for query, own in zip(queries, negatives, strict=True) for name in (*query.relevant, *own)}
        # A document that comes twice, even under two ids, must not be its own negative.
        place = {text: at for at, text in enumerate({documents[name]: None for name in names}, len(queries))}
        self._rows = [
            *task_model.rows([query.texts[0] for query in queries], pooling.query_prompt),
            *task_model.rows(list(place), pooling.document_prompt),
        ]
        self._relevant = [[place[documents[name]] for name in query.relevant] for query in queries]
        self._negatives = [[place[documents[name]] for name in own] for own in negatives]
        self._pairs = np.array([(query, found) for query, own in enumerate(self._relevant) for found in own])
        super().__init__(task_model, len(self._pairs), [[row] for row in self._rows], seed)

    def label_counts(self, batch: Batch) -> dict[str, float]:
        return {"task": len(batch["queries"]) / self._group.size}

    def batches_of(self, chosen: np.ndarray, epoch: int, step: int) -> list[Batch]:
        queries, positives = self._pairs[chosen].T.tolist()
        documents = list(dict.fromkeys([*positives, *(one for query in queries for one in self._negatives[query])]))
        column = {text: at for at, text in enumerate(documents)}
        texts = np.array([*documents, *dict.fromkeys(queries)])
        place = {text: at for at, text in enumerate(texts.tolist())}
        # A query's other relevant documents are no negatives. The column after the last stands for none.
        others = [
            [len(documents), *(column[one] for one in self._relevant[query] if one != positive and one in column)]
            for query, positive in zip(queries, positives, strict=True)
        ]
        parts = self.own_parts(texts, 2 * self._task.micro_batch_size)
        batch = {
            "queries": np.array([place[query] for query in queries]),
            "targets": np.array([column[positive] for positive in positives]),
            "others": padded(others, len(documents)),
            "documents": np.arange(len(documents)),
            "texts": texts,
            "own": np.array([place[text] for part in parts for text in part.tolist()], np.int64),
        }
        for number, part in enumerate(parts):
            inputs = batch_of([self._rows[text] for text in part], self._pad)
            batch |= {f"{number}.{name}": values for name, values in inputs.items()}
        return [batch]


class ContrastiveLoss(nn.Module):
    """InfoNCE, averaged over the whole vector and each Matryoshka size."""

    def __init__(self, task_model: RetrievalModel) -> None:
        super().__init__()
        self.network, self._task, self._group = task_model.network, task_model.task, task_model.group
        self._width = task_model.config.hidden_size

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        own = batch["own"]
        vectors = torch.zeros(len(batch["texts"]), self._width, device=own.device)
        # A rank that has no text still needs a loss to go backward from.
        encoded = torch.cat([vectors[:0].requires_grad_(), *self._encode(batch)])
        vectors = self._group.sum_on_device(vectors.index_put((own,), encoded.detach())).index_put((own,), encoded)
        # Every rank takes the whole loss, and has the gradient for its own texts. Those add up to the whole gradient.
        with torch.autocast(own.device.type, enabled=False):
            sizes = {self._width, *self._task.dimensions}
            loss = sum(self._loss(functional.normalize(vectors[:, :size]), batch) for size in sizes) / len(sizes)
        assert isinstance(loss, Tensor)
        return {"task": loss - loss.detach() * (1 - 1 / self._group.size)}

    def _encode(self, batch: Mapping[str, Tensor]) -> list[Tensor]:
        def encode(inputs: Mapping[str, Tensor]) -> Tensor:
            torch.clear_autocast_cache()  # Or the parts' gradients would be added up in 16 bits.
            return self.network(inputs)

        numbers = takewhile(lambda number: f"{number}.input_ids" in batch, count())
        parts = [{name: batch[f"{number}.{name}"] for name in self.network.input_names} for number in numbers]
        if len(batch["own"]) <= 2 * self._task.micro_batch_size:
            return list(map(encode, parts))
        return [checkpoint(encode, part, use_reentrant=False) for part in parts]

    def _loss(self, vectors: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        logits = vectors[batch["queries"]] @ vectors[batch["documents"]].T / self._task.temperature
        logits = functional.pad(logits, (0, 1)).scatter(1, batch["others"], -torch.inf)
        return functional.cross_entropy(logits, batch["targets"], reduction="sum")


def train_contrastively(task_model: RetrievalModel, data: Dataset, session: Session) -> dict[str, Any]:
    task = task_model.task
    task_model.shortened(np.zeros(task_model.config.hidden_size), max(task.dimensions, default=None))
    loader, criterion = PairLoader(task_model, data.train, session.seed), ContrastiveLoss(task_model)
    return run_loop(task_model, criterion, loader, task.epochs, schedule_of(task_model), data.dev, session)
