"""The loop's parts for a training whose model fits on one device, without DeepSpeed."""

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

    def state(self) -> tuple[dict[str, Tensor], None]:
        """What training changes: the weights that learn, the buffers, and the optimiser's state."""
        moments = self._optimizer.state_dict()["state"]
        return self._changing() | {
            f"{at}/{name}": one for at, own in moments.items() for name, one in own.items()
        }, None

    @torch.no_grad()
    def load(self, tensors: dict[str, Tensor], rest: None) -> None:
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self._changing().items():
            tensor.copy_(tensors.pop(name))
        for key, tensor in tensors.items():
            at, _, name = key.partition("/")
            moments[int(at)][name] = tensor.clone()
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})

    def _changing(self) -> dict[str, Tensor]:
        kept = self.learner.state_dict().keys()
        weights = {name: weight for name, weight in self.learner.named_parameters() if weight.requires_grad}
        return {name: buffer for name, buffer in self.learner.named_buffers() if name in kept} | weights


class ReplicatedEngine(SingleDeviceEngine):
    """Each rank has the whole model, and their gradients are added up before a step."""

    def step(self, rates: Rates) -> Tensor:
        for weight in self._weights:  # Another rank may have used a weight that this one has not.
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        for transfer in [torch.distributed.all_reduce(weight.grad, async_op=True) for weight in self._weights]:
            transfer.wait()
        return super().step(rates)


class SingleProcessGroup:
    """A group of one."""

    rank, size = 0, 1

    def sum(self, values: Sequence[float]) -> list[float]:
        return [float(value) for value in values]

    def gather(self, value: Any) -> list[Any]:
        return [value]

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
