"""The optimisers that `train.optimizer` names. They are imported with the config, so torch is imported late."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field

from orchestrator.config.section import Component

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from orchestrator.config.training import TrainConfig
    from orchestrator.training.sharding import Shard, ShardGroup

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
        """Each group has `params`, `weight_decay`, and `hidden` for the layers' matrices. The loop sets `lr`."""
        raise NotImplementedError

    def moments_of(self, hidden: bool) -> tuple[str, ...]:
        """Those that it keeps for the layers' matrices, or for the other weights."""
        return self.moments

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


class TensorwiseOptimizer(Optimizer):
    """One whose update needs more than single elements. It works on shards, and so at every ZeRO stage."""

    def build(self, groups: ParameterGroups, train: TrainConfig) -> torch.optim.Optimizer:
        from orchestrator.training.sharding import ShardedOptimizer

        return ShardedOptimizer(groups, {"lr": train.learning_rate, "betas": train.betas, "eps": train.epsilon}, self)

    def allocate(self, shard: Shard) -> None:
        """Gives the shard its state, as zeros."""
        names = self.moments_of(shard.group.get("hidden", False))
        shard.moments = {name: shard.master.new_zeros(shard.count) for name in names}

    def update(self, shards: list[Shard], group: dict[str, Any], ranks: ShardGroup) -> None:
        """Changes the weights. It may overwrite the gradients."""
        raise NotImplementedError


class Muon(TensorwiseOptimizer):
    """Jordan et al. 2024: orthogonalised momentum for the layers' matrices, and AdamW for embeddings and vectors."""

    moments = ("exp_avg", "exp_avg_sq")
    uses = ("betas", "epsilon")

    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.95
    """The rate of the matrices' Nesterov momentum."""

    def moments_of(self, hidden: bool) -> tuple[str, ...]:
        return self.moments[:1] if hidden else self.moments

    def update(self, shards: list[Shard], group: dict[str, Any], ranks: ShardGroup) -> None:
        import torch

        if not group["hidden"]:
            _adamw_update([shard for shard in shards if shard.count], group)
            return
        # In few large calls: a GPU finishes a small one before the host has issued the next.
        directions, means = [shard.gradient for shard in shards], [shard.moments["exp_avg"] for shard in shards]
        torch._foreach_lerp_(means, directions, 1 - self.momentum)
        torch._foreach_lerp_(directions, means, self.momentum)
        ranks.map_(orthogonalize, shards, directions)
        # Liu et al. 2025: at this scale the update is as large as AdamW's, so that both take one rate.
        torch._foreach_mul_(directions, [group["lr"] * 0.2 * math.sqrt(max(shard.shape)) for shard in shards])
        weights = [shard.weight for shard in shards]
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, directions)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Brings the singular values of each of a stack of matrices near 1, by five Newton-Schulz steps."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / wide.norm(dim=2, keepdim=True).norm(dim=1, keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = wide @ wide.mT
        wide = wide.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return wide.mT if is_tall else wide


def _adamw_update(shards: list[Shard], group: dict[str, Any]) -> None:
    from torch.optim.adamw import adamw

    adamw(
        params=[shard.weight for shard in shards],
        grads=[shard.gradient for shard in shards],
        exp_avgs=[shard.moments["exp_avg"] for shard in shards],
        exp_avg_sqs=[shard.moments["exp_avg_sq"] for shard in shards],
        max_exp_avg_sqs=[],
        state_steps=[shard.master.new_full((), shard.updates - 1) for shard in shards],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        **{key: group[key] for key in ("lr", "weight_decay", "eps")},
        fused=True,
        amsgrad=False,
        maximize=False,
    )


