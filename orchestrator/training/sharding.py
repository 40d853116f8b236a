"""Runs an optimiser that needs whole tensors on the flat shards that ZeRO cuts them into."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed, nn

if TYPE_CHECKING:
    from orchestrator.training.optimizers import ParameterGroups, TensorwiseOptimizer

_MOST_STACKED = {"cpu": 1 << 19, "cuda": 1 << 26}


def hidden_matrices(learner: Any) -> list[Tensor]:
    """The layers' matrices that learn: all but the embeddings and the output layer."""
    tables = [module for module in learner.modules() if isinstance(module, nn.Embedding)]
    tables += filter(None, (learner.model.get_input_embeddings(), learner.model.get_output_embeddings()))
    others = {id(weight) for table in tables for weight in table.parameters()}
    matrices = (weight for weight in learner.parameters() if len(getattr(weight, "ds_shape", weight.shape)) == 2)
    return [weight for weight in matrices if weight.requires_grad and id(weight) not in others]


@dataclass
class Shard:
    """`count` elements of a parameter from `start` on, which lie at `offset` in a tensor that the optimiser updates."""

    name: str
    shape: tuple[int, ...]
    start: int
    count: int
    master: Tensor
    offset: int
    group: dict[str, Any]
    updates: int = 0
    moments: dict[str, Tensor] = field(default_factory=dict)
    """The optimiser's state for each of these elements."""
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """Its state for the parameter as a whole, which is the same on every rank."""

    @property
    def size(self) -> int:
        """Of the whole parameter."""
        return math.prod(self.shape)

    @property
    def weight(self) -> Tensor:
        return self.cut_from(self.master.detach())

    @property
    def gradient(self) -> Tensor:
        assert self.master.grad is not None
        return self.cut_from(self.master.grad.contiguous())

    def cut_from(self, like_master: Tensor) -> Tensor:
        return like_master.view(-1)[self.offset : self.offset + self.count]


