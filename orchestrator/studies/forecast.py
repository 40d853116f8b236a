"""What `plan` reports of a study."""

from __future__ import annotations

from typing import Any

from orchestrator.pipeline.planning import blaming
from orchestrator.studies.arms import Arms
from orchestrator.studies.fairness import confounders
from orchestrator.studies.study import Study


def forecast_study(study: Study) -> dict[str, Any]:
    from orchestrator.training.sizing import size_up

    arms = Arms(study, restart=False)
    arms.check()
    runs, sizes, builds = [], {}, dict[str, set[str]]()
    for arm in arms:
        plan, label = arm.run.plan, arm.variant.label
        if label not in sizes:
            with blaming(arm.config):
                sizes[label] = size_up(arm.config, {name: planned.result for name, planned in plan.steps.items()})
        entry = {"run": arm.address, "levels": arm.variant.levels, "seed": arm.config.seed, "cached": arm.is_finished}
        runs.append(entry | {key: sizes[label][key] for key in ("parameters", "steps", "tokens", "flops")})
        for stage, planned in plan.stages.items():
            is_borrowed = stage == "tokenizer" and study.protocol.shares_tokenizer
            builds.setdefault(stage, set())
            if planned.result is None and not (is_borrowed and arm.variant is not study.variants[0]):
                builds[stage].add(planned.url)
    too_large = [f"'{label}': {warning}" for label, size in sizes.items() for warning in size["warnings"]]
    return {
        "study": study.address,
        "parameters": runs[0]["parameters"],
        "metric": study.protocol.metric or study.protocol.loss,
        "stages": {stage: {"cached": not urls, "to_build": len(urls)} for stage, urls in builds.items()},
        "runs": runs,
        "warnings": [*study.protocol.warnings, *confounders(study), *too_large],
    }
