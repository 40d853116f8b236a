"""`orchestrator status`, `logs` and `cancel`. They need only the run's address, on any machine."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Annotated, Any

import typer

from orchestrator.cli.options import Json, RunArgument, show
from orchestrator.cli.words import amount, duration, printable

Follow = Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run has ended.")]
Grace = Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long the run may take to save first.")]


def status(run: RunArgument, as_json: Json = False) -> None:
    """Show what a run is doing, and whether it is still alive."""
    from orchestrator.launch.observing import open_run, status_of

    result = status_of(open_run(run))
    show(result, "\n".join(f"{label:<16}{printable(text)}" for label, text in _describe(result)), as_json)


def logs(run: RunArgument, follow: Follow = False) -> None:
    """Print a run's logs, from its first start to its latest."""
    from orchestrator.launch import following
    from orchestrator.launch.observing import open_run

    folder = open_run(run)
    reader = following.LogReader(folder)
    print_log(text := reader.read(), sys.stdout)
    if follow:
        with suppress(KeyboardInterrupt):
            print(f"The run is {following.follow(folder, reader, _print_output).state}.", file=sys.stderr)
    elif not text:
        print("There is no log yet. `status` says why.", file=sys.stderr)


def cancel(run: RunArgument, grace: Grace = 300, as_json: Json = False) -> None:
    """Stop a run after a checkpoint, and end its job. Running or submitting it again resumes it."""
    from orchestrator.launch import following
    from orchestrator.launch.observing import open_run

    folder = open_run(run)
    done = following.cancel(folder, grace, lambda note: print_log(f"{note}\n", sys.stderr))
    show({"run": folder.url, "cancelled": done}, "Cancelled." if done else "The run had ended already.", as_json)


def print_log(text: str, stream: IO[str]) -> None:
    """A log may quote web pages, which must not be able to send the terminal commands."""
    stream.write("\n".join(printable(line.expandtabs()) for line in text.split("\n")))
    stream.flush()


def _print_output(text: str) -> None:
    print_log(text, sys.stdout)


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
    shown = {
        "Step": (result["step"], "{:,}".format),
        "Loss": (result["loss"], "{:.3f}".format),
        "Time left": (result["seconds_left"], duration),
        "Last checkpoint": (result["last_checkpoint"], "step {:,}".format),
    }
    yield from ((label, spell(value)) for label, (value, spell) in shown.items() if value is not None)
    if job:
        yield "Job", f"{job['launcher']} {', '.join(job['ids'])}: {job['state'] or 'not asked'}"
        yield "Its own output", job["output"]
