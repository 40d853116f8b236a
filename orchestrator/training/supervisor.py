"""The driver's part of training: it starts the ranks, and starts them again until the last step is saved."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from orchestrator.checkpoints import catalog
from orchestrator.config.schema import Config, train_settings
from orchestrator.errors import BadNodesError, OrchestratorError, StoppedError, some_of
from orchestrator.steps.job import Compute, Job, RanksLostError, RanksNotPlacedError, RanksOutOfMemoryError
from orchestrator.steps.process import deferred_stop, heavy_imports
from orchestrator.steps.step import EXTENDED, Result
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import InputFile
from orchestrator.training.downtime import Downtime
from orchestrator.training.metrics import METRICS
from orchestrator.training.monitor import SECONDS_TO_SETTLE, Monitor
from orchestrator.training.preflight import check_gpus
from orchestrator.training.status import read_status
from orchestrator.training.steps import as_of_version


@dataclass(frozen=True)
class RankTask:
    config: Config
    needs: Mapping[str, Result]
    """All that the step needs, by name."""
    output: Folder
    attempt: str
    parent: InputFile | None = None
    """The checkpoint that `train.continue_from` names, or that a raised budget goes on from."""
    out_of_memory: tuple[str, ...] = ()
    """How the earlier attempts ran out of memory. For each, the ranks take a more frugal plan."""

    def __call__(self) -> None:
        # Imported on the ranks only: the driver and Ray Train's controller would each spend seconds on it.
        with heavy_imports():
            from orchestrator.training.trainer import run_rank

        run_rank(self)


# Machines that were asked for together arrive one by one, and a start with the first would soon be a restart.
_SECONDS_FOR_THE_NEXT_GPU = 120
# The ranks say when they have nothing left to try, but they may be killed before they get that far.
_MOST_MEMORY_RETRIES = 20


def build(job: Job) -> dict[str, Any]:
    try:
        return _supervise(job)
    finally:
        job.compute.make_room(0)


def _supervise(job: Job) -> dict[str, Any]:
    train, output = train_settings(job.config), job.output
    config, parent = as_of_version(job.config, job.version), job.inputs[-1] if job.inputs else None
    failures, best, last_placed = 0, _latest_checkpoint(output), time.monotonic()
    if parent and not best:
        catalog.require_committed(Folder(parent.url), "train.continue_from.step")
    if parent and parent.name == EXTENDED and not best:
        job.progress.note("train: going on from where the shorter run's decay began; --restart trains from nothing")
        output.write(METRICS, catalog.training_of(Folder(parent.url)).read(METRICS))
    linger = _SECONDS_FOR_THE_NEXT_GPU if job.compute.capacity().promised else SECONDS_TO_SETTLE
    out_of_memory: list[str] = []
    downtime = Downtime.read(output)
    while True:
        workers, attempt = _wait_for_workers(job, linger), uuid.uuid4().hex[:8]
        linger = SECONDS_TO_SETTLE
        device = "GPU" if job.compute.capacity().gpus else "CPU"
        job.progress.begin(f"train: starting {workers} {device} worker{'s' * (workers > 1)}")
        assignment = RankTask(config, job.needs, output, attempt, parent, tuple(out_of_memory))
        lost = None
        with deferred_stop() as stop:
            monitor = Monitor(job, attempt, partial(_has_grown, job, workers), stop, downtime)
            try:
                job.compute.run_ranks(assignment, workers, monitor, 60 * train.timeout_minutes)
            except RanksLostError as error:
                lost = error
        status, latest = read_status(output, attempt), _latest_checkpoint(output)
        for state in monitor.culprits if lost else ():
            job.compute.suspect(state.process.node)
        downtime.write(output)
        if stop.is_set():
            raise StoppedError(f"stopped with a checkpoint at step {latest}" if latest else "stopped")
        if status and status.summary:
            return _finish(output, status.summary | downtime.summary())
        if latest > best:
            failures, best = 0, latest
        if isinstance(lost, RanksNotPlacedError):
            if time.monotonic() - last_placed > 60 * train.timeout_minutes:
                raise StoppedError(str(lost))
            job.progress.note(f"train: waiting, since {lost}")
            continue
        last_placed = time.monotonic()
        if isinstance(lost, RanksOutOfMemoryError) and len(out_of_memory) < _MOST_MEMORY_RETRIES:
            out_of_memory.append(str(lost))
            job.progress.note(f"train: a worker ran out of memory, and starts again with less. {lost}")
        elif lost:
            failures += 1
            if failures > train.max_restarts:
                _give_up(job.compute, failures, lost, monitor)
            who = monitor.name_of(lost.rank)
            job.progress.note(f"train: {who} failed, and training goes on from step {latest}. {lost}")


def _give_up(compute: Compute, failures: int, last: RanksLostError, monitor: Monitor) -> NoReturn:
    """Where a node is at fault the run is only stopped, to resume on others. A rank that is busy may hang anywhere."""
    message = f"the workers failed {failures} times with no new checkpoint between"
    frozen = sorted({state.process.node for state in monitor.culprits if state.state == "frozen"})
    if frozen and compute.capacity().can_grow:
        raise BadNodesError(f"{message}, the last time because a rank on {some_of(frozen)} froze", frozen)
    check_gpus(compute)
    raise OrchestratorError(f"{message}, the last time {monitor.name_of(last.rank)}: {last}")


def _latest_checkpoint(output: Folder) -> int:
    return max(catalog.list_steps(output), default=0)


def _finish(output: Folder, summary: dict[str, Any]) -> dict[str, Any]:
    # The ranks wrote these. The stage's manifest vouches for them, and each checkpoint has a manifest of its own.
    model_files = [f"{catalog.MODEL_FILES}/{name}" for name in (output / catalog.MODEL_FILES).names()]
    for name in (METRICS, catalog.PROBE, *model_files):
        output.adopt(name)
    return summary


def _wait_for_workers(job: Job, linger: float) -> int:
    """Waits for the fewest workers that will do, and then for more until none has come for `linger` seconds."""
    train, capacity = train_settings(job.config), job.compute.capacity()
    least = train.workers.min if train.workers else 1
    most = (
        train.workers.max if train.workers else capacity.promised or max(1, workers_that_fit(job.config, job.compute))
    )
    job.compute.make_room(most)
    began = changed = time.monotonic()
    workers, told = workers_that_fit(job.config, job.compute), False
    while workers < least or (workers < most and capacity.can_grow and time.monotonic() - changed < linger):
        waited = time.monotonic() - began
        if workers < least and waited > 60 * train.timeout_minutes:
            raise StoppedError(f"the cluster has held fewer than {least} workers for {train.timeout_minutes:g} minutes")
        if not told and waited > 2 * SECONDS_TO_SETTLE:
            told, device = True, "GPU" if capacity.gpus else "CPU"
            job.progress.begin(f"train: waiting for {device} workers: there is room for {workers} of {most}")
        if told:
            job.progress.update(0)  # This is where an arm of a sweep hears that it should stop.
        time.sleep(0.25)
        if (now := workers_that_fit(job.config, job.compute)) != workers:
            workers, changed = now, time.monotonic()
    job.compute.make_room(most - workers)  # Ranks that run ask for their own machines.
    return workers


def _has_grown(job: Job, workers: int) -> bool:
    return workers_that_fit(job.config, job.compute) > workers


def workers_that_fit(config: Config, compute: Compute) -> int:
    capacity, wanted = compute.capacity(), train_settings(config).workers
    return min(capacity.ranks, wanted.max if wanted else capacity.ranks if capacity.gpus else 1)
