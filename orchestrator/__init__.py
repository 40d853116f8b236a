"""One YAML file takes raw web pages to a pretrained, exported language model.

The public Python interface is the names in `__all__`, and `orchestrator.plugins`. Other modules may change.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError, OrchestratorError, StoppedError

if TYPE_CHECKING:
    from orchestrator.config.schema import Config

__all__ = ["InputError", "OrchestratorError", "StoppedError", "load", "load_model", "run"]


def load(config: str | os.PathLike[str], overrides: Iterable[str] | Mapping[str, Any] | None = None) -> Config:
    """Reads and checks a config: a file, a URL or the name of a shipped one. Its keys are the result's attributes.

    `overrides` are `"train.steps=100"` strings, or a mapping such as `{"train.steps": 100}`.
    Raises InputError, which lists every mistake.
    """
    from orchestrator.config import loading

    return loading.load(config, overrides)


def run(config: Config | str | os.PathLike[str], *, until: str | None = None, restart: bool = False) -> dict[str, Any]:
    """Builds what is missing and resumes what was cut off. Returns what `orchestrator run --json` prints."""
    from orchestrator.pipeline.running import Run
    from orchestrator.steps.job import Progress

    return Run(load(config) if isinstance(config, str | os.PathLike) else config, until, restart).execute(Progress())


def load_model(folder: str | os.PathLike[str]) -> Any:
    """Loads a local export as the class that it was trained as, also where transformers has none."""
    from orchestrator.models.loading import load_export

    return load_export(os.fspath(folder))
