"""`orchestrator run`."""

from __future__ import annotations

from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.options import ConfigArgument, Json, Overrides, Until, show
from orchestrator.errors import StoppedError

Restart = Annotated[
    bool, typer.Option("--restart", help="Give up an unfinished run's lock, and its training if need be.")
]


def run(
    config: ConfigArgument,
    overrides: Overrides = None,
    until: Until = None,
    restart: Restart = False,
    as_json: Json = False,
) -> None:
    """Build what is missing, and resume what was cut off."""
    try:
        loaded = orchestrator.load(config, overrides)

        from orchestrator.cli.log_file import output_to_log
        from orchestrator.cli.summary import summarise
        from orchestrator.cli.terminal import watching
        from orchestrator.pipeline.running import Run

        invocation = Run(loaded, until, restart)
        with watching() as progress:
            result = invocation.execute(progress, logging_to=lambda folder: output_to_log(folder, progress))
    except KeyboardInterrupt:
        raise StoppedError("stopped") from None
    show(result, summarise(invocation.plan), as_json)
