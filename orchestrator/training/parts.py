"""What the loop asks of its parts. Pretraining has them for many ranks, and `solo.py` for one process."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from torch import Tensor

from orchestrator.objectives.base import Batch
from orchestrator.training.engine import Layout
from orchestrator.training.mailbox import Request
from orchestrator.training.state import State
from orchestrator.training.timeline import Stretch

Item = TypeVar("Item")


class Objective(Protocol):
    def label_counts(self, batch: Batch) -> Mapping[str, float]: ...


class Feed(Protocol):
    def passes(self, tokens_before: int, batch_size: int, length: int) -> list[Batch]: ...


class Engine(Protocol):
    layout: Layout

    @property
    def loss_scale_state(self) -> dict[str, float]: ...

    def __call__(self, batch: Batch) -> dict[str, Tensor]: ...

    def backward(self, loss: Tensor) -> None: ...

    def step(self, learning_rate: float) -> float | None: ...


class Group(Protocol):
    rank: int

    def sum(self, values: Sequence[float]) -> list[float]: ...


class Saver(Protocol):
    def save(self, state: State, before_commit: Callable[[], None]) -> None: ...

    def check(self) -> None: ...

    def wait(self) -> None: ...


class Journal(Protocol):
    @property
    def request(self) -> Request: ...

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]: ...

    def record(
        self, state: State, stretch: Stretch, loss: float, norm: float | None, rate: float, scores: Any
    ) -> None: ...

    def flush(self) -> None: ...
