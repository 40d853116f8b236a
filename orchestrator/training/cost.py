"""What a training costs: wall time, device hours, requeues under a time limit, and room in the store."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from orchestrator.training.epochs import tokens_in
from orchestrator.training.hardware import ASSUMED_CARD
from orchestrator.training.schedule import Schedule
from orchestrator.training.sizing import Sizing
from orchestrator.training.speed import Speed, speeds, step_seconds

# At best and at worst, by whether it is on GPUs: starting Ray and the ranks, and there also compiling.
_SECONDS_TO_START = {False: (22, 36), True: (60, 300)}
_STORE_BYTES_PER_SECOND = (300e6, 50e6)
"""For each rank."""


def cost_of(sizing: Sizing, done: int, measure: bool) -> dict[str, Any]:
    """Of the steps after `done`. Each range is a `low` and a `high`. On CPUs there is no time without `measure`."""
    schedule, hardware = sizing.schedule, sizing.hardware
    result: dict[str, Any] = dict.fromkeys(("seconds", "gpu_hours", "cpu_hours", "requeues", "storage"))
    result |= {"assumed": [], "warnings": [], "problems": []}
    if schedule is None:
        return result
    done = max(done, schedule.origin.step if schedule.origin else 0)
    result["storage"] = _storage(sizing, schedule)
    if not (hardware.has_gpus or (measure and sizing.fits and sizing.per_node <= sizing.node_devices)):
        return result

    seconds: list[float] = []
    requeues: list[float] = []
    for end, speed in enumerate(speeds(sizing)):
        saving = sizing.estimates.checkpoint_bytes / sizing.workers / _STORE_BYTES_PER_SECOND[end]
        starting, working = (
            _SECONDS_TO_START[bool(hardware.has_gpus)][end] + saving,
            _seconds(sizing, schedule, speed, done),
        )
        step = max(step_seconds(sizing, speed, one.batch_size, one.sequence_length) for one in schedule.segments)
        in_a_job = (hardware.job_seconds or math.inf) - starting
        if in_a_job < step and end == 0:
            result["problems"].append(
                f"the time limit leaves no room to start and take a step, {starting + step:,.0f} s"
            )
        requeues.append(max(1, math.ceil(working / max(in_a_job, step))) - 1)
        seconds.append(working + (1 + requeues[-1]) * starting)
    if hardware.job_seconds and requeues[1] > hardware.max_requeues:
        count = f"{'will' if requeues[0] > hardware.max_requeues else 'may'} reach its time limit"
        again = f" {requeues[0]:,} to {requeues[1]:,} times, with {hardware.max_requeues} requeues allowed"
        result["warnings"].append(
            f"the job {count}{again * bool(hardware.max_requeues)}. Submitting it again resumes it"
        )

    used = sizing.workers if hardware.has_gpus and not hardware.nodes else sizing.nodes * sizing.node_devices
    held = (hardware.is_allocated and hardware.devices) or used
    if hardware.has_gpus and hardware.is_allocated and sizing.workers < held:
        result["warnings"].append(f"train.workers leaves {held - sizing.workers} of the job's {held} GPUs idle")
    hours = [held * value / 3600 for value in seconds]
    ranges = {"seconds": seconds, "gpu_hours" if hardware.has_gpus else "cpu_hours": hours}
    ranges |= {"requeues": requeues} if hardware.job_seconds and hardware.max_requeues else {}
    result |= {name: {"low": low, "high": high} for name, (low, high) in ranges.items()}
    return result | {"assumed": list(_assumptions(sizing))}


def _seconds(sizing: Sizing, schedule: Schedule, speed: Speed, done: int) -> float:
    train, segments = sizing.train, schedule.segments
    lasts = [segment.first - 1 for segment in segments[1:]] + [schedule.steps]
    training = sum(
        max(0, last - max(done, segment.first - 1))
        * step_seconds(sizing, speed, segment.batch_size, segment.sequence_length)
        for segment, last in zip(segments, lasts, strict=True)
    )
    held_out = train.validation_sequences * train.sequence_length
    if tokens_in(tokens := sizing.finished.get("tokens")) and tokens:
        held_out = min(held_out, tokens.summary["tokens"]["validation"])
    # The last step is scored twice, and a forward pass takes a third of the FLOPs.
    validations = 1 + math.ceil((schedule.steps - done) / schedule.validation_interval(held_out))
    flops = validations * held_out * sizing.estimates.flops_per_token(train.sequence_length) / 3
    return training + flops / sizing.workers / speed.flops


def _storage(sizing: Sizing, schedule: Schedule) -> dict[str, int | None]:
    """In bytes, but for the count of checkpoints."""
    config, settings = sizing.config, sizing.config.checkpoint
    every = config.evaluate and config.evaluate.every_steps
    permanent = {*settings.milestones, *filter(None, [schedule.decay_start])}
    kept = sum(step < schedule.steps for step in permanent) + ((schedule.steps - 1) // every if every else 0)
    # The oldest goes only once the next is whole.
    count = min(schedule.steps, kept + settings.keep + settings.keep_best + 1)
    tokens = tokens_in(sizing.finished.get("tokens"))
    return {
        "most_checkpoints": count,
        "checkpoints": count * sizing.estimates.checkpoint_bytes,
        "export": 4 * sizing.estimates.parameters,
        "tokens": tokens and tokens * (2 if sizing.objective.vocabulary.size <= 1 << 16 else 4),
    }


def _assumptions(sizing: Sizing) -> Iterator[str]:
    hardware = sizing.hardware
    if not hardware.has_gpus and not sizing.is_here:
        yield "CPUs like this machine's" + " and no GPUs (gpu_model)" * (hardware.has_gpus is None)
    if hardware.has_gpus and not hardware.card:
        yield f"the speed of an {ASSUMED_CARD} (gpu_model)"
    if hardware.has_gpus and not (hardware.stated_gpu_bytes or sizing.train.device_memory_gb):
        yield f"{sizing.available / 1e9:g} GB on each GPU (gpu_memory)"
    if sizing.nodes > 1 and not hardware.network_gbps:
        yield "a network of 25 to 400 Gbit/s (network_gbps)"
