"""The optimisers that `train.optimizer` names. They are imported with the config, so torch is imported late."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from orchestrator.config.section import Component

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from orchestrator.config.training import TrainConfig

ParameterGroups = list[dict[str, Any]]


class Optimizer(Component):
    """Its fields are the keys of `train.optimizer_settings`."""

    group = "optimizer"
    moments: ClassVar[tuple[str, ...]] = ()
    """The names of the tensors that it keeps for each weight, in that weight's shape. Checkpoints save them."""
    uses: ClassVar[tuple[str, ...]] = ()
    """Which of `train.betas` and `train.epsilon` it reads."""
    unshardable: ClassVar[str | None] = None
    """Why it would go wrong on the flat partitions that ZeRO 1 to 3 give it, if it would."""

    def build(self, groups: ParameterGroups, train: TrainConfig) -> torch.optim.Optimizer:
        """Each group has its `params` and `weight_decay`. The loop sets `lr` before every step."""
        raise NotImplementedError

    def initial_state(self, weight: Tensor, updates: int) -> dict[str, Tensor]:
        """A weight's state, for a checkpoint to be loaded into. torch would make it only at the first step."""
        return {
            "step": weight.new_tensor(updates, device="cpu"),
            **{name: weight.new_zeros(weight.shape) for name in self.moments},
        }


class AdamW(Optimizer):
    """Adam with decoupled weight decay."""

    moments = ("exp_avg", "exp_avg_sq")
    uses = ("betas", "epsilon")

    def build(self, groups: ParameterGroups, train: TrainConfig) -> torch.optim.Optimizer:
        import torch

        return torch.optim.AdamW(groups, lr=train.learning_rate, betas=train.betas, eps=train.epsilon, fused=True)

    def initial_state(self, weight: Tensor, updates: int) -> dict[str, Tensor]:
        # The fused kernel reads its step count on the device.
        return super().initial_state(weight, updates) | {"step": weight.new_tensor(updates)}


class Lamb(Optimizer):
    """You et al. 2020: Adam's direction, scaled for each tensor by the ratio of its norm to the update's."""

    moments = ("exp_avg", "exp_avg_sq")
    uses = ("betas", "epsilon")
    unshardable = "needs the norm of each whole tensor"

    def build(self, groups: ParameterGroups, train: TrainConfig) -> torch.optim.Optimizer:
        import torch

        lamb = self

        class TorchLamb(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self, closure: Any = None) -> Any:
                for group in self.param_groups:
                    for weight in (weight for weight in group["params"] if weight.grad is not None):
                        self.state[weight] = self.state[weight] or lamb.initial_state(weight, 0)
                        weight.sub_(lamb.update(weight, self.state[weight], group), alpha=group["lr"])

        return TorchLamb(groups, {"lr": train.learning_rate, "betas": train.betas, "eps": train.epsilon})

    def update(self, weight: Any, state: dict[str, Tensor], group: dict[str, Any]) -> Tensor:
        (beta1, beta2), step = group["betas"], float(state["step"].add_(1))
        mean = state["exp_avg"].lerp_(weight.grad, 1 - beta1) / (1 - beta1**step)
        square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - beta2) / (1 - beta2**step)
        update = mean.div_(square.sqrt_().add_(group["eps"])).add_(weight, alpha=group["weight_decay"])
        if weight.dim() > 1:  # As in the authors' code, biases and norms take Adam's step as it is.
            weight_norm, update_norm = weight.norm(), update.norm()
            update *= (weight_norm / update_norm).where(weight_norm * update_norm > 0, 1)
        return update


class Adafactor(Optimizer):
    """Shazeer and Stern 2018: keeps only the row and column means of each matrix's second moment."""

    unshardable = "needs the rows and columns of each matrix"

    def build(self, groups: ParameterGroups, train: TrainConfig) -> torch.optim.Optimizer:
        import torch

        return torch.optim.Adafactor(groups, lr=train.learning_rate)

    def initial_state(self, weight: Tensor, updates: int) -> dict[str, Tensor]:
        shape = tuple(weight.shape)
        factored = {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}
        shapes = factored if len(shape) > 1 else {"variance": shape}
        return super().initial_state(weight, updates) | {name: weight.new_zeros(size) for name, size in shapes.items()}
