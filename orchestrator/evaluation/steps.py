"""The `evaluate` stage on the driver: one trial for each model, task and seed, and their scores together."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean
from typing import Any, NamedTuple

from orchestrator.checkpoints.catalog import checkpoint_folder, list_steps
from orchestrator.checkpoints.reader import Checkpoint, write_model_folder
from orchestrator.config.evaluate import FINE_TUNED, EvaluateConfig, Split, Task
from orchestrator.config.schema import Config
from orchestrator.errors import DamagedError, InputError, RateTooHighError
from orchestrator.evaluation import corpus_pairs
from orchestrator.evaluation.placement import Outcome, StatusFile, call, on_devices
from orchestrator.evaluation.scores import Entry, of_tests, write_scores
from orchestrator.pretrained import pretrained_step, with_pooling
from orchestrator.steps.job import Job
from orchestrator.steps.process import heavy_imports
from orchestrator.steps.step import Result, Step, StoredRun, check_format, describe_files
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import InputFile, find_files

TRIAL_KIND, CURVE_KIND = "trial", "curve"
CURVE, CURVE_FORMAT = "curve.json", 1

# In place of a task's name, which is in no fingerprint: a task can be renamed, or shared between runs.
_ANY_TASK = "evaluate.tasks.*"
_HEADING = "task file "


class Trial(NamedTuple):
    """One model on one task, with one seed."""

    subject: str
    """`model`, `baseline`, `teacher`, or `checkpoints` for the model as it was during its training."""
    task: str
    seed: int | None
    """None where nothing is left to chance."""
    rate: float | None = None
    """Where the task has several learning rates."""

    @property
    def key(self) -> str:
        return f"evaluate.tasks.{self.task}"

    @property
    def title(self) -> str:
        seed = "" if self.seed is None else f" seed {self.seed}"
        rate = f" at {self.rate:g}" if self.rate else ""
        return f"{self.task}{seed}{rate}{f' ({self.subject})' * (self.subject != 'model')}"

    @property
    def step_name(self) -> str:
        return f"evaluate.{self.subject}.{self.task}.{self.seed or 0}{f'.{self.rate}' if self.rate else ''}"

    def task_in(self, config: Config) -> Task:
        """Only the model is a student. Its teacher learns at the usual rate, and the baseline as the task says."""
        task: Any = settings_of(config).tasks[self.task]
        task = task.at_rate(self.rate) if self.rate else task
        if self.subject == "checkpoints":
            return task.model_copy(update={"export": False} if hasattr(task, "export") else {})
        if self.subject == "model" or not (distillation := _distillation(task)):
            return task
        own = {"epochs": distillation.teacher_epochs, "learning_rate": None, "export": True}
        return task.model_copy(update={"distillation": None} | (own if self.subject == "teacher" else {}))


def _distillation(task: Task) -> Any:
    return getattr(task, "distillation", None)


def settings_of(config: Config) -> EvaluateConfig:
    assert config.evaluate is not None
    return config.evaluate


def evaluate_step(config: Config, model: Step, baseline: Step | None, corpus: Step | None) -> Step:
    """The result of `model` and of `baseline` is a folder that `from_pretrained` loads."""
    subjects = {"model": model} | ({"baseline": baseline} if baseline else {})
    if settings_of(config).every_steps and config.train:
        subjects["checkpoints"] = next(need for need in model.needs if need.name == "train")
    tasks = settings_of(config).tasks
    trials = tuple(trial for name in tasks for trial in _trial_steps(config, name, subjects, corpus))
    return Step(
        name="evaluate",
        stage="evaluate",
        kind="evaluate",
        version=2,
        settings={"evaluate.tasks": [trial.argument.title for trial in trials]},
        build="orchestrator.evaluation.steps:build_scores",
        needs=trials,
        check=partial(_check_every_steps, config),
    )


def _check_every_steps(config: Config) -> None:
    if settings_of(config).every_steps and not config.train:
        raise InputError(
            "scores the checkpoints of a training, and there is no `train` section", "evaluate.every_steps"
        )


def _trial_steps(config: Config, name: str, subjects: dict[str, Step], corpus: Step | None) -> Iterator[Step]:
    evaluate, key = settings_of(config), f"evaluate.tasks.{name}"
    task = evaluate.tasks[name]
    seeds = range(config.seed, config.seed + (task.seeds or evaluate.seeds)) if task.is_random else [None]
    rates = listed if len(listed := getattr(task, "learning_rates", [])) > 1 else [None]
    find_inputs, check = cache(partial(find_task_files, task, key)), cache(partial(_check, task, key))

    def step(trial: Trial, *needs: Step) -> Step:
        return Step(
            name=trial.step_name,
            stage="evaluate",
            kind=TRIAL_KIND,
            version=3,
            settings=trial.task_in(config).identity(_ANY_TASK) | {"seed": trial.seed},
            build="orchestrator.evaluation.steps:build_trial",
            needs=needs,
            find_inputs=find_inputs,
            argument=trial,
            config_key=key,
            check=check,
            concurrent=True,
        )

    def curve(plain: Step) -> Step:
        return replace(
            plain,
            kind=CURVE_KIND,
            settings={**plain.settings, "evaluate.every_steps": evaluate.every_steps},
            build="orchestrator.evaluation.steps:build_curve",
            head_start="orchestrator.evaluation.steps:score_next_checkpoint",
        )

    def bring_in(setting: str, source: str) -> Step:
        return pretrained_step(
            f"evaluate.{setting}.{name}", source, f"{key}.distillation.{setting}", "evaluate", store=config.store
        )

    helpers = []
    if settings := _distillation(task):
        teacher = bring_in("teacher", settings.teacher)
        helpers.append(step(Trial("teacher", name, config.seed), teacher) if settings.teacher_epochs else teacher)
        if settings.augment:
            helpers.append(bring_in("augment_with", settings.augment_with) if settings.augment_with else teacher)
    counts = task.pairs_from_corpus
    pairs = [corpus_pairs.pairs_step(name, key, counts, config.data_seed, corpus)] if counts and corpus else []
    for subject, model in subjects.items():
        needs = [with_pooling(model, config.store) if task.reads_pooling else model]
        needs += [*helpers * (subject != "baseline"), *pairs]
        # A curve follows one rate, since it would otherwise choose anew at each checkpoint.
        tried = rates[:1] if subject == "checkpoints" else rates
        trials = (step(Trial(subject, name, seed, rate), *needs) for rate in tried for seed in seeds)
        yield from map(curve, trials) if subject == "checkpoints" else trials


def find_task_files(task: Task, key: str) -> list[InputFile]:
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


def _check(task: Task, key: str) -> None:
    """A fault in a task's files must show before a model is pretrained for weeks, not after."""
    from orchestrator.evaluation.dataset import read_dataset

    if task.splits:
        read_dataset(task, key, files_by_key(find_task_files(task, key)))


