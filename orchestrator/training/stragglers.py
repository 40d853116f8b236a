"""Finds a rank that slows the others down.

A step takes equally long on all ranks, since they wait for each other. So what is compared is the time that depends on
one rank alone: waiting for its batches, and its forward passes.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from statistics import median_low
from typing import Any

import torch
from torch import nn

from orchestrator.training.devices import ProcessGroup
from orchestrator.training.status import Finding

_SLOW_FACTOR, _LEAST_SHARE_OF_THE_TIME = 1.5, 0.03
_LEAST_SECONDS, _LEAST_COMPARISONS = 60, 3


class Streaks:
    """A rank is named once, when it has been slow in every comparison for a while."""

    def __init__(self, nodes: Sequence[str]) -> None:
        """`nodes` has each rank's."""
        self._nodes, self._named = nodes, set[int]()
        self._streaks: dict[int, list[float]] = {}

    def add(self, own_seconds: Sequence[float], seconds: float, batch_size: int) -> list[Finding]:
        usual, ranks = max(median_low(own_seconds), 1e-9), len(self._nodes)
        uneven = -(-batch_size // ranks) / max(batch_size // ranks, 1)
        limit = max(_SLOW_FACTOR * uneven * usual, usual + _LEAST_SHARE_OF_THE_TIME * seconds)
        slow = [rank for rank, own in enumerate(own_seconds) if own > limit and rank not in self._named]
        self._streaks = {rank: [*self._streaks.get(rank, ()), seconds] for rank in slow}
        findings = []
        for rank, streak in self._streaks.items():
            if len(streak) >= _LEAST_COMPARISONS and sum(streak) >= _LEAST_SECONDS:
                self._named.add(rank)
                node, factor = self._nodes[rank], own_seconds[rank] / usual
                text = f"rank {rank} on {node} is slow: its batches and forward passes take {factor:.1f} times as long"
                findings.append(Finding(text, node, rank))
        return findings


class StragglerDetector:
    def __init__(self, learner: nn.Module, device: torch.device, group: ProcessGroup, nodes: Sequence[str]) -> None:
        self._group, self._streaks, self._on_gpu = group, Streaks(nodes), device.type == "cuda"
        self._marks: list[Any] = []
        learner.register_forward_pre_hook(self._mark)
        learner.register_forward_hook(self._mark)

    def compare(self, data_wait: float, seconds: float, batch_size: int) -> list[Finding]:
        """Over the `seconds` since the last call. All ranks take part, once their devices have finished a step."""
        passes, self._marks = zip(self._marks[::2], self._marks[1::2], strict=True), []
        own = data_wait + sum(start.elapsed_time(end) / 1000 if self._on_gpu else end - start for start, end in passes)
        own_seconds = self._group.sum([own * (rank == self._group.rank) for rank in range(self._group.size)])
        return self._streaks.add(own_seconds, seconds, batch_size)

    def _mark(self, learner: nn.Module, *_: Any) -> None:
        if not learner.training:
            return
        if self._on_gpu:  # The host only queues the work, so the device's own clock has to tell.
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())
