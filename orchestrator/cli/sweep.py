"""`orchestrator sweep`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from orchestrator.cli.options import Json, Overrides, show
from orchestrator.cli.run import Restart
from orchestrator.cli.words import printable
from orchestrator.errors import StoppedError

StudyArgument = Annotated[str, typer.Argument(metavar="STUDY", help="A YAML file, a URL or a shipped study's name.")]


def sweep(study: StudyArgument, overrides: Overrides = None, restart: Restart = False, as_json: Json = False) -> None:
    """Run a controlled comparison, or what is missing of it. Overrides apply to its base."""
    try:
        from orchestrator.studies.loading import load_study

        loaded = load_study(study, overrides)

        from orchestrator.cli.driving import drive
        from orchestrator.store.folder import Folder
        from orchestrator.studies.sweeping import Sweep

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
    from orchestrator.report.words import effect_name, interval

    for name, metric in report["metrics"].items():
        direction = "lower" if metric["lower_is_better"] else "higher"
        yield from ("", f"{name} ({direction} is better), with {100 * report['confidence']:g}% intervals over seeds")
        for effect in metric["effects"]:
            yield f"  {effect_name(effect)}: {interval(effect, signed=True)}, {effect['verdict']}"
    yield from ("", *(f"Warning: {warning}" for warning in report["warnings"])) if report["warnings"] else ()
