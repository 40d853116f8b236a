"""What training asks of an objective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.config.compatibility import OBJECTIVES_OF
from orchestrator.config.objective import LOSS_WEIGHTS
from orchestrator.config.schema import Config
from orchestrator.config.training import TrainConfig
from orchestrator.data.packing import Cut, PackedSequences, Rows
from orchestrator.data.shards import Part
from orchestrator.errors import InputError
from orchestrator.models.architectures import ARCHITECTURES
from orchestrator.models.building import (
    InitialWeights,
    architecture_name,
    count_parameters,
    empty_model,
    matrix_weights,
    transformers_config,
)
from orchestrator.models.forward import Predictor, summed_cross_entropy
from orchestrator.models.loading import ContinuedWeights, StoredModel
from orchestrator.steps.step import Result
from orchestrator.store.cache import FileCache
from orchestrator.tokenization.text import Vocabulary

Batch = dict[str, np.ndarray]
Models = Mapping[str, StoredModel]
"""The models from elsewhere that a training reads, by the name of their step."""
Needs = Mapping[str, Result | None]
"""The results of the steps before training, by name. For `plan`, they may not exist yet."""


def architecture_of(config: Config, models: Models) -> str:
    start = models.get("pretrained")
    return architecture_name(start.config, start.key) if start else config.model.architecture


def is_text(batch: Mapping[str, Any]) -> Any:
    """Which tokens of an encoder's batch, of arrays or of tensors, have weight. A row that pads a pass has none."""
    if (present := batch.get("attention_mask")) is None:
        return batch["input_ids"] >= 0
    return present & present[:, 2:3]  # Such a row is [CLS] [SEP].


def text_tokens(batch: Batch) -> int:
    return int(is_text(batch).sum())


class TokenLoss(Predictor):
    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:  # type: ignore[override]
        """Each term of the loss, summed over the batch. A batch without labels gets the exported model's logits."""
        logits = super().forward(**{name: value for name, value in batch.items() if name != "labels"})
        return {"tokens": summed_cross_entropy(logits, batch["labels"])} if "labels" in batch else {"logits": logits}


class Objective(ABC):
    predicts_pieces = True
    """Whether its labels are the text's own pieces, so that its loss compares with that of guessing by frequency."""

    def __init__(self, config: Config, vocabulary: Vocabulary, models: Models, needs: Needs) -> None:
        self.config, self.settings, self.vocabulary = config, config.objective, vocabulary
        self.models, self.needs = models, needs
        self.longest_sequence = (config.train or TrainConfig()).longest_sequence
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

    def active_weights(self, learner: Any) -> float:
        """The weights that a token is multiplied with in training. A pass with no gradient counts as a third."""
        model, layers = learner.model, self.model_config.num_hidden_layers
        met = matrix_weights(model.base_model)
        if shared := self.architecture.shared_layers:
            groups = model.base_model.get_submodule(shared)
            met += matrix_weights(groups) * (layers // len(groups) - 1)
        # Work that is left out is not counted, so that utilisation cannot be inflated by it.
        after_attention = met / layers - 3 * model.config.hidden_size**2 if self.architecture.pointwise_from else 0
        head = model.get_input_embeddings().embedding_dim * model.config.vocab_size
        return met - (1 - self.predicted_share) * after_attention + self.predicted_share * head

    def reference_objective(self) -> Objective:
        """An objective whose validation batches suit this one's learner, and are the same under any settings."""
        return self

    def probe(self, input_ids: np.ndarray) -> Batch:
        """The exported model's arguments for one short text."""
        return {"input_ids": input_ids}

    def model_files(self) -> dict[str, bytes]:
        """What the export needs beside its weights, its config and its tokenizer."""
        return {}

    @property
    def frozen_parameters(self) -> int:
        """Those of a model that every rank holds whole, beside the learner."""
        return (count_parameters(self.models["teacher"].config) or 0) if "teacher" in self.models else 0

    @property
    def reads_pairs(self) -> bool:
        return self.settings.has_pairs

    @property
    def kind(self) -> str:
        return self.settings.kind or OBJECTIVES_OF[self.architecture_name][0]

    @property
    def weights(self) -> dict[str, float]:
        return LOSS_WEIGHTS.get(self.kind, {}) | self.settings.loss_weights

    @property
    def model_class(self) -> str:
        return self.architecture.model_class

    @cached_property
    def model_config(self) -> Any:
        start, train = self.models.get("pretrained"), self.config.train or TrainConfig()
        published = start.config if start else None
        config = transformers_config(
            self.config.model, self.vocabulary, self.longest_sequence, published, self.model_class
        )
        for key in self.architecture.chunk_lengths:
            for length in (train.sequence_length, *(phase.length_in(train) for phase in train.phases)):
                if length % getattr(config, key):
                    message = f"{length} is no multiple of model.config.{key}, which is {getattr(config, key)}"
                    raise InputError(message, "train.sequence_length")
        return config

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
            note(f"{start.key} lacks {len(missing)} weights, which start at random: {', '.join(missing):.300}")
        return weights
