"""How long a training's steps take, at best and at worst: measured on this machine's CPUs, and assumed for GPUs."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.objectives.base import Objective
from orchestrator.training import devices
from orchestrator.training.estimates import Estimates
from orchestrator.training.hardware import ASSUMED_CARD, WITHOUT_BF16
from orchestrator.training.random_text import random_batch
from orchestrator.training.sharding import Shard, ShardedOptimizer, ShardGroup, hidden_matrices
from orchestrator.training.sizing import Sizing


class Speed(NamedTuple):
    """Of one rank."""

    flops: float
    """Of the model's own, in a second."""
    least_pass_seconds: float
    update_seconds: float
    """The optimiser's step, and the exchange of gradients where that waits for it."""
    link_bytes: float
    """In a second, to the other ranks."""
    overlaps: bool
    """Whether they are sent while the rank computes."""


_RECOMPUTING = 4 / 3
_UNKNOWN_NETWORK_GBPS = (400, 25)


def speeds(sizing: Sizing) -> tuple[Speed, Speed]:
    """The best and the worst."""
    best, worst = _on_gpus(sizing) if sizing.hardware.has_gpus else _on_cpus(sizing)
    if sizing.nodes == 1:
        return best, worst
    # In a ring, all that a rank sends passes through each node's link once.
    fast, slow = (1e9 / 8 * (sizing.hardware.network_gbps or gbps) for gbps in _UNKNOWN_NETWORK_GBPS)
    links = [min(link, best.link_bytes) for link in (0.9 * fast, 0.6 * slow)]
    return best._replace(link_bytes=links[0]), worst._replace(link_bytes=links[1])


