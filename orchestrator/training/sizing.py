"""The training's part of `plan`: how large it is, whether it fits, and what would."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from orchestrator.config.schema import Config
from orchestrator.objectives.order import epoch_slots, part_weights
from orchestrator.objectives.packing import count_sequences
from orchestrator.objectives.table import objective_of
from orchestrator.steps.result import Result
from orchestrator.tokenization.shards import parts_of
from orchestrator.tokenization.special import Vocabulary
from orchestrator.training import devices
from orchestrator.training.estimates import Estimates, planned_model
from orchestrator.training.steps import settings_of, source_weights
from orchestrator.training.timeline import Timeline

_MOST_WORKERS = 1 << 16


def size_up(config: Config, tokenizer: Result | None, tokens: Result | None) -> dict[str, Any]:
    vocabulary = Vocabulary(**tokenizer.summary["vocabulary"]) if tokenizer else None
    model = planned_model(config, vocabulary)
    estimates = Estimates(config, model)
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
        remedy = next(_remedies(config, model, workers, precision, device, available), "a smaller model or sequence")
        warnings.append(f"this run will not fit in memory at ZeRO {chosen}. What would: {remedy}")
    return {
        "parameters": estimates.parameters,
        **_budget(config, estimates, tokens, model.vocab_size),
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


def _budget(config: Config, estimates: Estimates, tokens: Result | None, vocabulary_size: int) -> dict[str, Any]:
    train, epoch_tokens = settings_of(config), 0
    if tokens:
        parts = parts_of(tokens, "train")
        sizes = count_sequences(parts, objective_of(config, Vocabulary(vocabulary_size)).cut(train.sequence_length))
        weights = part_weights(parts, source_weights(config), train.language_exponent)
        epoch_tokens = int(epoch_slots(sizes, weights).sum()) * train.sequence_length
    elif not train.steps and not train.tokens:
        return {"steps": None, "tokens": None, "flops": None}
    timeline = Timeline.of(train, epoch_tokens)
    total = timeline.tokens_after(timeline.steps)
    ends = [stretch.tokens_before for stretch in timeline.stretches[1:]] + [total]
    flops = sum(
        (end - stretch.tokens_before) * estimates.flops_per_token(stretch.sequence_length)
        for stretch, end in zip(timeline.stretches, ends, strict=True)
    )
    return {"steps": timeline.steps, "tokens": total, "flops": flops}


def _remedies(config: Config, model: Any, workers: int, precision: str, device: str, available: int) -> Iterator[str]:
    """Sets of overrides that fit, the mildest first."""
    train = settings_of(config)
    sharded: dict[str, Any] = {"zero_stage": "auto"}
    recomputed = sharded | {"activation_checkpointing": True}
    frugal = recomputed | {"micro_batch_size": 1}
    options = [
        Estimates(config.model_copy(update={"train": train.model_copy(update=changes)}), model)
        for changes in (sharded, recomputed, frugal)
    ]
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
