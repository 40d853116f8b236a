"""Finds the models of a run from its address. It imports nothing heavy."""

from __future__ import annotations

from dataclasses import dataclass

from orchestrator.errors import InputError
from orchestrator.evaluation.dispatch import MODEL
from orchestrator.evaluation.steps import TRIAL_KIND
from orchestrator.steps.lock import Lock, step_url
from orchestrator.steps.result import Result
from orchestrator.store.filesystem import absolute
from orchestrator.store.retries import first_contact


@dataclass
class Models:
    pretrained: Result | None
    """The run's export, or the model that it evaluates."""
    trials: dict[str, Result]
    """For each task that has a model with a head, the finished trial that did best on its development split."""


def find_models(run: str) -> Models:
    run = absolute(run).rstrip("/")
    with first_contact(f"{run} cannot be read"):
        steps = Lock.read(run).steps
    if not steps:
        raise InputError(f"{run} is no run: it has no lock.json. A run's address is <store>/runs/<name>")

    def result(name: str) -> Result | None:
        return Result.open(step_url(run.rsplit("/", 2)[0], steps[name]["kind"], steps[name]["fingerprint"]))

    by_task: dict[str, list[Result]] = {}
    subject = "export"
    for name, record in steps.items():
        if record["kind"] == TRIAL_KIND and name.split(".")[1] == "model":
            subject = next(other for other in steps if steps[other]["fingerprint"] == record["needs"][0])
            found = result(name)
            if found and "setup" in found.summary and (not found.summary["training"] or found.files_under(MODEL)):
                by_task.setdefault(name.split(".")[2], []).append(found)
    best = {task: max(found, key=lambda one: one.summary["dev_score"] or 0) for task, found in by_task.items()}
    return Models(result(subject) if subject in steps else None, best)
