"""`orchestrator run` and `sweep`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

import typer

import orchestrator
from orchestrator.cli.output import ConfigArgument, Json, Overrides, Until, printable, show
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

        from orchestrator.cli.progress import drive
        from orchestrator.cli.summary import summarise
        from orchestrator.pipeline.running import Run

        invocation = Run(loaded, until, restart, repair)
        if stored_corpus and any(planned.step.name == "corpus" for planned in invocation.plan.missing):
            raise InputError("this config's corpus is not in the store. Build it first, with --until corpus")
        result = drive(invocation)
    except KeyboardInterrupt:
        raise StoppedError("stopped") from None
    show(result, summarise(invocation.plan), as_json)


StudyArgument = Annotated[str, typer.Argument(metavar="STUDY", help="A YAML file, a URL or a shipped study's name.")]


def sweep(study: StudyArgument, overrides: Overrides = None, restart: Restart = False, as_json: Json = False) -> None:
    """Run a controlled comparison, or what is missing of it. Overrides apply to its base."""
    try:
        from orchestrator.studies.design import load_study

        loaded = load_study(study, overrides)

        from orchestrator.cli.progress import drive
        from orchestrator.store.folder import Folder
        from orchestrator.studies.sweep import Sweep

        invocation = Sweep(loaded, restart)
        result = drive(invocation)
    except KeyboardInterrupt:
        raise StoppedError("stopped") from None
    lines = [
        *describe(Folder(result["report"]).read_json("report.json")),
        "",
        f"Report: {result['report']}/report.html",
    ]
    show(result, "\n".join(map(printable, lines)), as_json)
    invocation.raise_failures()


def describe(report: dict[str, Any]) -> Iterator[str]:
    from orchestrator.report.pages import effect_name, interval

    for name, metric in report["metrics"].items():
        direction = "lower" if metric["lower_is_better"] else "higher"
        yield from ("", f"{name} ({direction} is better), with {100 * report['confidence']:g}% intervals over seeds")
        for effect in metric["effects"]:
            yield f"  {effect_name(effect)}: {interval(effect, signed=True)}, {effect['verdict']}"
    yield from ("", *(f"Warning: {warning}" for warning in report["warnings"])) if report["warnings"] else ()
