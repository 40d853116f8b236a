"""`orchestrator job`: what `submit` starts on the cluster. It is no command for people, and may change."""

from __future__ import annotations

import os
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.errors import InputError, OrchestratorError, StoppedError
from orchestrator.store.filesystem import is_local, without_secrets

if TYPE_CHECKING:
    from orchestrator.launch.launcher import JobSpec
    from orchestrator.launch.status import Heartbeat

_SECONDS_BEFORE_A_RETRY = 30
# A job that has waited days in a queue should not be lost to a hiccup of the store.
_SECONDS_FOR_THE_STORE = 60


class _NotWantedError(OrchestratorError):
    """Its status is not 75, so that no launcher starts the job again."""


def job(
    file: Annotated[Path | None, typer.Argument(help="The order. By default, it is in the environment.")] = None,
    join: Annotated[str | None, typer.Option(help="Only serve as a node of this head.")] = None,
) -> None:
    """Carry out a submitted job."""
    from orchestrator.launch.launcher import VARIABLE, JobSpec

    if join:
        from orchestrator.launch.slurm_script import as_worker

        return as_worker(join)
    order = JobSpec.from_json(file.read_text() if file else os.environ.get(VARIABLE, ""))
    promised = {"ORCHESTRATOR_CPUS": order.cpus, "ORCHESTRATOR_GPUS": order.gpus}
    os.environ.update({name: str(count) for name, count in promised.items() if count is not None})
    try:
        return _carry_out(order)
    except KeyboardInterrupt:
        raise StoppedError("stopped") from None
    except (InputError, _NotWantedError) as error:
        if order.launcher == "kubernetes":
            from orchestrator.launch.kubernetes import forgo_retries

            print(without_secrets(f"not to be retried: {error}"), file=sys.stderr, flush=True)
            forgo_retries()
        raise


def _carry_out(order: JobSpec) -> None:
    from orchestrator.launch.status import Heartbeat
    from orchestrator.steps.process import signalled
    from orchestrator.store.folder import Folder

    has_started = _check_wanted(order)
    heartbeat = Heartbeat(order.submission, order.last)
    try:
        with heartbeat.beating(Folder(order.address)), _allocation(order, heartbeat):
            for retries_left in range(order.retries, -1, -1):
                try:
                    # Only the first start gives up the lock. The later ones must resume from it.
                    return _work(order, order.restart and not has_started, heartbeat)
                except StoppedError as error:
                    if signalled.is_set() or not retries_left:
                        raise
                    has_started = True
                    print(without_secrets(f"{error}; trying again"), file=sys.stderr, flush=True)
                    time.sleep(_SECONDS_BEFORE_A_RETRY)
    except (StoppedError, KeyboardInterrupt):
        if heartbeat.cancelled:
            raise _NotWantedError(f"cancelled: {heartbeat.state.message}") from None
        raise


def _check_wanted(order: JobSpec) -> bool:
    """Returns whether an earlier job of this submission has worked on the run."""
    from orchestrator.launch.status import State, is_asked_to_stop
    from orchestrator.store.filesystem import first_contact
    from orchestrator.store.folder import Folder

    if order.submission is None:
        return False
    run = Folder(order.address)
    with first_contact(f"{order.address} cannot be read on {os.uname().nodename}", "store", _SECONDS_FOR_THE_STORE):
        state = State.read(run)
    if state is None:
        cause = "a folder that only the submitting machine can see" if is_local(run.url) else "on another server"
        raise InputError(f"{os.uname().nodename} does not find {run.url}: the store is {cause}")
    if state.submission != order.submission:
        raise _NotWantedError(f"{run.url} has been started again since this job was submitted")
    if is_asked_to_stop(run, state):
        raise _NotWantedError("cancelled")
    return state.driver is not None


def _allocation(order: JobSpec, heartbeat: Heartbeat) -> AbstractContextManager[None]:
    if order.launcher != "slurm":
        return nullcontext()
    from orchestrator.launch.slurm_script import as_head

    heartbeat.begin("starting Ray")
    return as_head()


def _work(order: JobSpec, restart: bool, heartbeat: Heartbeat) -> None:
    from orchestrator.cli import cluster
    from orchestrator.cli.progress import drive
    from orchestrator.cli.summary import summarise
    from orchestrator.launch.submit import work_of
    from orchestrator.pipeline.running import Run

    if order.task == "doctor":
        heartbeat.begin("checking the cluster")
        heartbeat.report(cluster.examine_here(order.config["store"]))
        return
    heartbeat.begin("looking up the inputs")
    invocation = work_of(replace(order, restart=restart)).invocation()
    heartbeat.report(drive(invocation, heartbeat))
    if isinstance(invocation, Run):
        print(without_secrets(summarise(invocation.plan)), flush=True)
    else:
        invocation.raise_failures()
