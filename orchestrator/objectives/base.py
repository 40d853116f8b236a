"""What training asks of an objective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.config.schema import Config
from orchestrator.config.training import TrainConfig
from orchestrator.models.architectures import ARCHITECTURES
from orchestrator.models.building import architecture_name, empty_model, transformers_config
from orchestrator.models.initial import InitialWeights
from orchestrator.models.losses import summed_cross_entropy
from orchestrator.models.predictor import Predictor
from orchestrator.models.stored import ContinuedWeights, StoredModel
from orchestrator.objectives.packing import Cut, PackedSequences, Rows
from orchestrator.store.cache import FileCache
from orchestrator.tokenization.shards import Part
from orchestrator.tokenization.special import Vocabulary

Batch = dict[str, np.ndarray]
Models = Mapping[str, StoredModel]
"""The models from elsewhere that a training reads, by the name of their step."""


def architecture_of(config: Config, models: Models) -> str:
    start = models.get("pretrained")
    return architecture_name(start.config, start.key) if start else config.model.architecture


class TokenLoss(Predictor):
    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:  # type: ignore[override]
        """Each term of the loss, summed over the batch. A batch without labels gets the exported model's logits."""
        logits = super().forward(**{name: value for name, value in batch.items() if name != "labels"})
        return {"tokens": summed_cross_entropy(logits, batch["labels"])} if "labels" in batch else {"logits": logits}


class Objective(ABC):
    def __init__(self, config: Config, vocabulary: Vocabulary, models: Models) -> None:
        self.config, self.settings, self.vocabulary, self.models = config, config.objective, vocabulary, models
        self.architecture_name = architecture_of(config, models)
        self.architecture = ARCHITECTURES[self.architecture_name]
        self.isolate = bool(config.train and config.train.isolate_documents) and not self.settings.has_pairs

    @property
    @abstractmethod
    def predicted_share(self) -> float:
        """The share of tokens that go through the output head."""

    @abstractmethod
    def cut(self, sequence_length: int) -> Cut:
        """How the text is cut for sequences of this length."""

    @abstractmethod
    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        """The arguments of the learner. Rows of length 0 pad a pass, and carry no label."""

    def sequences(
        self, parts: Sequence[Part], weights: np.ndarray, length: int, seed: int, cache: FileCache
    ) -> PackedSequences:
        """The training examples. Validation always takes packed text."""
        return PackedSequences(parts, weights, self.cut(length), seed, cache)

    def learner(self, model: Any) -> nn.Module:
        """The module to train. It keeps the exported model as `.model`, and maps a batch to summed losses by term."""
        return TokenLoss(model, self.architecture)

    def label_counts(self, batch: Batch) -> dict[str, int]:
        """What each term's sum is divided by, once it is added up over all ranks and passes."""
        return {"tokens": len(batch["labels"])}

    def yardstick(self) -> Objective:
        """An objective whose validation batches suit this one's learner, and are the same under any settings."""
        return self

    def probe(self, input_ids: np.ndarray) -> Batch:
        """The exported model's arguments for one short text."""
        return {"input_ids": input_ids}

    @property
    def model_class(self) -> str:
        return self.architecture.model_class

    @cached_property
    def model_config(self) -> Any:
        start, length = self.models.get("pretrained"), (self.config.train or TrainConfig()).longest_sequence
        published = start.config if start else None
        return transformers_config(self.config.model, self.vocabulary, length, published, self.model_class)

    def skeleton(self) -> Any:
        """The learner, with shapes and no memory."""
        with torch.device("meta"):
            return self.learner(empty_model(self.model_config))

    def initial_weights(self, note: Callable[[str], None]) -> Callable[[str], Tensor]:
        """Gives the first value of each of the learner's weights, by name."""
        learner = self.skeleton()
        drawn, inherited = InitialWeights(learner, self.config.seed), self._inherited(learner.model, note)

        def initial(name: str) -> Tensor:
            holder, _, inner = name.partition(".")
            found = inherited(inner) if holder == "model" else None
            return drawn(name) if found is None else found

        return initial

    def _inherited(self, model: Any, note: Callable[[str], None]) -> Callable[[str], Tensor | None]:
        if (start := self.models.get("pretrained")) is None:
            return lambda name: None
        weights = ContinuedWeights(start, model)
        if missing := weights.missing():
            note(f"{start.key} lacks these weights of the heads, which start at random: {', '.join(missing)}")
        return weights
