"""`orchestrator run` and `sweep`, the table of commands, and where a failure becomes a message and an exit status."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import orchestrator
from orchestrator.cli import cluster, plan, predict, preview, results
from orchestrator.cli.output import ConfigArgument, Json, Overrides, Restart, Until, printable, show, summarise
from orchestrator.errors import DamagedError, InputError, OrchestratorError, StoppedError
from orchestrator.steps.process import interruptible
from orchestrator.store.filesystem import without_secrets
from orchestrator.store.folder import Folder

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
        from orchestrator.studies.sweep import Sweep

        invocation = Sweep(loaded, restart)
        result = drive(invocation)
    except KeyboardInterrupt:
        raise StoppedError("stopped") from None
    lines = [
        *_describe_effects(Folder(result["report"]).read_json("report.json")),
        "",
        f"Report: {result['report']}/report.html",
    ]
    show(result, "\n".join(map(printable, lines)), as_json)
    invocation.raise_failures()


def _describe_effects(report: dict[str, Any]) -> Iterator[str]:
    from orchestrator.report.pages import effect_name, interval

    for name, metric in report["metrics"].items():
        direction = "lower" if metric["lower_is_better"] else "higher"
        yield from ("", f"{name} ({direction} is better), with {100 * report['confidence']:g}% intervals over seeds")
        for effect in metric["effects"]:
            yield f"  {effect_name(effect)}: {interval(effect, signed=True)}, {effect['verdict']}"
    yield from ("", *(f"Warning: {warning}" for warning in report["warnings"])) if report["warnings"] else ()


app = typer.Typer(
    help="One YAML file takes raw web pages to a pretrained, exported language model. Try: orchestrator run quickstart",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run)
app.command()(plan.plan)
app.command()(cluster.submit)
app.command()(cluster.status)
app.command()(cluster.logs)
app.command()(cluster.cancel)
app.command()(cluster.doctor)
app.command(hidden=True)(cluster.job)
app.command()(sweep)
app.command()(results.report)
app.command()(predict.predict)
app.command()(predict.search)
app.command()(preview.preview)
app.command()(plan.explain)
app.command()(plan.recipes)
app.command()(plan.reference)
app.add_typer(results.app, name="checkpoints")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with interruptible():
            app(prog_name="orchestrator")
    except StoppedError as error:
        print(without_secrets(f"{error}. The same command resumes the run."), file=sys.stderr)
        sys.exit(error.exit_status)
    except OrchestratorError as error:
        in_a_step = isinstance(error, DamagedError) and error.url and "/checkpoints/" not in error.url
        remedy = ". `orchestrator run CONFIG --repair`, with the config that made it, builds it again"
        print(without_secrets(f"error: {error}{remedy if in_a_step else ''}"), file=sys.stderr)
        sys.exit(error.exit_status)