@dataclass
class ShardGroup:
    """The ranks that hold the shards of each tensor, in order. All must make the same calls for the same tensors."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    """For matrix products that need few digits."""
    size: int = 1
    _counts: dict[tuple[str, ...], Tensor] = field(default_factory=dict)

    def sum(self, values: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.size == 1 or not values:
            return values
        totals = torch.cat([value.flatten() for value in values]).to(self.device)
        distributed.all_reduce(totals)
        parts = totals.to(values[0].device).split([value.numel() for value in values])
        return [part.view(value.shape) for part, value in zip(parts, values, strict=True)]

    def norms(self, pieces: Sequence[Tensor]) -> Sequence[Tensor]:
        """Of the whole tensors. Unlike `norm`, `sum` keeps its digits over millions of values on a CPU."""
        return [total.sqrt() for total in self.sum([piece.square().sum() for piece in pieces])]

    def map_(self, function: Callable[[Tensor], Tensor], shards: Sequence[Shard], pieces: Sequence[Tensor]) -> None:
        """Overwrites each piece with its part of `function` of the whole tensor, which one rank computes.

        `function` takes a stack of tensors of one shape.
        """
        split = self._split_tensors(shards)
        wholes = self._gather(split, pieces)
        wholes |= {index: pieces[index] for index, shard in enumerate(shards) if shard.count == shard.size}
        by_shape = defaultdict(list)
        for index, whole in wholes.items():
            by_shape[shards[index].shape].append(whole.view(shards[index].shape))
        for shape, alike in by_shape.items():
            most = max(1, _MOST_STACKED[self.device.type] // math.prod(shape))
            for some in (alike[start : start + most] for start in range(0, len(alike), most)):
                results = function(torch.stack(some).to(self.device, self.dtype))
                torch._foreach_copy_(some, results.to(some[0]).contiguous().unbind())
        self._scatter(split, wholes, pieces)

    def _split_tensors(self, shards: Sequence[Shard]) -> dict[int, list[int]]:
        """By the index of each tensor that no rank holds whole, how many of its elements each rank has."""
        if self.size == 1:
            return {}
        if (names := tuple(shard.name for shard in shards)) not in self._counts:
            own = torch.zeros(len(shards), self.size, dtype=torch.int64)
            own[:, distributed.get_rank()] = torch.tensor([shard.count for shard in shards])
            (self._counts[names],) = self.sum([own])
        rows = enumerate(self._counts[names].tolist())
        # By size, so that taking them in turns shares the work evenly.
        return dict(sorted((row for row in rows if max(row[1]) < sum(row[1])), key=lambda row: sum(row[1])))

    def _gather(self, split: dict[int, list[int]], pieces: Sequence[Tensor]) -> dict[int, Tensor]:
        if not split:
            return {}
        turns = self._turns(split)
        own = turns[distributed.get_rank()]
        sent = [[pieces[index] for index in turn] for turn in turns]
        received = self._exchange(sent, [[split[index][rank] for index in own] for rank in range(self.size)])
        return {index: torch.cat(parts) for index, *parts in zip(own, *received, strict=True)}

    def _scatter(self, split: dict[int, list[int]], wholes: dict[int, Tensor], pieces: Sequence[Tensor]) -> None:
        if not split:
            return
        turns = self._turns(split)
        parts = [wholes[index].split(split[index]) for index in turns[distributed.get_rank()]]
        sent = [[part[rank] for part in parts] for rank in range(self.size)]
        received = self._exchange(sent, [[len(pieces[index]) for index in turn] for turn in turns])
        for turn, results in zip(turns, received, strict=True):
            for index, result in zip(turn, results, strict=True):
                pieces[index].copy_(result)

    def _turns(self, split: Iterable[int]) -> list[list[int]]:
        return [list(split)[rank :: self.size] for rank in range(self.size)]

    def _exchange(self, sent: list[list[Tensor]], lengths: list[list[int]]) -> list[Sequence[Tensor]]:
        """Sends a list of vectors to each rank, and gets from each a list of these lengths."""
        nothing = torch.empty(0, device=self.device, dtype=self.dtype)
        outgoing = torch.cat([nothing, *(vector.to(nothing) for vectors in sent for vector in vectors)])
        totals = [sum(each) for each in lengths]
        incoming = nothing.new_empty(sum(totals))
        distributed.all_to_all_single(incoming, outgoing, totals, [sum(map(len, vectors)) for vectors in sent])
        return [part.split(each) for part, each in zip(incoming.split(totals), lengths, strict=True)]


class ShardedOptimizer(torch.optim.Optimizer):
    """torch's interface, which ZeRO calls with flat partitions, over an update that is told what lies in them."""

    def __init__(self, groups: ParameterGroups, defaults: dict[str, Any], rule: TensorwiseOptimizer) -> None:
        super().__init__(groups, defaults)
        self._rule = rule
        self._shards: dict[int, list[Shard]] = {}

    def reset(self, shards: Iterable[Shard], ranks: ShardGroup, updates: int) -> None:
        """Every rank lists every parameter, if only with an empty shard. The state starts at zero."""
        self._ranks, self._shards = ranks, defaultdict(list)
        for shard in shards:
            shard.updates = updates
            self._rule.allocate(shard)
            self._shards[id(shard.master)].append(shard)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        if not self._shards:  # Without ZeRO, each parameter is its own shard.
            weights = [(weight, group) for group in self.param_groups for weight in group["params"]]
            whole = (Shard("", tuple(weight.shape), 0, weight.numel(), weight, 0, group) for weight, group in weights)
            self.reset(whole, ShardGroup(weights[0][0].device), updates=0)
        for group in self.param_groups:
            masters = (master for master in group["params"] if master.grad is not None)
            if shards := [shard for master in masters for shard in self._shards[id(master)]]:
                for shard in shards:
                    shard.updates += 1
                self._rule.update(shards, group, self._ranks)
