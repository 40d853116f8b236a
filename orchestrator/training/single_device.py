"""The loop's parts for one process with one device, where DeepSpeed would add nothing but its time to start."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from orchestrator.config.training import TrainConfig
from orchestrator.objectives.base import Batch
from orchestrator.training.checkpointing import TrainState
from orchestrator.training.deepspeed_engine import Layout
from orchestrator.training.devices import clip_gradients


class SingleDeviceEngine:
    def __init__(
        self, learner: nn.Module, train: TrainConfig, layout: Layout, rate_share: Callable[[Tensor], float]
    ) -> None:
        """`rate_share` gives the share of the learning rate at which a weight learns."""
        self.learner, self.layout, self._limit = learner, layout, train.max_grad_norm
        self.loss_scale_state: dict[str, float] = {}
        self._weights = [weight for weight in learner.parameters() if weight.requires_grad]
        alike = defaultdict(list)
        for weight in self._weights:
            alike[rate_share(weight), train.weight_decay if weight.dim() > 1 else 0.0].append(weight)
        groups = [{"params": group, "share": share, "weight_decay": decay} for (share, decay), group in alike.items()]
        self._optimizer = train.chosen_optimizer.build(groups, train)

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        device = self.layout.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.layout.precision == "bf16"):
            return self.learner({name: torch.from_numpy(value).to(device) for name, value in batch.items()})

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, learning_rate: float) -> float | None:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group["share"]
        norm = clip_gradients(self._weights, self._limit)
        if math.isfinite(norm):
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm if math.isfinite(norm) else None


class SingleProcessGroup:
    """A group of one."""

    rank = 0

    def sum(self, values: Sequence[float]) -> list[float]:
        return [float(value) for value in values]


class NoCheckpoints:
    """For a training that is short enough to start again."""

    def save(self, state: TrainState, before_commit: Callable[[], None]) -> None:
        before_commit()

    def check(self) -> None:
        pass

    def wait(self) -> None:
        pass
