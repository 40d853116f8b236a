"""Small agreements between ranks. They go over gloo, so that none of them makes a GPU wait."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

Value = TypeVar("Value")


class Group:
    """One thread's channel to the other ranks. All ranks must make theirs in the same order."""

    def __init__(self, timeout_seconds: float) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._channel: Any = distributed.new_group(backend="gloo", timeout=timedelta(seconds=max(timeout_seconds, 60)))

    def sum(self, values: Sequence[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(totals, group=self._channel)
        return totals.tolist()

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, group=self._channel)
        return values

    def gather_on_first(self, value: Value) -> list[Value] | None:
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        distributed.gather_object(value, values, dst=0, group=self._channel)
        return values
