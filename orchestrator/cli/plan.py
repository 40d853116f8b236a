"""`orchestrator plan`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import orchestrator
from orchestrator.cli.options import ConfigArgument, Json, Overrides, Until, show
from orchestrator.cli.words import printable, size


def plan(config: ConfigArgument, overrides: Overrides = None, until: Until = None, as_json: Json = False) -> None:
    """Check the config, and say what would run, why, and what it needs."""
    loaded = orchestrator.load(config, overrides)

    from orchestrator.pipeline.forecast import forecast

    result = forecast(loaded, until)
    show(result, "\n".join(_describe(result)), as_json)


def _describe(result: dict[str, Any]) -> Iterator[str]:
    yield f"Run: {result['run']}\n"
    for stage, entry in result["stages"].items():
        yield printable(f"  {stage:<10} {'cached' if entry['cached'] else 'will run: ' + entry['reason']}")
    if result["parameters"]:
        yield f"\nModel: {result['parameters']:,} parameters"
    if "memory" in result:
        if result["tokens"]:
            yield f"Training: {result['steps']:,} steps, {result['tokens']:,} tokens, {result['flops']:.2e} FLOPs"
        else:
            yield "Training: the budget is in epochs, so its size is known once the tokens stage has run"
        host = size(result["checkpoint_host_bytes"])
        yield f"Checkpoint: {size(result['checkpoint_bytes'])}; each worker keeps {host} of host memory for saving"
        available = size(result["device_memory_bytes"])
        yield f"\nMemory per worker ({result['workers']} × {result['device']} with {available}, {result['precision']})"
        for stage, entry in result["memory"].items():
            marks = ["fits" if entry["fits"] else "does not fit"] + ["chosen"] * (int(stage) == result["zero_stage"])
            yield f"  ZeRO {stage}  {size(entry['bytes']):>8}  {', '.join(marks)}"
    yield from (f"\nWarning: {warning}" for warning in result["warnings"])
