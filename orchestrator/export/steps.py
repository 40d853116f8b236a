"""What the `export` stage depends on."""

from __future__ import annotations

from orchestrator.steps.step import Step


def export_step(train: Step, tokens: Step) -> Step:
    return Step(
        name="export",
        stage="export",
        kind="export",
        version=2,
        settings={},
        build="orchestrator.export.build:build",
        needs=(train, tokens),
    )