@dataclass(frozen=True)
class TrialSpec:
    trial: Trial
    task: Task
    files: dict[str, list[InputFile]]
    models: dict[str, tuple[Result, str]]
    """The `model`, and any `teacher` and `augmenter`: a result, and the folder in it."""
    output: Folder
    on_gpus: bool

    @classmethod
    def of(cls, job: Job) -> TrialSpec:
        trial: Trial = job.step.argument
        task, files = trial.task_in(job.config), files_by_key(job.inputs)
        needs = [job.needs[need.name] for need in job.step.needs]
        if task.pairs_from_corpus:
            pairs = needs.pop()
            for file in pairs.files.values():
                file.verify()
            made = {split: Split(path=f"{pairs.url}/{split}") for split in task.pairs_from_corpus}
            task, files = task.model_copy(update=made), files | {split: find_files(made[split].path) for split in made}
        places = [(need, f"{FINE_TUNED}/" if need.manifest.get("kind") == TRIAL_KIND else "") for need in needs]
        models = dict(zip(("model", "teacher", "augmenter"), places, strict=False))
        return cls(trial, task, files, models, job.output, job.compute.capacity().gpus)

    def __call__(self, as_rank: bool = False) -> Outcome | None:
        summary = self._run(self.models, self.output, as_rank)
        return (summary, self.output.written) if summary else None

    def on_checkpoint(self, step: int) -> dict[str, Any]:
        """For a `model` that is a training. Only the summary is kept."""
        training = Folder(self.models["model"][0].url)
        with tempfile.TemporaryDirectory(prefix="orchestrator-checkpoint-") as scratch:
            folder = Folder(f"{scratch}/weights")
            write_model_folder(training, Checkpoint(checkpoint_folder(training, step)), folder)
            model = Result(folder.url, {"files": describe_files(folder.written)})
            return self._run(self.models | {"model": (model, "")}, Folder(f"{scratch}/trial"))

    def _run(self, models: dict[str, tuple[Result, str]], output: Folder, as_rank: bool = False) -> Any:
        with heavy_imports():
            from orchestrator.evaluation.trial import run_trial  # On the worker only: it takes seconds.

        report = StatusFile(self.output).write
        return run_trial(
            self.task, self.trial.key, self.trial.seed, self.files, models, output, report, self.on_gpus, as_rank
        )


def build_trial(job: Job) -> dict[str, Any]:
    spec = TrialSpec.of(job)
    trial = spec.trial
    try:
        summary, files = on_devices(job, trial.title, spec, getattr(spec.task, "workers", 1))
    except InputError as error:
        message = f"{'' if trial.subject == 'model' else f'with the {trial.subject}, '}{error}"
        if not (trial.rate and isinstance(error, RateTooHighError)):
            raise InputError(message, error.key or trial.key) from None
        job.progress.note(f"evaluate: {trial.title} has diverged, so that rate is left out")
        return {"diverged": message, "training": {"learning_rate": trial.rate}, "dev_score": None}
    job.output.written.update(files)
    return summary


