"""What the training loop asks of an objective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from orchestrator.config.schema import Config
from orchestrator.models.architectures import ARCHITECTURES, Architecture
from orchestrator.models.losses import summed_cross_entropy
from orchestrator.models.predictor import Predictor
from orchestrator.objectives.packing import Cut, Rows
from orchestrator.tokenization.special import Vocabulary

Batch = dict[str, np.ndarray]


class TokenLoss(Predictor):
    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:  # type: ignore[override]
        """Each term of the loss, summed over the batch. A batch without labels gets its logits."""
        logits = super().forward(**{name: value for name, value in batch.items() if name != "labels"})
        return {"tokens": summed_cross_entropy(logits, batch["labels"])} if "labels" in batch else {"logits": logits}


class Objective(ABC):
    def __init__(self, config: Config, vocabulary: Vocabulary) -> None:
        self.settings, self.vocabulary = config.objective, vocabulary
        self.architecture: Architecture = ARCHITECTURES[config.model.architecture]
        self.isolate = bool(config.train and config.train.isolate_documents)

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

    def learner(self, model: Any) -> nn.Module:
        """The module to train. It keeps the exported model as `.model`, and maps a batch to summed losses by term."""
        return TokenLoss(model, self.architecture)

    def label_counts(self, batch: Batch) -> dict[str, int]:
        """What each term's sum is divided by, once it is added up over all ranks and passes."""
        return {"tokens": len(batch["labels"])}
