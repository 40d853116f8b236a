"""What a trial asks of a kind of task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from orchestrator.config.evaluate import TaskConfig
from orchestrator.evaluation.data.dataset import Dataset
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.metrics import Metrics

Prediction = dict[str, Any]
"""A line of the predictions file. It has `prediction`, and `cut` where the input was too long."""


class Kind(ABC):
    usual_metrics: tuple[str, ...] = ("accuracy",)

    def __init__(self, task: TaskConfig) -> None:
        self.task = task
        self.on_progress: Callable[[float], None] = lambda share: None

    @classmethod
    @abstractmethod
    def open(cls, folder: str, task: TaskConfig, data: Dataset, seed: int, device: torch.device) -> Self:
        """The model in `folder`, ready to be fine-tuned on `data` or else scored on it."""

    @abstractmethod
    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        """It never looks at the label of an example, unless the task is to say how likely that is."""

    @abstractmethod
    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Metrics: ...

    def develop(self, examples: Sequence[Example]) -> Metrics:
        """Scores a development split, after choosing on it whatever the kind has to choose."""
        return self.measure(examples, self.predict(examples))


def sides(examples: Sequence[Example], predictions: Sequence[Prediction]) -> tuple[list[Any], list[Any]]:
    """The right answers and the given ones."""
    return [example.label for example in examples], [prediction["prediction"] for prediction in predictions]


def contexts_of(examples: Sequence[Example]) -> list[str]:
    """The passages or prompts that the answers belong to."""
    return [example.texts[-1] for example in examples]


def positive_of(task: TaskConfig, labels: Sequence[str]) -> str | None:
    obvious = [label for label in labels if label.lower() in ("1", "true")] if len(labels) == 2 else []
    return task.positive or (obvious[0] if obvious and not task.negative else None)
