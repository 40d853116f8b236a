"""`submit`: checks the work, copies to the store what the nodes could not reach, and starts the job."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from pydantic import ValidationError

from orchestrator.config.corpus import SourceContext
from orchestrator.config.loading import load
from orchestrator.config.schema import Config
from orchestrator.config.section import Place
from orchestrator.config.validation import require_files
from orchestrator.errors import InputError, did_you_mean
from orchestrator.launch.launcher import Handle, JobSpec, Launcher
from orchestrator.launch.review import is_on_disk, is_out_of_sight, is_within, refuse_what_cannot_work
from orchestrator.launch.status import State, observe, write_job
from orchestrator.pipeline.graph import steps_of
from orchestrator.pipeline.planning import Plan, blaming
from orchestrator.pipeline.running import Run, build_alone
from orchestrator.pretrained import KIND as PRETRAINED
from orchestrator.steps.job import Compute, Progress
from orchestrator.steps.step import STAGES, Step
from orchestrator.store import inputs
from orchestrator.store.filesystem import first_contact, is_local, redacted
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import InputFile, find_files, local_size, open_input
from orchestrator.studies.design import Study, is_study, load_study

if TYPE_CHECKING:
    from orchestrator.studies.sweep import Sweep


_UPLOADS_AT_ONCE = 8


def resolved(config: Config, relocate: Callable[[str, str], str] = lambda key, place: place) -> dict[str, Any]:
    """The config as plain values that mean the same on any machine. `relocate(key, place)` may move each input."""

    def walk(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: walk(inner, f"{key}.{name}".lstrip(".")) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return [walk(inner, f"{key}.{index}") for index, inner in enumerate(value)]
        if isinstance(value, str) and redacted(value, key.rpartition(".")[2]) != value:
            raise InputError("holds a secret, which would be written into the job. Leave it to the nodes", key)
        return relocate(key, str(value)) if isinstance(value, Place) and key != "store" else value

    return walk(config.model_dump(exclude_unset=True) | {"name": config.name, "store": config.store}, "")


def stage(config: Config, profile: Launcher, progress: Progress) -> dict[str, Any]:
    """Returns the resolved config, with the places of the copies."""
    left_alone = [config.store, *profile.cluster_only]
    models = {}
    for step in steps_of(config):
        if step.kind == PRETRAINED and not is_within(source := step.argument[0], profile.cluster_only):
            copy = build_alone(config, step, cast(Compute, _LocalCompute()), progress)
            # A hub name stays, and is found in the store by a node that cannot reach the hub.
            moved = os.path.isabs(source) and not is_within(source, left_alone)
            if source not in models or step.settings["weights"]:
                models[source] = copy.url if moved else source

    # Only what a source reads is copied: the nodes could not tell a copy of a task's file from the data beside it.
    extracting = {f"{step.config_key}.path": step for step in steps_of(config) if step.kind == "extract"}

    def relocate(key: str, place: str) -> str:
        if place in models or is_within(place, left_alone):
            return models.get(place, place)
        if os.path.isabs(place) and local_size(place, [config.store]) > profile.upload_limit << 20:
            progress.note(f"{key}: {place} is over the profile's upload_limit, so every node must see it there")
        elif os.path.isabs(place) or (place.startswith("hf://") and not place.startswith("hf://datasets/")):
            if step := extracting.get(key):
                context = SourceContext(config, step.argument)
                files = context.source.find_inputs(context)
                for note in context.notes:
                    progress.note(note)
            else:
                files = find_files(place, key, without=[config.store])
            return _upload(place, files, config.store, progress)
        return place

    return resolved(config, relocate)


def _upload(place: str, files: list[InputFile], store: str, progress: Progress) -> str:
    """Returns the place that stands for the copies, which keep their names and their order."""
    root = place.rstrip("/")
    while not all(file.url.startswith(f"{root}/") for file in files):
        root = root.rpartition("/")[0]
    by_name = {file.url[len(root) + 1 :]: file for file in files}
    folder, manifest = inputs.describe(store, {name: (file.size, file.digest) for name, file in by_name.items()})
    target = folder / inputs.FILES

    def copy(name: str) -> None:
        file = by_name[name]
        with open_input(file.url, wait=True) as stream, target.writing(name) as output:
            shutil.copyfileobj(stream, output)
        if is_local(file.url) and target.written[name].checksum != file.digest and not file.is_unchanged():
            raise InputError(f"{file.url} changed while it was being uploaded; submit again once it is complete")

    if not folder.exists(inputs.MANIFEST):
        progress.note(f"uploading {place}")
        with ThreadPoolExecutor(_UPLOADS_AT_ONCE) as pool:
            list(pool.map(copy, by_name))
        folder.write_json(inputs.MANIFEST, manifest)
    return target.url_of(next(iter(by_name))) if len(files) == 1 and root != place.rstrip("/") else target.url


class _LocalCompute:
    """As much of a `Compute` as copying a model needs."""

    def map(self, function: Callable[[Any], Any], tasks: Sequence[Any], workers: int | None = None) -> Iterator[Any]:
        return enumerate(map(function, tasks))


Resolve = Callable[[Config], dict[str, Any]]


@dataclass(frozen=True)
class RunSubmission:
    config: Config
    until: str | None
    restart: bool

    @property
    def address(self) -> str:
        return self.config.run_url

    @property
    def configs(self) -> list[Config]:
        return [self.config]

    def job_spec(self, launcher: str, resolve: Resolve) -> JobSpec:
        return JobSpec("run", resolve(self.config), self.address, launcher, until=self.until, restart=self.restart)

    def invocation(self) -> Run:
        return Run(self.config, self.until, self.restart)

    @cached_property
    def plans(self) -> list[Plan]:
        return [self.invocation().plan]

    def checked_steps(self) -> list[Step] | None:
        """The steps that are left to build, or None when a cluster would have nothing to do."""
        (plan,) = self.plans
        if not self.restart and (warning := plan.abandoned_work()):
            raise InputError(warning)
        for planned in plan.missing:
            planned.step.check()
        return [planned.step for planned in plan.missing] or None


@dataclass(frozen=True)
class StudySubmission:
    study: Study
    until: str | None
    """Set for a job that builds only the data."""
    restart: bool

    @property
    def address(self) -> str:
        return self.study.address

    @property
    def configs(self) -> list[Config]:
        return self.study.configs

    def job_spec(self, launcher: str, resolve: Resolve) -> JobSpec:
        return JobSpec("sweep", self.study.to_dict(resolve), self.address, launcher, restart=self.restart)

    def invocation(self) -> Sweep:
        from orchestrator.studies.sweep import Sweep

        return Sweep(self.study, self.restart, data_only=self.until is not None)

    @cached_property
    def plans(self) -> list[Plan]:
        return [arm.run.plan for arm in self.invocation().arms]

    def checked_steps(self) -> list[Step] | None:
        sweep = self.invocation()
        sweep.arms.check()
        return sweep.missing or (None if all(arm.is_finished for arm in sweep.arms) else [])


Work = RunSubmission | StudySubmission


def load_work(name: str, overrides: Iterable[str] | None, until: str | None, restart: bool) -> Work:
    if not is_study(name):
        return RunSubmission(load(name, overrides), until, restart)
    if until:
        raise InputError("--until is for a config: a study runs to its end")
    return StudySubmission(load_study(name, overrides), None, restart)


def work_of(job: JobSpec) -> Work:
    try:
        if job.task == "sweep":
            return StudySubmission(Study.from_dict(job.config), job.until, job.restart)
        return RunSubmission(Config.model_validate(job.config), job.until, job.restart)
    except ValidationError as failure:
        wrong = "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in failure.errors())
        raise InputError(f"the cluster refuses what `submit` accepted, so its release may differ: {wrong}") from None


def dry_run(work: Work, profile: Launcher, progress: Progress | None = None) -> str:
    """Makes the checks of `submit` that need no network, and returns the job."""
    text, progress = render(work, profile), progress or Progress()
    if _can_plan_offline(work, profile, progress):
        steps_to_do(work, profile, progress)
    elif any(step.ranks for step in _all_steps(work)):
        refuse_what_cannot_work(work.configs, profile, progress, offline=True)
    return text


def _can_plan_offline(work: Work, profile: Launcher, progress: Progress) -> bool:
    if not all(is_on_disk(config) and not is_out_of_sight(config, profile) for config in work.configs):
        return False
    try:
        for config in work.configs:
            require_files(config)
        return bool(work.plans)
    except InputError as error:  # Inputs may be yet to come.
        progress.note(f"warning: `submit` would refuse this today: {error}")
        return False


def render(work: Work, profile: Launcher) -> str:
    """As for an empty store, and with the inputs where they are now."""
    with blaming(work.configs[0]):
        job = work.job_spec(profile.kind, resolved)
        return profile.render(job, _stages(_all_steps(work)))


def submit(work: Work, profile: Launcher, progress: Progress) -> Handle | None:
    """Returns None when everything is in the store already."""
    for config in work.configs:
        require_files(config)
    render(work, profile)
    with blaming(work.configs[0]):
        job = work.job_spec(profile.kind, lambda config: stage(config, profile, progress))
        staged = work_of(job)
        for config, original in zip(staged.configs, work.configs, strict=True):
            config._origins = original._origins
        steps = steps_to_do(staged, profile, progress)
    if steps is None:
        staged.invocation().execute(progress)
        State("finished", exit_status=0).write(Folder(work.address))
        return None
    return start_job(job, profile, _stages(steps))


def steps_to_do(work: Work, profile: Launcher, progress: Progress | None = None) -> list[Step] | None:
    out_of_sight = any(is_out_of_sight(config, profile) for config in work.configs)
    steps = _all_steps(work) if out_of_sight else work.checked_steps()
    if any(step.ranks for step in steps or ()):
        refuse_what_cannot_work(work.configs if out_of_sight else work.plans, profile, progress or Progress())
    return steps


def refuse_if_under_way(address: str) -> None:
    run = Folder(address)
    with first_contact(f"{address} cannot be read", "store"):
        known = State.read(run)
    if known and not (seen := observe(run)).is_over:
        raise InputError(f"{address} is {seen.state} already. Wait for it, `cancel` it, or change `name`")


def start_job(job: JobSpec, profile: Launcher, stages: Collection[str]) -> Handle:
    run, job = Folder(job.address), replace(job, submission=secrets.token_hex(4))
    with first_contact(f"{job.address} cannot be written", "store"):
        State("queued", job.submission).write(run)  # First, since the job looks for it.
    try:
        handle = profile.start(job, stages)
    except BaseException as error:
        status = getattr(error, "exit_status", 1)
        State("failed", exit_status=status, message=f"it could not be submitted: {error}").write(run)
        raise
    write_job(run, job.submission, handle)
    return handle


def _all_steps(work: Work) -> list[Step]:
    if (until := work.until) is not None and until not in STAGES:
        raise InputError(f"--until: '{until}' is no stage; {did_you_mean(until, STAGES)}")
    wanted = STAGES[: STAGES.index(until) + 1] if until else STAGES
    return [step for config in work.configs for step in steps_of(config, until) if step.stage in wanted]


def _stages(steps: list[Step]) -> set[str]:
    """Those that need the cluster. Without steps, what is left is the scoring of a study's arms."""
    return {step.stage for step in steps if not step.adopted_from and step.kind != PRETRAINED} or {"evaluate"}