def read_curve(output: Folder) -> list[Entry]:
    """The checkpoints that one task and seed has scored so far."""
    stored = output.read_json(CURVE) or {"format": CURVE_FORMAT, "points": []}
    check_format(output.url_of(CURVE), stored["format"], CURVE_FORMAT)
    return stored["points"]


def score_next_checkpoint(job: Job) -> bool:
    """Returns whether there was one."""
    trial: Trial = job.step.argument
    training, every = Folder(job.needs["train"].url), settings_of(job.config).every_steps or 1
    last = job.needs["train"].manifest.get("summary", {}).get("steps")  # That one is the export, which has its trial.
    # A rollback takes checkpoints away, and saves others at the same steps.
    wanted = {}
    for kept in (step for step in list_steps(training) if step % every == 0 and step != last):
        with suppress(DamagedError):
            wanted[kept] = Checkpoint(checkpoint_folder(training, kept)).checksum
    stored = read_curve(job.output)
    points = [point for point in stored if wanted.get(point["step"]) == point["checkpoint"]]
    step = min(wanted.keys() - {point["step"] for point in points}, default=None)
    if step is not None:
        point: Entry = {"step": step, "checkpoint": wanted[step]}
        title = f"{trial._replace(subject='model').title} at step {step}"
        try:
            summary = call(job, title, partial(TrialSpec.of(job).on_checkpoint, step))
        except (InputError, DamagedError) as error:  # An early checkpoint may fail where the model will not.
            point["error"] = str(error)
            job.progress.note(f"evaluate: {title} has no score: {error}")
        else:
            entry = of_tests([Result("", {"summary": summary})], list(summary["tests"]))
            point |= _means(entry)
            shown = {name: point["metrics"][name] for name in entry["counted"]} or point["metrics"]
            job.progress.note(f"evaluate: {title}: {', '.join(f'{name} {value:.4g}' for name, value in shown.items())}")
        points = sorted([*points, point], key=lambda point: point["step"])
    if points != stored:
        job.output.write_json(CURVE, {"format": CURVE_FORMAT, "points": points})
    return step is not None


def build_curve(job: Job) -> dict[str, Any]:
    while score_next_checkpoint(job):
        pass
    points, every = read_curve(job.output), settings_of(job.config).every_steps or 1
    job.output.write_json(CURVE, {"format": CURVE_FORMAT, "points": points})
    training = job.needs["train"].summary
    due = (training["steps"] - 1) // every - (training.get("branched_at") or 0) // every
    if len(points) < due:
        job.progress.note(
            f"evaluate: {due - len(points)} of the {due} checkpoints for evaluate.every_steps were not kept, "
            "since the training ran without that setting"
        )
    return {"checkpoints": len(points)}


def checkpoint_scores(run: StoredRun) -> list[Entry]:
    """By step, each task's `score` and `metrics` as the mean over its seeds, as far as they are known."""
    curves = {name: name.split(".")[2] for name, record in run.lock.steps.items() if record["kind"] == CURVE_KIND}
    found: dict[int, dict[str, list[Entry]]] = {}
    for name, task in curves.items():
        for point in (point for point in read_curve(Folder(run.url_of(name))) if "metrics" in point):
            found.setdefault(point["step"], {}).setdefault(task, []).append(point)
    if curves and (final := run.result("evaluate")) and (training := run.result("train")):
        entries = final.summary["model"]["tasks"]
        found[training.summary["steps"]] = {task: [_means(entries[task])] for task in curves.values()}

    def over(seeds: list[Entry]) -> Entry:
        metrics = {name: fmean(one["metrics"][name] for one in seeds) for name in seeds[0]["metrics"]}
        return {
            "score": None if seeds[0]["score"] is None else fmean(one["score"] for one in seeds),
            "metrics": metrics,
        }

    rows = []
    for step, by_task in sorted(found.items()):
        tasks = {task: over(seeds) for task, seeds in by_task.items()}
        scores = [entry["score"] for entry in tasks.values() if entry["score"] is not None]
        is_whole = scores and tasks.keys() == set(curves.values())
        rows.append({"step": step, "tasks": tasks, "average": fmean(scores) if is_whole else None})
    return rows


def _means(entry: Entry) -> Entry:
    return {"score": entry["score"], "metrics": {name: one["mean"] for name, one in entry["metrics"].items()}}


def build_scores(job: Job) -> dict[str, Any]:
    results: dict[str, dict[str, list[Result]]] = {"model": {}, "baseline": {}}
    for step in (step for step in job.step.needs if step.kind == TRIAL_KIND):
        results[step.argument.subject].setdefault(step.argument.task, []).append(job.needs[step.name])
    return write_scores(results["model"], results["baseline"], job.output)
