"""The table of commands, and the one place where a failure becomes a message and an exit status."""

from __future__ import annotations

import sys

import typer

from orchestrator.cli import cluster, job, plan, results, run
from orchestrator.errors import DamagedError, OrchestratorError, StoppedError
from orchestrator.steps.process import interruptible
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
app.command()(cluster.submit)
app.command()(cluster.status)
app.command()(cluster.logs)
app.command()(cluster.cancel)
app.command()(cluster.doctor)
app.command(hidden=True)(job.job)
app.command()(run.sweep)
app.command()(results.report)
app.command()(results.predict)
app.command()(plan.explain)
app.command()(plan.recipes)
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
