"""The loop's parts for a training on one device, without DeepSpeed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.config.training import TrainConfig
from orchestrator.training import devices
from orchestrator.training.checkpointing import TrainState
from orchestrator.training.deepspeed_engine import Layout
from orchestrator.training.schedule import Rates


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

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        device = self.layout.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.layout.precision == "bf16"):
            return self.learner(devices.moved(batch, device))

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, rates: Rates) -> Tensor:
        for group in self._optimizer.param_groups:
            group["lr"] = rates.layers * group["share"]
        norm = devices.clipped_step(self._optimizer, self._optimizer.step, self._weights, self._limit)
        self._optimizer.zero_grad()
        return norm


class SingleProcessGroup:
    """A group of one."""

    rank = 0

    def sum(self, values: Sequence[float]) -> list[float]:
        return [float(value) for value in values]

    def sum_on_device(self, values: Tensor) -> Tensor:
        return values


class NoCheckpoints:
    """For a training that is short enough to start again."""

    def is_due(self, state: TrainState) -> bool:
        return False

    def save(self, state: TrainState, good_step: int, before_commit: Callable[[], None]) -> None:
        before_commit()

    def check(self) -> None:
        pass

    def wait(self) -> None:
        pass
