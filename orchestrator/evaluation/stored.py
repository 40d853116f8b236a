"""The models that a run has left, from its address alone. torch is imported only when one is opened."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from orchestrator.config.evaluate import FINE_TUNED, Task
from orchestrator.errors import InputError, did_you_mean
from orchestrator.evaluation.breakdown import read_breakdown
from orchestrator.evaluation.examples import TaskFormat
from orchestrator.evaluation.scores import at_best_rate, best_of
from orchestrator.evaluation.steps import TRIAL_KIND, files_by_key, find_task_files
from orchestrator.evaluation.tasks.base import Setup, SupervisedModel, TaskModel
from orchestrator.export.model_card import CARD
from orchestrator.export.task_card import task_card
from orchestrator.pretrained import CONFIG
from orchestrator.steps.step import Result, StoredRun

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class StoredModel:
    task: Task
    trial: Result
    model: Result
    """The trial, or the model that it scored as it is."""
    setup: Setup

    @property
    def layout(self) -> TaskFormat:
        stored = self.trial.summary.get("layout") or {"text": ("text",)} | self.task.own_columns(TaskFormat())
        return TypeAdapter(TaskFormat).validate_python(stored)

    def with_pooling(self, **changes: Any) -> StoredModel:
        return replace(self, setup=replace(self.setup, pooling=self.setup.pooling | changes))

    def open(self, device: torch.device) -> TaskModel:
        from orchestrator.evaluation.dataset import Dataset, read_dataset
        from orchestrator.evaluation.models import local_folder

        task = self.task
        with local_folder(self.model, f"{FINE_TUNED}/" * bool(self.trial.summary["training"])) as folder:
            model_class = task.model_class_for(folder)
            if issubclass(model_class, SupervisedModel):
                return model_class.restore(folder, task, replace(self.setup), device)  # type: ignore[arg-type]
            data = Dataset([], [], {}, [], False, self.layout, {})
            if "train" in task.splits:  # A prompt's solved examples.
                data = read_dataset(task, "task", files_by_key(find_task_files(task, "task")))
            return model_class.open(folder, task, data, self.trial.summary["seed"] or 0, device)


class Models:
    def __init__(self, address: str) -> None:
        self.run, self._address = StoredRun.open(address), address
        by_task: dict[str, list[Result]] = {}
        for name, record in self.run.lock.steps.items():
            if record["kind"] == TRIAL_KIND and name.split(".")[1] == "model" and (found := self.run.result(name)):
                by_task.setdefault(name.split(".")[2], []).append(found)
        best = {task: best_of(chosen) for task, found in by_task.items() if (chosen := at_best_rate(found))}
        self.trials = {
            task: one for task, one in best.items() if not one.summary["training"] or one.files_under(FINE_TUNED)
        }
        """For each task that has a model, the finished trial that did best on its development split."""

    @property
    def pretrained(self) -> Result | None:
        """The run's export, or the model that it evaluates."""
        return self.run.result("export" if "train" in self.run.lock.steps else "pretrained")

    def trial(self, task: str) -> Result:
        if task not in self.trials:
            hint = did_you_mean(task, self.trials) if self.trials else "it has none"
            raise InputError(f"{self._address} has no finished task '{task}' with a model; {hint}")
        return self.trials[task]

    def model(self, task: str) -> StoredModel:
        trial, steps = self.trial(task), self.run.lock.steps
        scored = next(name for name in steps if steps[name]["fingerprint"] == trial.manifest["needs"][0])
        if (model := trial if trial.summary["training"] else self.run.result(scored)) is None:
            raise InputError("the model that this run scored is no longer in the store")
        settings = self.run.lock.config["evaluate"]["tasks"][task]
        setup = Setup(**{key: value for key, value in trial.summary.get("setup", {}).items() if key in vars(Setup())})
        return StoredModel(Task.choose(settings["kind"], settings), trial, model, setup)

    def pull(self, task: str, target: Path) -> None:
        """The card is written anew, since a trial knows neither its task's name nor that of its model."""
        trial, config = self.trial(task), self.run.lock.config
        if not (files := trial.folder(f"{FINE_TUNED}/")):
            raise InputError(f"'{task}' scored the model as it is, so nothing was fine-tuned")
        # Another model's files would be read as this one's.
        if others := {path.name for path in target.glob("[!.]*")} - {name.split("/")[0] for name in [*files, CARD]}:
            raise InputError(f"{target} already holds {min(others)}: name a new or empty folder")
        for name, file in files.items():
            file.download(target / name)
        base = None if config.get("train") else config["model"]["pretrained"]
        card = task_card(trial.summary, json.loads(files[CONFIG].read()), read_breakdown(trial), task, base)
        (target / CARD).write_text(card, "utf-8")
