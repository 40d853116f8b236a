"""From a config and a profile to a job, with every check that can be made before an allocation is spent."""

from __future__ import annotations

import secrets
from collections.abc import Collection
from dataclasses import replace

from orchestrator.config.cluster_loading import Profile
from orchestrator.config.compatibility import require_files
from orchestrator.config.section import did_you_mean
from orchestrator.errors import InputError
from orchestrator.launch.launcher import Handle, launcher_of
from orchestrator.launch.observing import observe
from orchestrator.launch.order import Order
from orchestrator.launch.records import State, write_job
from orchestrator.launch.staging import is_within, resolved, stage
from orchestrator.launch.work import Work, work_of
from orchestrator.pipeline.graph import steps_of
from orchestrator.pipeline.planning import blaming
from orchestrator.pretrained.hub import KIND as PRETRAINED
from orchestrator.steps.progress import Progress
from orchestrator.steps.step import STAGES, Step
from orchestrator.store.folder import Folder
from orchestrator.store.retries import first_contact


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


def hand_over(order: Order, profile: Profile, stages: Collection[str]) -> Handle:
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
