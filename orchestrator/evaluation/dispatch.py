"""The driver's side of a trial: it hands the work to one worker, and watches."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestrator.config.evaluate import TaskConfig
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.evaluation.steps import TRIAL_KIND, Trial, files_by_key
from orchestrator.steps.importing import heavy_imports
from orchestrator.steps.job import WORK, Job
from orchestrator.steps.result import Result
from orchestrator.store.filesystem import is_local
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.store.inputs import InputFile
from orchestrator.store.retries import patience

MODEL = "model"
"""The folder of a trial's result that holds the fine-tuned model."""

_STATUS = f"{WORK}/status.json"
_PARTS = 1000


@dataclass(frozen=True)
class Order:
    trial: Trial
    task: TaskConfig
    files: dict[str, list[InputFile]]
    models: dict[str, tuple[Result, str]]
    """The `model`, and any `teacher` and `augmenter`: a result, and the folder in it."""
    output: Folder

    def __call__(self) -> tuple[dict[str, Any], dict[str, StoredFile]]:
        with heavy_imports():
            from orchestrator.evaluation.trial import run_trial  # On the worker only: it takes seconds.

        return run_trial(self), self.output.written


class StatusFile:
    """How far a trial is. Neither end looks at it often, and neither fails when the store does."""

    def __init__(self, output: Folder) -> None:
        self._folder, self._due = Folder(output.url, output.fence), 0.0
        self._latest: tuple[float, str] = (0.0, "")

    def write(self, share: float, detail: str) -> None:
        if self._is_due():
            with patience(0), suppress(OSError, OrchestratorError):
                self._folder.write_json(_STATUS, [share, detail])

    def read(self) -> tuple[float, str]:
        if self._is_due():
            with patience(0), suppress(OSError, OrchestratorError):
                self._latest = self._folder.read_json(_STATUS) or self._latest
        return self._latest

    def _is_due(self) -> bool:
        if time.monotonic() < self._due:
            return False
        self._due = time.monotonic() + (2 if is_local(self._folder.url) else 10)
        return True


def build(job: Job) -> dict[str, Any]:
    trial: Trial = job.step.argument
    needs = [job.needs[need.name] for need in job.step.needs]
    places = [(need, f"{MODEL}/" if need.manifest.get("kind") == TRIAL_KIND else "") for need in needs]
    models, status = dict(zip(("model", "teacher", "augmenter"), places, strict=False)), StatusFile(job.output)
    order = Order(trial, trial.task_in(job.config), files_by_key(job.inputs), models, job.output)

    def poll() -> None:
        share, detail = status.read()
        job.progress.update(int(share * _PARTS), detail)

    job.progress.begin(trial.title, _PARTS)
    try:
        summary, files = job.compute.call(order, job.side_by_side, poll)
    except InputError as error:
        whose = "" if trial.subject == "model" else f"with the {trial.subject}, "
        raise InputError(f"{whose}{error}", error.key or trial.key) from None
    job.output.written.update(files)
    return summary
