"""`orchestrator submit`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import ConfigArgument, Json, Overrides, Until, show
from orchestrator.cli.run import Restart

if TYPE_CHECKING:
    from orchestrator.launch.following import LogReader
    from orchestrator.launch.observing import Observation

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
    from orchestrator.config.cluster_loading import load_profile
    from orchestrator.launch.work import load_work

    profile, work = load_profile(cluster), load_work(config, overrides, until, restart)

    from orchestrator.cli.terminal import watching
    from orchestrator.launch import submitting
    from orchestrator.launch.following import LogReader
    from orchestrator.store.folder import Folder

    address = work.address
    if dry_run:
        text = submitting.dry_run(work, profile)
        return show({"run": address, "job_id": None, "dry_run": text}, text.rstrip("\n"), as_json)
    submitting.refuse_if_under_way(address)
    reader = LogReader(Folder(address), skip_existing=True)
    with watching() as progress:
        handle = submitting.submit(work, profile, progress)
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
    from orchestrator.cli.follow import print_log
    from orchestrator.launch.following import follow
    from orchestrator.store.folder import Folder

    try:
        seen = follow(Folder(address), reader, lambda text: print_log(text, sys.stderr))
    except KeyboardInterrupt:
        print("The job goes on. `cancel` stops it.", file=sys.stderr)
        raise typer.Exit(1) from None
    if seen.exit_status:
        job = f" ({seen.job.detail})" if seen.job and seen.job.state == "ended" else ""
        print_log(f"{seen.state}: {seen.record.message or 'its driver is gone'}{job}\n", sys.stderr)
    return seen