class Lamb(TensorwiseOptimizer):
    """You et al. 2020: Adam's direction, scaled for each tensor by the ratio of its norm to the update's."""

    moments = ("exp_avg", "exp_avg_sq")
    uses = ("betas", "epsilon")

    def update(self, shards: list[Shard], group: dict[str, Any], ranks: ShardGroup) -> None:
        (beta1, beta2), updates = group["betas"], [shard.gradient for shard in shards]
        for shard, update in zip(shards, updates, strict=True):
            mean = shard.moments["exp_avg"].lerp_(update, 1 - beta1) / (1 - beta1**shard.updates)
            square = shard.moments["exp_avg_sq"].lerp_(update.square(), 1 - beta2) / (1 - beta2**shard.updates)
            update.copy_(mean.div_(square.sqrt_().add_(group["eps"])).add_(shard.weight, alpha=group["weight_decay"]))
        weight_norms, update_norms = ranks.norms([shard.weight for shard in shards]), ranks.norms(updates)
        for shard, update, weight_norm, update_norm in zip(shards, updates, weight_norms, update_norms, strict=True):
            if len(shard.shape) > 1:  # As in the authors' code, biases and norms take Adam's step as it is.
                update *= (weight_norm / update_norm).where(weight_norm * update_norm > 0, 1)
            shard.weight.sub_(update, alpha=group["lr"])


# The constants of torch's Adafactor.
_EPSILON, _LEAST_SCALE, _DECAY = 2.0**-23, 1e-3, -0.8


class Adafactor(TensorwiseOptimizer):
    """Shazeer and Stern 2018: keeps only the row and column means of each matrix's second moment."""

    def allocate(self, shard: Shard) -> None:
        zeros, shape = shard.master.new_zeros, shard.shape
        if len(shape) > 1:
            shard.statistics = {"row_var": zeros(*shape[:-1], 1), "col_var": zeros(*shape[:-2], 1, shape[-1])}
        else:
            shard.moments = {"variance": zeros(shard.count)}

    def update(self, shards: list[Shard], group: dict[str, Any], ranks: ShardGroup) -> None:
        means = iter(ranks.sum([mean for shard in shards if shard.statistics for mean in _mean_squares(shard)]))
        updates = [shard.gradient for shard in shards]
        for shard, update in zip(shards, updates, strict=True):
            for statistic in shard.statistics.values():
                statistic.lerp_(next(means), shard.updates**_DECAY)
            if shard.statistics:
                variance = _factored_variance(shard)
            else:
                variance = shard.moments["variance"].lerp_(update.square(), shard.updates**_DECAY)
            update *= variance.clamp(min=_EPSILON**2).rsqrt_()
        weight_norms, update_norms = ranks.norms([shard.weight for shard in shards]), ranks.norms(updates)
        for shard, update, weight_norm, update_norm in zip(shards, updates, weight_norms, update_norms, strict=True):
            root, rate = math.sqrt(shard.size), min(group["lr"], shard.updates**-0.5)
            update *= (weight_norm / root).clamp(min=_LEAST_SCALE) / (update_norm / root).clamp(min=1)
            shard.weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=rate)


def _rows_of(shard: Shard) -> tuple[Tensor, slice]:
    """The numbers of the rows that the shard touches, and where it lies when they are put end to end."""
    import torch

    width = shard.shape[-1]
    first, before = divmod(shard.start, width)
    rows = torch.arange(first, math.ceil((shard.start + shard.count) / width), device=shard.master.device)
    return rows, slice(before, before + shard.count)


def _mean_squares(shard: Shard) -> tuple[Tensor, Tensor]:
    """The shard's share of the mean squared gradient of each row and each column."""
    (rows, span), (*_, height, width) = _rows_of(shard), shard.shape
    squares = shard.master.new_zeros(len(rows), width)
    squares.view(-1)[span] = shard.gradient.square()
    by_row, by_column = (statistic.new_zeros(statistic.shape) for statistic in shard.statistics.values())
    by_row.view(-1)[rows] = squares.sum(1)
    if len(shard.shape) == 2:
        by_column += squares.sum(0)
    else:
        by_column.view(-1, width).index_add_(0, rows // height, squares)
    return by_row / width, by_column / height


def _factored_variance(shard: Shard) -> Tensor:
    (rows, span), (*_, height, width) = _rows_of(shard), shard.shape
    by_row, by_column = shard.statistics.values()
    shares = by_row / by_row.mean(-2, keepdim=True).clamp(min=_EPSILON)
    return (shares.view(-1, 1)[rows] * by_column.view(-1, width)[rows // height]).view(-1)[span]
