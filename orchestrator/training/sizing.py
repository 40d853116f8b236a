"""The training's part of `plan`: how large it is, whether it fits, and what would."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from orchestrator.config.schema import Config
from orchestrator.config.training import TrainConfig
from orchestrator.models.building import count_parameters
from orchestrator.objectives.base import Objective
from orchestrator.objectives.order import epoch_slots, part_weights
from orchestrator.objectives.packing import count_sequences
from orchestrator.pretrained.steps import config_of
from orchestrator.steps.result import Result
from orchestrator.tokenization.shards import parts_of
from orchestrator.training import devices
from orchestrator.training.estimates import Estimates
from orchestrator.training.planned import planned_objective
from orchestrator.training.steps import settings_of, source_weights
from orchestrator.training.timeline import Timeline

_MOST_WORKERS = 1 << 16


def size_up(config: Config, finished: Mapping[str, Result | None]) -> dict[str, Any]:
    """`finished` has the results that exist, by the name of their step."""
    if config.train is None and config.model.pretrained:  # It need not be a model that we can train.
        return {"parameters": count_parameters(config_of(config.model.pretrained, config.store, "model.pretrained"))}
    objective = planned_objective(config, finished)
    estimates = Estimates(objective, config.train or TrainConfig())
    if config.train is None:
        return {"parameters": estimates.parameters}

    train, here = config.train, devices.likely_device()
    workers = train.workers.min if train.workers else max(1, torch.cuda.device_count())
    # A stated memory describes a cluster's GPUs, since this machine's own is known without being told.
    device = "cuda" if train.device_memory_gb else here.type
    available = int(train.device_memory_gb * 1e9) if train.device_memory_gb else devices.memory_bytes(here, workers)
    fast_bf16 = bool(train.device_memory_gb) or devices.has_fast_bf16(here)
    precision = train.precision if train.precision != "auto" else "bf16" if fast_bf16 else "fp32"
    chosen = estimates.choose_stage(workers, precision, device, available)
    memory = {
        str(stage): {
            "bytes": estimates.memory(stage, workers, precision, device),
            "fits": estimates.fits(stage, workers, precision, device, available),
        }
        for stage in range(4)
    }
    warnings = []
    if not memory[str(chosen)]["fits"]:
        remedy = next(_remedies(objective, workers, precision, device, available), "a smaller model or sequence")
        warnings.append(f"this run will not fit in memory at ZeRO {chosen}. What would: {remedy}")
    return {
        "parameters": estimates.parameters,
        **_budget(objective, estimates, finished.get("tokens")),
        "checkpoint_bytes": estimates.checkpoint_bytes,
        "checkpoint_host_bytes": estimates.checkpoint_bytes // workers,
        "workers": workers,
        "device": "GPU" if device == "cuda" else "CPU",
        "device_memory_bytes": available,
        "precision": precision,
        "zero_stage": chosen,
        "memory": memory,
        "warnings": warnings,
    }


def _budget(objective: Objective, estimates: Estimates, tokens: Result | None) -> dict[str, Any]:
    train, epoch_tokens = estimates.train, 0
    if tokens:
        parts = parts_of(tokens, "train")
        sizes = count_sequences(parts, objective.cut(train.sequence_length))
        weights = part_weights(parts, source_weights(objective.config), train.language_exponent)
        epoch_tokens = int(epoch_slots(sizes, weights).sum()) * train.sequence_length
    elif not train.steps and not train.tokens:
        return {"steps": None, "tokens": None, "flops": None}
    timeline = Timeline.of(train, epoch_tokens)
    return {
        "steps": timeline.steps,
        "tokens": timeline.tokens_after(timeline.steps),
        "flops": estimates.flops(timeline),
    }


def _remedies(objective: Objective, workers: int, precision: str, device: str, available: int) -> Iterator[str]:
    """Sets of overrides that fit, the mildest first."""
    train = settings_of(objective.config)
    sharded: dict[str, Any] = {"zero_stage": "auto"}
    recomputed = sharded | {"activation_checkpointing": True}
    frugal = recomputed | {"micro_batch_size": 1}
    options = [Estimates(objective, train.model_copy(update=changes)) for changes in (sharded, recomputed, frugal)]
    count = workers
    while count <= _MOST_WORKERS:
        for estimates in options:
            stage = estimates.choose_stage(count, precision, device, available)
            if estimates.fits(stage, count, precision, device, available):
                changed = [
                    key
                    for key in frugal
                    if key != "zero_stage" and getattr(estimates.train, key) != getattr(train, key)
                ]
                settings = {"workers": count, "zero_stage": stage} | {key: frugal[key] for key in changed}
                yield " ".join(f"train.{key}={str(value).lower()}" for key, value in settings.items())
        count *= 2
