"""What the driver hands to the ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.config.schema import Config
from orchestrator.steps.importing import heavy_imports
from orchestrator.steps.result import Result
from orchestrator.store.folder import Folder


@dataclass(frozen=True)
class Assignment:
    config: Config
    needs: Mapping[str, Result]
    """All that the step needs, by name."""
    output: Folder
    attempt: str
    parent: str | None = None
    """The URL of the checkpoint that `train.continue_from` names."""

    def __call__(self) -> None:
        # Imported on the ranks only: the driver and Ray Train's controller would each spend seconds on it.
        with heavy_imports():
            from orchestrator.training.rank import run_rank

        run_rank(self)
