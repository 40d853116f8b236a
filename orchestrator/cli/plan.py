"""`orchestrator plan`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import orchestrator
from orchestrator.cli.options import ConfigArgument, Json, Overrides, Until, show
from orchestrator.cli.words import printable, size
from orchestrator.errors import InputError


def plan(config: ConfigArgument, overrides: Overrides = None, until: Until = None, as_json: Json = False) -> None:
    """Check a config or a study, and say what would run, why, and what it needs."""
    from orchestrator.config.study import is_study

    if is_study(config):
        from orchestrator.studies.forecast import forecast_study
        from orchestrator.studies.loading import load_study

        if until:
            raise InputError("--until is for a config: a study needs every stage")
        result = forecast_study(load_study(config, overrides))
        return show(result, "\n".join(map(printable, _describe_study(result))), as_json)

    loaded = orchestrator.load(config, overrides)

    from orchestrator.pipeline.forecast import forecast

    result = forecast(loaded, until)
    return show(result, "\n".join(_describe(result)), as_json)


def _describe_study(result: dict[str, Any]) -> Iterator[str]:
    yield from (f"Study: {result['study']}", "")
    for stage, entry in result["stages"].items():
        yield f"  {stage:<10} {'cached' if entry['cached'] else str(entry['to_build']) + ' to build'}"
    yield ""
    names = [run["run"].rpartition("/")[2] for run in result["runs"]]
    for name, run in zip(names, result["runs"], strict=True):
        budget = f", {run['tokens']:,} tokens, {run['flops']:.2e} FLOPs" if run["tokens"] else ""
        state = "cached  " if run["cached"] else "will run"
        yield f"  {name:<{max(map(len, names))}}  {state}  {run['parameters']:,} parameters{budget}"
    yield from ("", f"Compared on: {result['metric'] or 'task scores'}")
    yield from (f"Warning: {warning}" for warning in result["warnings"])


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
