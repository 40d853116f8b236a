"""The optimisers, and the state that each keeps for a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from orchestrator.config.training import TrainConfig


class Lamb(torch.optim.Optimizer):
    """You et al. 2020: Adam's direction, scaled for each tensor by the ratio of its norm to the update's."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            first_rate, second_rate = group["betas"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight] = self.state[weight] or fresh_state("lamb", weight, 0)
                step = float(state["step"].add_(1))
                mean = state["exp_avg"].lerp_(weight.grad, 1 - first_rate) / (1 - first_rate**step)
                square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - second_rate) / (1 - second_rate**step)
                update = mean.div_(square.sqrt_().add_(group["eps"])).add_(weight, alpha=group["weight_decay"])
                # As in the authors' code, biases and norms take Adam's step as it is.
                if weight.dim() > 1:
                    sizes = weight.norm(), update.norm()
                    update *= torch.where(sizes[0] * sizes[1] > 0, sizes[0] / sizes[1], 1)
                weight.sub_(update, alpha=group["lr"])


def make_optimizer(train: TrainConfig, matrices: Iterable[Tensor], others: Iterable[Tensor]) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": list(matrices), "weight_decay": train.weight_decay},
        {"params": list(others), "weight_decay": 0.0},
    ]
    return optimizer_of_groups(train, groups)


def optimizer_of_groups(train: TrainConfig, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    if train.optimizer == "adafactor":
        return torch.optim.Adafactor(groups, lr=train.learning_rate)
    if train.optimizer == "lamb":
        return Lamb(groups, {"lr": train.learning_rate, "betas": train.betas, "eps": train.epsilon})
    return torch.optim.AdamW(groups, lr=train.learning_rate, betas=train.betas, eps=train.epsilon, fused=True)


def clip_gradients(weights: Iterable[Tensor], limit: float) -> float:
    """Returns the norm that they had. A limit of 0 clips nothing."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    # Row by row, because one sum over millions of fp32 values loses four digits on a CPU.
    rows = torch.cat([torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients])
    norm = rows.double().norm().item()
    if math.isfinite(norm) and 0 < limit < norm + 1e-6:
        torch._foreach_mul_(gradients, limit / (norm + 1e-6))
    return norm


def fresh_state(optimizer: str, weight: Tensor, updates: int) -> dict[str, Tensor]:
    """torch makes this at the first step, which is too late to load a checkpoint into it."""
    if optimizer != "adafactor":
        shapes = {"exp_avg": tuple(weight.shape), "exp_avg_sq": tuple(weight.shape)}
    elif weight.dim() > 1:
        shapes = {"row_var": (*weight.shape[:-1], 1), "col_var": (*weight.shape[:-2], 1, weight.shape[-1])}
    else:
        shapes = {"variance": tuple(weight.shape)}
    # Only the fused kernel reads its step count on the device.
    step = torch.tensor(float(updates), device=weight.device if optimizer == "adamw" else "cpu")
    return {"step": step, **{name: weight.new_zeros(shape) for name, shape in shapes.items()}}