def step_seconds(sizing: Sizing, speed: Speed, batch_size: int, length: int) -> float:
    estimates, plan, workers = sizing.estimates, sizing.plan, sizing.workers
    tokens = length * -(-batch_size // workers)
    passes = -(-tokens // max(plan.micro_batch_tokens, length))
    flops = tokens * estimates.flops_per_token(length) * (_RECOMPUTING if plan.activation_checkpointing else 1)
    computing = max(flops / speed.flops, passes * speed.least_pass_seconds)
    # For each weight: gradients travel in fp32, from ZeRO 2 on in every pass, and ZeRO 3 gathers weights twice in one.
    width = 4 if sizing.precision == "fp32" else 2
    sent = (8, 4 + width, 4 * passes + width, passes * (4 + 2 * width))[plan.zero_stage]
    sending = sent * estimates.parameters * (workers - 1) / workers / speed.link_bytes
    return speed.update_seconds + (max(computing, sending) if speed.overlaps else computing + sending)


def _on_gpus(sizing: Sizing) -> tuple[Speed, Speed]:
    """Nothing here is measured. The best is what tuned trainers report, and narrow layers fall short of it."""
    hardware, shape = sizing.hardware, sizing.objective.spec.model_config
    card = hardware.card or ASSUMED_CARD
    peak = (devices.peak_flops(card) or 0) * hardware.share_of_card
    peak /= 1 if sizing.precision != "fp32" else 8 if card in WITHOUT_BF16 else 2
    best = peak * 0.6 * shape.hidden_size / (shape.hidden_size + 400)
    # The host takes about a millisecond to queue a layer, and an offloaded optimiser goes at the pace of its memory.
    launches = 1e-3 * shape.num_hidden_layers
    update = 2e-3 + _own_weights(sizing) * (1e-11 if sizing.train.offload == "none" else 1e-9)
    return Speed(best, launches / 2, update, 200e9, True), Speed(best / 2, 3 * launches, 5 * update, 10e9, False)


def _own_weights(sizing: Sizing) -> float:
    return sizing.estimates.parameters / (sizing.workers if sizing.plan.zero_stage else 1)


_CPU_MARGINS = (0.8, 1.25)
_GLOO_BYTES_PER_SECOND = 1e9
# What a run adds to the bare model: the data loader, DeepSpeed's hooks, and its copies of weights and gradients.
_SLOWDOWN, _SECONDS_PER_STEP, _SECONDS_PER_LAYER, _SECONDS_PER_WEIGHT = 1.15, 0.012, 0.003, 3e-9
_TRIED_LAYERS, _MOST_TRIED_PARAMETERS, _LONGEST_TRIED = 3, 100e6, 1024
_TRIED_FLOPS, _LEAST_TRIED_TOKENS, _SECONDS_TO_TRY = 5e10, 512, 0.8


def _on_cpus(sizing: Sizing) -> tuple[Speed, Speed]:
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[sizing.precision]
    threads = max(1, sizing.node_devices // sizing.per_node)
    devices.tune_allocator(torch.device("cpu"), sizing.plan.zero_stage)
    with _threads(tried_threads := min(threads, torch.get_num_threads())):
        measured = None
        with suppress(Exception):  # An objective may need its real examples, and a model all its layers.
            measured = _try_model(sizing, dtype)
        flops, update = measured or (_matrix_product_flops(dtype) / 2, 0)
    slowdown, layers = _SLOWDOWN * tried_threads / threads, sizing.objective.spec.model_config.num_hidden_layers
    flops /= slowdown
    update *= slowdown * _own_weights(sizing) / sizing.estimates.parameters
    update += _SECONDS_PER_STEP + _SECONDS_PER_LAYER * layers + _SECONDS_PER_WEIGHT * sizing.estimates.parameters
    best, worst = (Speed(flops / by, 0, update * by, _GLOO_BYTES_PER_SECOND / by, False) for by in _CPU_MARGINS)
    return best, worst


def _try_model(sizing: Sizing, dtype: torch.dtype) -> tuple[float, float] | None:
    """FLOPs in a second, and the seconds of the whole optimiser step, from a few of the model's layers."""
    objective = _with_fewer_layers(sizing.objective)
    estimates, length = Estimates(objective, sizing.train), min(sizing.estimates.longest, _LONGEST_TRIED)
    if estimates.parameters > _MOST_TRIED_PARAMETERS or objective.other_models():
        return None
    learner, flops_per_token = objective.spec.learner(), estimates.flops_per_token(length)
    weights = [weight for weight in learner.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data.uniform_(-0.03, 0.03) if weight.dim() > 1 else weight.data.fill_(0.5)
    learner.to(dtype).train().prepare_for(torch.device("cpu"), recomputes=False, compiles=False)
    tokens = min(sizing.plan.micro_batch_tokens, max(_LEAST_TRIED_TOKENS, int(_TRIED_FLOPS / flops_per_token)))
    rows = max(1, tokens // length)
    batch = devices.moved(random_batch(objective, np.arange(rows), length), torch.device("cpu"))
    passing = _seconds(lambda: torch.stack(list(learner(batch).values())).sum().backward())

    matrices = hidden_matrices(learner)
    some = matrices[: -(-len(matrices) // objective.spec.model_config.num_hidden_layers)]
    others = [weight for weight in weights if all(weight is not matrix for matrix in matrices)]
    update = partial(_update_seconds_per_weight, sizing, dtype)
    in_matrices = sizing.estimates.in_matrices
    updating = update(some, True) * in_matrices + update(others, False) * (sizing.estimates.parameters - in_matrices)
    return rows * length * flops_per_token / passing, updating


def _with_fewer_layers(objective: Objective) -> Objective:
    spec = replace(objective.spec)
    spec.model_config = copy.deepcopy(objective.spec.model_config)
    spec.model_config.num_hidden_layers = min(spec.model_config.num_hidden_layers, _TRIED_LAYERS)
    spec.objective = objective.bound_to(spec)
    return spec.objective


def _update_seconds_per_weight(sizing: Sizing, dtype: torch.dtype, weights: Sequence[Tensor], hidden: bool) -> float:
    masters = [weight.detach().float().requires_grad_() for weight in weights]
    for master in masters:
        master.grad = master.detach().clone()
    groups = [{"params": masters, "hidden": hidden, "weight_decay": sizing.train.weight_decay}]
    optimizer = sizing.train.chosen_optimizer.build(groups, sizing.train)
    if isinstance(optimizer, ShardedOptimizer):
        shards = (Shard("", tuple(one.shape), 0, one.numel(), one, 0, optimizer.param_groups[0]) for one in masters)
        optimizer.reset(shards, ShardGroup(torch.device("cpu"), dtype if dtype == torch.bfloat16 else torch.float32), 0)
    return _seconds(optimizer.step, _SECONDS_TO_TRY / 8) / sum(master.numel() for master in masters)


def _matrix_product_flops(dtype: torch.dtype) -> float:
    matrix = torch.rand(512, 512).to(dtype)
    return 2 * 512**3 / _seconds(lambda: matrix @ matrix, _SECONDS_TO_TRY / 4)


def _seconds(work: Callable[[], object], allowed: float = _SECONDS_TO_TRY) -> float:
    work()  # The first time, memory is allocated and kernels are chosen.
    times: list[float] = []
    while sum(times) < allowed:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
