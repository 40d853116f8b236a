"""What `plan` reports. It changes nothing, starts no cluster and creates no weights."""

from __future__ import annotations

from typing import Any

from orchestrator.config.compatibility import missing_files
from orchestrator.config.schema import Config
from orchestrator.pipeline.planning import Plan, blaming, make_plan
from orchestrator.pipeline.remarks import remarks_on


def forecast(config: Config, until: str | None = None) -> dict[str, Any]:
    plan = make_plan(config, until)
    stages = {
        stage: {"cached": planned.result is not None, "url": planned.url, "reason": _reason(plan, stage)}
        for stage, planned in plan.stages.items()
    }
    result: dict[str, Any] = {"run": config.run_url, "parameters": None, "stages": stages, "warnings": []}
    lacking = [f"{key} {message}" for key, message, _ in missing_files(config)]
    with blaming(config):
        for planned in () if lacking else plan.missing:
            planned.step.check()
        if config.train or "model" in config.model_fields_set:
            from orchestrator.training.sizing import size_up

            finished = {name: planned.result for name, planned in plan.steps.items()}
            result |= size_up(config, finished)
    result["warnings"] += [*lacking, *remarks_on(plan), *(note for one in plan.missing for note in one.step.notes)]
    if warning := plan.abandoned_work():
        result["warnings"].append(warning)
    return result


def _reason(plan: Plan, stage: str) -> str | None:
    if plan.steps[stage].result:
        return None
    if stage == "train" and (step := plan.unfinished_training(plan.lock(unfinished=True))):
        return f"it resumes from step {step}"
    return "; ".join(plan.causes(stage)) or "it is not in the store yet"
