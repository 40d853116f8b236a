"""`orchestrator submit`, `status`, `logs`, `cancel` and `doctor`, and the hidden `job` that runs on the cluster."""

from __future__ import annotations

import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

import orchestrator
from orchestrator.cli.output import (
    ConfigArgument,
    Json,
    Overrides,
    Restart,
    RunArgument,
    Until,
    amount,
    duration,
    printable,
    show,
    summarise,
)
from orchestrator.errors import InputError, OrchestratorError, StoppedError
from orchestrator.steps.process import signalled
from orchestrator.store.filesystem import absolute, first_contact, is_local, without_secrets
from orchestrator.store.folder import Folder

if TYPE_CHECKING:
    from orchestrator.launch.launcher import JobSpec
    from orchestrator.launch.status import Heartbeat, LogReader, Observation


Cluster = Annotated[str, typer.Option(metavar="PROFILE", help="A YAML file that says where to run.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the script or manifest, and contact nothing.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show the run's log, and exit with its result.")]


def submit(
    config: ConfigArgument,
    cluster: Cluster,
    overrides: Overrides = None,
    until: Until = None,
    restart: Restart = False,
    dry_run: DryRun = False,
    wait: Wait = False,
    as_json: Json = False,
) -> None:
    """Run a config or a study on a cluster, through Ray Jobs, SLURM or Kubernetes."""
    from orchestrator.cli.progress import terminal_progress
    from orchestrator.launch import submit
    from orchestrator.launch.launcher import load_profile
    from orchestrator.launch.status import LogReader

    profile, work = load_profile(cluster), submit.load_work(config, overrides, until, restart)
    address = work.address
    if dry_run:
        with terminal_progress() as progress:
            text = submit.dry_run(work, profile, progress)
        return show({"run": address, "job_id": None, "dry_run": text}, text.rstrip("\n"), as_json)
    submit.refuse_if_under_way(address)
    reader = LogReader(Folder(address), skip_existing=True)
    with terminal_progress() as progress:
        handle = submit.submit(work, profile, progress)
    if handle is None:
        return show({"run": address, "job_id": None}, f"Run: {address}\nNothing is left to do.", as_json)
    result = {"run": address, "job_id": handle.ids[-1], "job_ids": handle.ids}
    text = f"Run: {address}\nJob: {', then '.join(handle.ids)}\nIts own output: {handle.output}"
    if not wait:
        return show(result, f"{text}\n`status`, `logs --follow` and `cancel` take the run's address.", as_json)
    print(text, file=sys.stderr, flush=True)
    seen = wait_for(address, reader)
    show(result | {"state": seen.state}, f"The run is {seen.state}.", as_json)
    raise typer.Exit(seen.exit_status)


def wait_for(address: str, reader: LogReader) -> Observation:
    from orchestrator.launch.status import follow

    try:
        seen = follow(Folder(address), reader, lambda text: print_log(text, sys.stderr))
    except KeyboardInterrupt:
        print("The job goes on. `cancel` stops it.", file=sys.stderr)
        raise typer.Exit(1) from None
    if seen.exit_status:
        job = f" ({seen.job.detail})" if seen.job and seen.job.state == "ended" else ""
        print_log(f"{seen.state}: {seen.record.message or 'its driver is gone'}{job}\n", sys.stderr)
    return seen


Follow = Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run has ended.")]
Grace = Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long the run may take to save first.")]


def status(run: RunArgument, as_json: Json = False) -> None:
    """Show what a run is doing, and whether it is still alive."""
    from orchestrator.launch.status import open_run, status_of

    result = status_of(open_run(run))
    show(result, "\n".join(f"{label:<17}{printable(text)}" for label, text in _describe(result)), as_json)


def logs(run: RunArgument, follow: Follow = False) -> None:
    """Print a run's logs, from its first start to its latest."""
    from orchestrator.launch import status

    folder = status.open_run(run)
    reader = status.LogReader(folder)
    print_log(text := reader.read(), sys.stdout)
    if follow:
        with suppress(KeyboardInterrupt):
            seen = status.follow(folder, reader, lambda text: print_log(text, sys.stdout))
            print(f"The run is {seen.state}.", file=sys.stderr)
    elif not text:
        print("There is no log yet. `status` says why.", file=sys.stderr)


