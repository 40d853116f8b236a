"""What the `report` stage depends on."""

from __future__ import annotations

from collections.abc import Iterable

from orchestrator.config.schema import Config
from orchestrator.steps.step import Step


def report_step(config: Config, stages: Iterable[Step]) -> Step:
    """`stages` are the last steps of the stages to report on. Those that they need are covered too."""
    return Step(
        name="report",
        stage="report",
        kind="report",
        version=2,
        settings={"reasons": config.reasons, "published": config.published and config.published.citation},
        build="orchestrator.report.runs:build",
        needs=tuple(step for step in stages if step.name in ("export", "evaluate")),
    )
