"""`orchestrator doctor`."""

from __future__ import annotations

import os
import secrets
import tempfile
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

import typer

import orchestrator
from orchestrator.cli.options import Json, Overrides, show
from orchestrator.cli.words import printable
from orchestrator.errors import InputError
from orchestrator.store.filesystem import absolute, is_local, without_secrets

Config = Annotated[str | None, typer.Argument(metavar="[CONFIG]", help="Checks this config's store.")]
Store = Annotated[str | None, typer.Option(metavar="URL", help="Checks this store. By default, ./store.")]
Cluster = Annotated[str | None, typer.Option(metavar="PROFILE", help="Checks that cluster, by a short job on it.")]


def doctor(
    config: Config = None,
    overrides: Overrides = None,
    store: Store = None,
    cluster: Cluster = None,
    as_json: Json = False,
) -> None:
    """Check versions, devices, the store, shared memory and an all-reduce. The exit status is 1 if one fails."""
    store = absolute(store or (orchestrator.load(config, overrides).store if config else "store"))
    findings = _examine_there(store, cluster) if cluster else examine_here(store)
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


def examine_here(store: str) -> list[dict[str, Any]]:
    """On the cluster that this process belongs to, or else on this machine."""
    from orchestrator.cli.log_file import redirected
    from orchestrator.compute.cluster import connect
    from orchestrator.launch.doctor import examine

    is_new = is_local(store) and not os.path.exists(store)
    try:
        with tempfile.TemporaryFile() as chatter, redirected(chatter), connect() as compute:
            return [asdict(finding) for finding in examine(compute, store)]
    finally:
        if is_new:
            with suppress(OSError):
                os.rmdir(store)


def _examine_there(store: str, cluster: str) -> list[dict[str, Any]]:
    from orchestrator.cli.submit import wait_for
    from orchestrator.config.cluster_loading import load_profile
    from orchestrator.launch.following import LogReader
    from orchestrator.launch.order import Order
    from orchestrator.launch.submitting import hand_over
    from orchestrator.store.folder import Folder

    profile = load_profile(cluster)
    if without_secrets(store) != store:
        raise InputError(f"{store} holds a secret, which would be written into the job. Leave it to the nodes")
    folder = Folder(store) / f"runs/doctor-{secrets.token_hex(2)}"
    handle = hand_over(Order("doctor", {"store": store}, folder.url, profile.kind), profile, {"train"})
    typer.echo(f"Run: {folder.url}\nJob: {handle.ids[0]}\nIts own output: {handle.output}", err=True)
    seen = wait_for(folder.url, LogReader(folder))
    if seen.exit_status:
        raise typer.Exit(1)
    folder.remove("")
    return seen.record.result
