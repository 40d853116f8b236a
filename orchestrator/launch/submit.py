"""From a config or a study and a profile to a job, with every check that can be made before an allocation."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from orchestrator.config.schema import Config
from orchestrator.config.validation import require_files
from orchestrator.errors import InputError, did_you_mean
from orchestrator.launch.launcher import Handle, JobSpec, launcher_of
from orchestrator.launch.profile_loading import Profile
from orchestrator.launch.staging import is_within, resolved, stage
from orchestrator.launch.status import State, observe, write_job
from orchestrator.pipeline.graph import steps_of
from orchestrator.pipeline.planning import blaming
from orchestrator.pretrained import KIND as PRETRAINED
from orchestrator.steps.job import Progress
from orchestrator.steps.step import STAGES, Step
from orchestrator.store.filesystem import first_contact
from orchestrator.store.folder import Folder
from orchestrator.studies.study import Study

if TYPE_CHECKING:
    from orchestrator.pipeline.running import Run
    from orchestrator.steps.step import Step
    from orchestrator.studies.sweep import Sweep


Resolve = Callable[[Config], dict[str, Any]]


@dataclass(frozen=True)
class OneRun:
    config: Config
    until: str | None
    restart: bool

    @property
    def address(self) -> str:
        return self.config.run_url

    @property
    def configs(self) -> list[Config]:
        return [self.config]

    def order(self, launcher: str, resolve: Resolve) -> JobSpec:
        return JobSpec("run", resolve(self.config), self.address, launcher, until=self.until, restart=self.restart)

    def invocation(self) -> Run:
        from orchestrator.pipeline.running import Run

        return Run(self.config, self.until, self.restart)

    def checked_steps(self) -> list[Step] | None:
        """The steps that are left to build, or None when a cluster would have nothing to do."""
        plan = self.invocation().plan
        if not self.restart and (warning := plan.abandoned_work()):
            raise InputError(warning)
        for planned in plan.missing:
            planned.step.check()
        return [planned.step for planned in plan.missing] or None


@dataclass(frozen=True)
class OneStudy:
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

    def order(self, launcher: str, resolve: Resolve) -> JobSpec:
        return JobSpec("sweep", self.study.to_dict(resolve), self.address, launcher, restart=self.restart)

    def invocation(self) -> Sweep:
        from orchestrator.studies.sweep import Sweep

        return Sweep(self.study, self.restart, data_only=self.until is not None)

    def checked_steps(self) -> list[Step] | None:
        sweep = self.invocation()
        sweep.arms.check()
        return sweep.missing or (None if all(arm.is_finished for arm in sweep.arms) else [])


Work = OneRun | OneStudy


def load_work(name: str, overrides: Iterable[str] | None, until: str | None, restart: bool) -> Work:
    from orchestrator.config.loading import load
    from orchestrator.studies.config import is_study

    if not is_study(name):
        return OneRun(load(name, overrides), until, restart)
    if until:
        raise InputError("--until is for a config: a study runs to its end")
    from orchestrator.studies.design import load_study

    return OneStudy(load_study(name, overrides), None, restart)


def work_of(order: JobSpec) -> Work:
    try:
        if order.task == "sweep":
            return OneStudy(Study.from_dict(order.config), order.until, order.restart)
        return OneRun(Config.model_validate(order.config), order.until, order.restart)
    except ValidationError as failure:
        wrong = "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in failure.errors())
        raise InputError(f"the cluster refuses what `submit` accepted, so its release may differ: {wrong}") from None


def dry_run(work: Work, profile: Profile) -> str:
    """As for an empty store, and with the inputs where they are now."""
    with blaming(work.configs[0]):
        order = work.order(profile.kind, resolved)
        return launcher_of(profile.kind).render(profile, order, _stages(_all_steps(work)))


def submit(work: Work, profile: Profile, progress: Progress) -> Handle | None:
    """Returns None when everything is in the store already."""
    for config in work.configs:
        require_files(config)
    dry_run(work, profile)
    with blaming(work.configs[0]):
        order = work.order(profile.kind, lambda config: stage(config, profile, progress))
        staged = work_of(order)
        for config, original in zip(staged.configs, work.configs, strict=True):
            config._origins = original._origins
        steps = steps_to_do(staged, profile)
    if steps is None:
        staged.invocation().execute(progress)
        State("finished", exit_status=0).write(Folder(work.address))
        return None
    return hand_over(order, profile, _stages(steps))


def steps_to_do(work: Work, profile: Profile) -> list[Step] | None:
    places = (place for config in work.configs for place in config.places().values())
    # With such a place, only the cluster can tell which steps are in the store.
    out_of_sight = any(is_within(place, profile.cluster_only) for place in places)
    steps = _all_steps(work) if out_of_sight else work.checked_steps()
    ranks = max((step.ranks for step in steps or ()), default=0)
    if profile.most_ranks and ranks > profile.most_ranks:
        message = f"asks for {ranks} workers, but the profile has room for {profile.most_ranks}"
        raise InputError(message, "train.workers")
    return steps


def refuse_if_under_way(address: str) -> None:
    run = Folder(address)
    with first_contact(f"{address} cannot be read", "store"):
        known = State.read(run)
    if known and not (seen := observe(run)).is_over:
        raise InputError(f"{address} is {seen.state} already. Wait for it, `cancel` it, or change `name`")


def hand_over(order: JobSpec, profile: Profile, stages: Collection[str]) -> Handle:
    run, order = Folder(order.address), replace(order, submission=secrets.token_hex(4))
    with first_contact(f"{order.address} cannot be written", "store"):
        State("queued", order.submission).write(run)  # First, since the job looks for it.
    try:
        handle = launcher_of(profile.kind).start(profile, order, stages)
    except BaseException as error:
        status = getattr(error, "exit_status", 1)
        State("failed", exit_status=status, message=f"it could not be submitted: {error}").write(run)
        raise
    write_job(run, order.submission, handle)
    return handle


def _all_steps(work: Work) -> list[Step]:
    if (until := work.until) is not None and until not in STAGES:
        raise InputError(f"--until: '{until}' is no stage; {did_you_mean(until, STAGES)}")
    wanted = STAGES[: STAGES.index(until) + 1] if until else STAGES
    return [step for config in work.configs for step in steps_of(config, until) if step.stage in wanted]


def _stages(steps: list[Step]) -> set[str]:
    """Those that need the cluster. Without steps, what is left is the scoring of a study's arms."""
    return {step.stage for step in steps if not step.adopted_from and step.kind != PRETRAINED} or {"evaluate"}
