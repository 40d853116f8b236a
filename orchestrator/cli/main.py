"""The table of commands, and the one place where a failure becomes a message and an exit status."""

from __future__ import annotations

import sys

import typer

from orchestrator.cli import (
    checkpoints,
    doctor,
    explain,
    follow,
    job,
    plan,
    predict,
    recipes,
    report,
    run,
    submit,
    sweep,
)
from orchestrator.errors import DamagedError, OrchestratorError, StoppedError
from orchestrator.steps.stopping import interruptible
from orchestrator.store.filesystem import without_secrets

app = typer.Typer(
    help="One YAML file takes raw web pages to a pretrained, exported language model. Try: orchestrator run quickstart",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run.run)
app.command()(plan.plan)
app.command()(submit.submit)
app.command()(follow.status)
app.command()(follow.logs)
app.command()(follow.cancel)
app.command()(doctor.doctor)
app.command(hidden=True)(job.job)
app.command()(sweep.sweep)
app.command()(report.report)
app.command()(predict.predict)
app.command()(explain.explain)
app.command()(recipes.recipes)
app.add_typer(checkpoints.app, name="checkpoints")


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