def cancel(run: RunArgument, grace: Grace = 300, as_json: Json = False) -> None:
    """Stop a run after a checkpoint, and end its job. Running or submitting it again resumes it."""
    from orchestrator.launch import status

    folder = status.open_run(run)
    done = status.cancel(folder, grace, lambda note: print_log(f"{note}\n", sys.stderr))
    show({"run": folder.url, "cancelled": done}, "Cancelled." if done else "The run had ended already.", as_json)


def print_log(text: str, stream: IO[str]) -> None:
    """A log may quote web pages, which must not be able to send the terminal commands."""
    stream.write("\n".join(printable(line.expandtabs()) for line in text.split("\n")))
    stream.flush()


def _describe(result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    state, job, progress = result["state"], result["job"], result["progress"]
    if state == "dead":
        state += f": no heartbeat for {duration(result['seconds_since_heartbeat'])}. Run or submit it again to resume"
    elif result["slow"]:
        state += f", but slow: it is alive, and has made no progress for {duration(result['seconds_since_progress'])}"
    elif result["message"]:
        state += f": {' '.join(result['message'].split())}"
    yield "Run", result["run"]
    yield "State", state
    if doing := result["activity"] or result["stage"]:
        if progress and result["activity"]:
            doing += f", {progress['done'] / progress['total']:.0%}"
            doing += f" of {amount(progress['total'], progress['unit'])}" * bool(progress["unit"])
        yield "Stage", doing
    shown: dict[str, tuple[Any, Callable[[Any], str]]] = {
        "Step": (result["step"], "{:,}".format),
        "Loss": (result["loss"], "{:.3f}".format),
        "Validation loss": (
            result["validation_loss"],
            lambda loss: f"{loss:.3f} at step {result['validation_step']:,}",
        ),
        "Throughput": (result["tokens_per_second"], "{:,.0f} tokens/s".format),
        "Restarts": (
            result["restarts"] or None,
            lambda count: f"{count}, which took {result['share_lost_to_restarts'] or 0:.0%} of the time",
        ),
        "Time left": (result["seconds_left"], duration),
        "Last checkpoint": (result["last_checkpoint"], "step {:,}".format),
    }
    yield from ((label, spell(value)) for label, (value, spell) in shown.items() if value is not None)
    if job:
        yield "Job", f"{job['launcher']} {', '.join(job['ids'])}: {job['state'] or 'not asked'}"
        yield "Its own output", job["output"]


Config = Annotated[str | None, typer.Argument(metavar="[CONFIG]", help="Checks this config's store.")]
Store = Annotated[str | None, typer.Option(metavar="URL", help="Checks this store. By default, ./store.")]
OptionalCluster = Annotated[
    str | None, typer.Option(metavar="PROFILE", help="Checks that cluster, by a short job on it.")
]


def doctor(
    config: Config = None,
    overrides: Overrides = None,
    store: Store = None,
    cluster: OptionalCluster = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="Also train in every layout, and measure the speed.")] = False,
    as_json: Json = False,
) -> None:
    """Check versions, devices, the store, shared memory and an all-reduce. The exit status is 1 if one fails."""
    store = absolute(store or (orchestrator.load(config, overrides).store if config else "store"))
    findings = _examine_there(store, gpu, cluster) if cluster else examine_here(store, gpu)
    lines = [
        printable(line)
        for finding in findings
        for line in (
            f"{'FAILED' if finding['remedy'] else 'ok':<8}{finding['check']:<15}{finding['found']}",
            *[f"{'':<23}{finding['remedy']}"] * bool(finding["remedy"]),
        )
    ]
    healthy = not any(finding["remedy"] for finding in findings)
    show({"ok": healthy, "checks": findings}, "\n".join(lines), as_json)
    raise typer.Exit(0 if healthy else 1)


def examine_here(store: str, gpu: bool) -> list[dict[str, Any]]:
    """On the cluster that this process belongs to, or else on this machine."""
    from orchestrator.cli.progress import redirected
    from orchestrator.compute.cluster import connect
    from orchestrator.launch.doctor import examine

    is_new = is_local(store) and not os.path.exists(store)
    try:
        with tempfile.TemporaryFile() as chatter, redirected(chatter), connect() as compute:
            return [asdict(finding) for finding in examine(compute, store, gpu)]
    finally:
        if is_new:
            with suppress(OSError):
                os.rmdir(store)


