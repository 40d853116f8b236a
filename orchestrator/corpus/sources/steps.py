"""The steps that leave each source's raw text."""

from __future__ import annotations

from orchestrator.config.schema import Config
from orchestrator.corpus.sources.kinds import kind_of
from orchestrator.steps.step import Step


def source_steps(config: Config) -> list[Step]:
    """One step for each entry of `corpus.sources`, in order."""
    assert config.corpus
    kinds = [kind_of(config, index) for index in range(len(config.corpus.sources))]
    return [
        Step(
            name=f"extract-{kind.index}",
            stage="corpus",
            kind="extract",
            version=2,
            settings=kind.settings(),
            build="orchestrator.corpus.sources.extract:build",
            needs=kind.needs(),
            find_inputs=kind.find_inputs,
            notes=kind.notes,
            argument=kind.index,
            config_key=kind.key(),
        )
        for kind in kinds
    ]
