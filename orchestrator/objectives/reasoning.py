"""KagNet's objective: the right answer among a question's options. Its examples are questions, not text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.data.packing import Cut, PackedSequences
from orchestrator.data.sampling import Examples
from orchestrator.data.shards import Part
from orchestrator.models.building import matrix_weights
from orchestrator.objectives.base import Batch
from orchestrator.objectives.knowing import KnowingObjective
from orchestrator.store.cache import FileCache, view_tensors


class Questions(NamedTuple):
    """What a shard of questions holds, and a pass takes. A row of zeros pads a pass."""

    input_ids: np.ndarray
    """`[question, option, token]`."""
    pairs: np.ndarray
    paths: np.ndarray
    options: np.ndarray
    """How many of its options a question really has."""
    labels: np.ndarray


class QuestionSequences(PackedSequences):
    def rows(self, examples: Examples) -> Any:
        # Every shard has the same shapes, so the first stands in when this rank has no question.
        indices = np.unique(examples.parts).tolist() or [0]
        shards = {index: view_tensors(self._cache.open(self._parts[index].file)) for index in indices}
        return Questions(
            *(
                np.concatenate(
                    [shard[name][examples.numbers[examples.parts == index]] for index, shard in shards.items()]
                )
                for name in Questions._fields
            )
        )


class Reasoning(KnowingObjective):
    predicted_share = 0.0
    reads_pairs = True
    model_class = "KagnetForMultipleChoice"

    def cut(self, sequence_length: int) -> Cut:
        return Cut(1)

    def sequences(
        self, parts: Sequence[Part], weights: np.ndarray, length: int, seed: int, cache: FileCache
    ) -> PackedSequences:
        return QuestionSequences(parts, weights, self.cut(length), seed, cache)

    def learner(self, model: Any) -> nn.Module:
        return ChoiceLoss(self.knowing(model))

    def active_weights(self, learner: Any) -> float:
        """The encoder's, for one option."""
        return matrix_weights(learner.model.bert)

    def probe(self, input_ids: np.ndarray) -> Batch:
        return {"input_ids": input_ids.reshape(1, 2, -1)}

    def batch(self, rows: Any, validation: bool = False) -> Batch:
        batch = {name: values.astype(np.int64) for name, values in rows._asdict().items()}
        (used,) = (batch["input_ids"] != self.vocabulary.pad).any((0, 1)).nonzero()
        return batch | {"input_ids": batch["input_ids"][..., : used.max(initial=0) + 1].copy()}

    def label_counts(self, batch: Batch) -> dict[str, int]:
        return {"answers": int(np.count_nonzero(batch["options"]))}


class ChoiceLoss(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        logits = self.model(batch["input_ids"], batch.get("pairs"), batch.get("paths")).logits.float()
        if "labels" not in batch:
            return {"logits": logits[0]}
        options = batch["options"]
        logits = logits.masked_fill(torch.arange(logits.shape[1], device=logits.device) >= options[:, None], -torch.inf)
        return {
            "answers": nn.functional.cross_entropy(logits[options > 0], batch["labels"][options > 0], reduction="sum")
        }
