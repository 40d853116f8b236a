"""`orchestrator run`."""

from __future__ import annotations

from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.options import ConfigArgument, Json, Overrides, Until, show
from orchestrator.errors import InputError, StoppedError

Restart = Annotated[
    bool, typer.Option("--restart", help="Give up an unfinished run's lock, and its training if need be.")
]
Repair = Annotated[
    bool, typer.Option("--repair", help="Check every file of the finished stages, and build damaged ones again.")
]
StoredCorpus = Annotated[
    bool, typer.Option("--stored-corpus", help="Refuse to build a corpus, as on machines whose GPUs would idle.")
]


def run(
    config: ConfigArgument,
    overrides: Overrides = None,
    until: Until = None,
    restart: Restart = False,
    repair: Repair = False,
    stored_corpus: StoredCorpus = False,
    as_json: Json = False,
) -> None:
    """Build what is missing, and resume what was cut off."""
    try:
        loaded = orchestrator.load(config, overrides)

        from orchestrator.cli.driving import drive
        from orchestrator.cli.summary import summarise
        from orchestrator.pipeline.running import Run

        invocation = Run(loaded, until, restart, repair)
        if stored_corpus and any(planned.step.name == "corpus" for planned in invocation.plan.missing):
            raise InputError("this config's corpus is not in the store. Build it first, with --until corpus")
        result = drive(invocation)
    except KeyboardInterrupt:
        raise StoppedError("stopped") from None
    show(result, summarise(invocation.plan), as_json)