def _examine_there(store: str, gpu: bool, cluster: str) -> list[dict[str, Any]]:
    from orchestrator.launch.launcher import JobSpec, load_profile
    from orchestrator.launch.status import LogReader
    from orchestrator.launch.submit import start_job

    profile = load_profile(cluster)
    if without_secrets(store) != store:
        raise InputError(f"{store} holds a secret, which would be written into the job. Leave it to the nodes")
    folder = Folder(store) / f"runs/doctor-{secrets.token_hex(2)}"
    handle = start_job(JobSpec("doctor", {"store": store, "gpu": gpu}, folder.url, profile.kind), profile, {"train"})
    typer.echo(f"Run: {folder.url}\nJob: {handle.ids[0]}\nIts own output: {handle.output}", err=True)
    seen = wait_for(folder.url, LogReader(folder))
    if seen.exit_status:
        raise typer.Exit(1)
    folder.remove("")
    return seen.record.result


_SECONDS_BEFORE_A_RETRY = 30
# A job that has waited days in a queue should not be lost to a hiccup of the store.
_SECONDS_FOR_THE_STORE = 60


class _ObsoleteJobError(OrchestratorError):
    """Its status is not 75, so that no launcher starts the job again."""


def job(
    file: Annotated[Path | None, typer.Argument(help="The job's JSON. By default, it is in the environment.")] = None,
    join: Annotated[str | None, typer.Option(help="Only serve as a node of this head.")] = None,
) -> None:
    """What `submit` starts on the cluster. It is internal, and may change."""
    from orchestrator.launch.launcher import VARIABLE, JobSpec, launcher_of

    spec = JobSpec.from_json(file.read_text() if file else os.environ.get(VARIABLE, ""))
    if join:
        return launcher_of(spec.launcher).join(join)
    promised = {"ORCHESTRATOR_CPUS": spec.cpus, "ORCHESTRATOR_GPUS": spec.gpus}
    os.environ.update({name: str(count) for name, count in promised.items() if count is not None})
    try:
        return _run_job(spec)
    except KeyboardInterrupt:
        raise StoppedError("stopped") from None
    except (InputError, _ObsoleteJobError) as error:
        launcher_of(spec.launcher).prevent_retry(str(error))
        raise


def _run_job(spec: JobSpec) -> None:
    from orchestrator.launch.launcher import launcher_of
    from orchestrator.launch.status import Heartbeat

    has_started = _check_current(spec)
    heartbeat = Heartbeat(spec.submission, spec.last)
    try:
        with heartbeat.beating(Folder(spec.address)), launcher_of(spec.launcher).ray_cluster(heartbeat):
            for retries_left in range(spec.retries, -1, -1):
                try:
                    # Only the first start gives up the lock. The later ones must resume from it.
                    return _work(spec, spec.restart and not has_started, heartbeat)
                except StoppedError as error:
                    if signalled.is_set() or not retries_left:
                        raise
                    has_started = True
                    print(without_secrets(f"{error}; retrying"), file=sys.stderr, flush=True)
                    time.sleep(_SECONDS_BEFORE_A_RETRY)
    except (StoppedError, KeyboardInterrupt):
        if heartbeat.cancelled:
            raise _ObsoleteJobError(f"cancelled: {heartbeat.state.message}") from None
        raise


def _check_current(spec: JobSpec) -> bool:
    """Returns whether an earlier job of this submission has worked on the run."""
    from orchestrator.launch.status import State, is_asked_to_stop

    if spec.submission is None:
        return False
    run = Folder(spec.address)
    with first_contact(f"{spec.address} cannot be read on {os.uname().nodename}", "store", _SECONDS_FOR_THE_STORE):
        state = State.read(run)
    if state is None:
        cause = "a folder that only the submitting machine can see" if is_local(run.url) else "on another server"
        raise InputError(f"{os.uname().nodename} does not find {run.url}: the store is {cause}")
    if state.submission != spec.submission:
        raise _ObsoleteJobError(f"{run.url} has been started again since this job was submitted")
    if is_asked_to_stop(run, state):
        raise _ObsoleteJobError("cancelled")
    return state.driver is not None


def _work(spec: JobSpec, restart: bool, heartbeat: Heartbeat) -> None:
    from orchestrator.cli.progress import drive
    from orchestrator.launch.submit import work_of
    from orchestrator.pipeline.running import Run

    if spec.task == "doctor":
        heartbeat.begin("checking the cluster")
        heartbeat.report(examine_here(**spec.config))
        return
    heartbeat.begin("looking up the inputs")
    invocation = work_of(replace(spec, restart=restart)).invocation()
    heartbeat.report(drive(invocation, heartbeat))
    if isinstance(invocation, Run):
        print(without_secrets(summarise(invocation.plan)), flush=True)
    else:
        invocation.raise_failures()
