"""What the `evaluate` stage depends on."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

from orchestrator.config.evaluate import EvaluateConfig, TaskConfig
from orchestrator.config.schema import Config
from orchestrator.pretrained.steps import pretrained_step
from orchestrator.steps.step import Step
from orchestrator.store.inputs import InputFile, find_files

SCORES, DETAILS = "scores.json", "details.json"
DETAILS_FORMAT = 1
TRIAL_KIND = "trial"

# In place of a task's name, which is in no fingerprint: a task can be renamed, or shared between runs.
_ANY_TASK = "evaluate.tasks.*"
_HEADING = "task file "


class Trial(NamedTuple):
    """One model on one task, with one seed."""

    subject: str
    """`model`, `baseline` or `teacher`."""
    task: str
    seed: int | None
    """None where nothing is left to chance."""

    @property
    def key(self) -> str:
        return f"evaluate.tasks.{self.task}"

    @property
    def title(self) -> str:
        seed = "" if self.seed is None else f" seed {self.seed}"
        return f"{self.task}{seed}{f' ({self.subject})' * (self.subject != 'model')}"

    @property
    def step_name(self) -> str:
        return f"evaluate.{self.subject}.{self.task}.{self.seed or 0}"

    def task_in(self, config: Config) -> TaskConfig:
        """Only the model is a student. Its teacher learns at the usual rate, and the baseline as the task says."""
        task = settings_of(config).tasks[self.task]
        if self.subject == "model" or not task.distillation:
            return task
        own = {"epochs": task.distillation.teacher_epochs, "learning_rate": None, "export": True}
        return task.model_copy(update={"distillation": None} | (own if self.subject == "teacher" else {}))


def settings_of(config: Config) -> EvaluateConfig:
    assert config.evaluate is not None
    return config.evaluate


def evaluate_step(config: Config, model: Step, baseline: Step | None) -> Step:
    """The result of `model` and of `baseline` is a folder that `from_pretrained` loads."""
    subjects = {"model": model} | ({"baseline": baseline} if baseline else {})
    tasks = settings_of(config).tasks
    trials = tuple(trial for name in tasks for trial in _trial_steps(config, name, subjects))
    return Step(
        name="evaluate",
        stage="evaluate",
        kind="evaluate",
        version=1,
        settings={"evaluate.tasks": [trial.argument.title for trial in trials]},
        build="orchestrator.evaluation.comparison:build",
        needs=trials,
    )


def _trial_steps(config: Config, name: str, subjects: dict[str, Step]) -> Iterator[Step]:
    evaluate, key = settings_of(config), f"evaluate.tasks.{name}"
    task = evaluate.tasks[name]
    seeds = range(config.seed, config.seed + (task.seeds or evaluate.seeds)) if task.is_random else [None]
    find_inputs, check = cache(partial(find_task_files, task, key)), cache(partial(_check, task, key))

    def step(trial: Trial, *needs: Step) -> Step:
        return Step(
            name=trial.step_name,
            stage="evaluate",
            kind=TRIAL_KIND,
            version=2,
            settings=trial.task_in(config).identity(_ANY_TASK) | {"seed": trial.seed},
            build="orchestrator.evaluation.dispatch:build",
            needs=needs,
            find_inputs=find_inputs,
            argument=trial,
            config_key=key,
            check=check,
            side_by_side=True,
        )

    def bring_in(setting: str, source: str) -> Step:
        return pretrained_step(
            f"evaluate.{setting}.{name}", source, f"{key}.distillation.{setting}", "evaluate", store=config.store
        )

    helpers = []
    if settings := task.distillation:
        teacher = bring_in("teacher", settings.teacher)
        helpers.append(step(Trial("teacher", name, config.seed), teacher) if settings.teacher_epochs else teacher)
        if settings.augment:
            helpers.append(bring_in("augment_with", settings.augment_with) if settings.augment_with else teacher)
    for subject, model in subjects.items():
        yield from (step(Trial(subject, name, seed), model, *helpers * (subject == "model")) for seed in seeds)


def find_task_files(task: TaskConfig, key: str) -> list[InputFile]:
    """Each key's files follow an entry that names it, so that the list tells which of them is which."""
    found = []
    for name, split in task.splits.items():
        for part, place in {name: split.path, f"{name}.references": split.references}.items():
            if place:
                found += [InputFile(f"{key}.{part}", 0, f"{_HEADING}{part}"), *find_files(place, f"{key}.{part}")]
    return found


def files_by_key(inputs: list[InputFile]) -> dict[str, list[InputFile]]:
    files: dict[str, list[InputFile]] = {}
    for entry in inputs:
        if entry.digest.startswith(_HEADING):
            latest = files[entry.digest.removeprefix(_HEADING)] = []
        else:
            latest.append(entry)
    return files


def _check(task: TaskConfig, key: str) -> None:
    """A fault in a task's files must show before a model is pretrained for weeks, not after."""
    from orchestrator.evaluation.data.dataset import read_dataset

    read_dataset(task, key, files_by_key(find_task_files(task, key)))
