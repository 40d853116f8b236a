"""`orchestrator checkpoints` and `report`: using what a run has left. They need only its address."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.output import Json, RunArgument, printable, show
from orchestrator.errors import DamagedError, InputError
from orchestrator.steps.step import MANIFEST, StoredRun
from orchestrator.store.filesystem import absolute, first_contact
from orchestrator.store.folder import Folder

app = typer.Typer(help="List, verify and fetch a run's checkpoints.", no_args_is_help=True)


def _open(run: str, needed: bool = True) -> tuple[Folder, dict[int, Folder]]:
    from orchestrator.checkpoints.catalog import checkpoint_folder, list_steps

    with first_contact(f"{run} cannot be read"):
        training = StoredRun.open(run).training
    kept = {step: checkpoint_folder(training, step) for step in list_steps(training)}
    if needed and not kept:
        raise InputError(f"{run} has no checkpoint yet")
    return training, kept


@app.command("list")
def list_(run: RunArgument, as_json: Json = False) -> None:
    """Show the kept checkpoints, oldest first, with their validation loss and why each is kept."""
    from orchestrator.checkpoints.catalog import reason_to_keep
    from orchestrator.checkpoints.reader import state_of
    from orchestrator.training.metrics import last_validation, read_metrics

    training, kept = _open(run, needed=False)
    best = state_of(kept[max(kept)]).get("best_step") if kept else None
    metrics, entries, lines = read_metrics(training), [], []
    for step, folder in kept.items():
        marked = reason_to_keep(training, step)
        reasons = [*(marked.split(", ") if marked else ()), *["best"] * (step == best), *["last"] * (step == max(kept))]
        validation = last_validation(metrics, up_to=step)
        entries.append({"step": step, "url": folder.url, "reasons": reasons or ["recent"], **validation})
        loss, at = validation["validation_loss"], validation["validation_step"]
        scored = "" if loss is None else f"  validation loss {loss:.3f}" + f" at step {at}" * (at != step)
        lines.append(printable(f"{step:>8}  {folder.url}  {', '.join(reasons) or 'recent'}{scored}"))
    show(entries, "\n".join(lines) or "no checkpoint yet", as_json)


@app.command()
def verify(run: RunArgument, as_json: Json = False) -> None:
    """Read every kept checkpoint and compare it with its checksums. The exit status is 1 if one is damaged."""
    from orchestrator.checkpoints.reader import faults_of

    kept = _open(run)[1]
    faults = {step: faults_of(folder) for step, folder in kept.items()}
    # A run that is still going may have retired one meanwhile.
    faults = {step: found for step, found in faults.items() if not found or kept[step].exists(MANIFEST)}
    entries = [
        {"step": step, "url": kept[step].url, "ok": not found, "faults": found} for step, found in faults.items()
    ]
    show(entries, "\n".join(f"{step:>8}  {'; '.join(found) or 'ok'}" for step, found in faults.items()), as_json)
    if damaged := [str(step) for step, found in faults.items() if found]:
        raise DamagedError(f"damaged: the checkpoint of step {', '.join(damaged)}")


@app.command()
def pull(
    run: RunArgument,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put the model.")],
    step: Annotated[int | None, typer.Option(help="A kept step. By default, the latest.")] = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Fetch this task's fine-tuned model.")] = None,
    as_json: Json = False,
) -> None:
    """Fetch a checkpoint's weights, or a fine-tuned model with its card, as a folder that transformers loads."""
    if task and step is not None:
        raise InputError("--task and --step exclude each other")
    target = folder.absolute()
    try:
        if task:
            from orchestrator.evaluation.stored import Models

            Models(run).pull(task, target)
        else:
            step = _pull_step(run, step, str(target))
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}") from None
    what, which = ("task", task) if task else ("step", step)
    show({what: which, "folder": str(target)}, f"{what} {which} is in {target}", as_json)


def _pull_step(run: str, step: int | None, target: str) -> int:
    from orchestrator.checkpoints.reader import Checkpoint, write_model_folder

    training, kept = _open(run)
    step = max(kept) if step is None else step
    if step not in kept:
        raise InputError(f"{run} has no checkpoint of step {step}; it has kept {', '.join(map(str, kept))}")
    write_model_folder(training, Checkpoint(kept[step]), Folder(target))
    return step


Address = Annotated[str, typer.Argument(metavar="RUN", help="<store>/runs/<name>, or <store>/studies/<name>.")]
Output = Annotated[Path | None, typer.Option(metavar="DIR", help="Where to put the files. By default, beside the run.")]


def report(run: Address, output: Output = None, as_json: Json = False) -> None:
    """Write report.html and report.json for a run or a study, finished or not."""
    from orchestrator.report.build import report_of
    from orchestrator.report.pages import PAGE, report_files
    from orchestrator.studies.analysis import RECORD, analyse

    address = absolute(run).rstrip("/")
    with first_contact(f"{run} cannot be read"):
        is_study = Folder(address).exists(RECORD)
    content = analyse(address) if is_study else report_of(StoredRun.open(address))
    target = Folder(str(output.absolute()) if output else address)
    try:
        for name, data in report_files(content).items():
            target.write(name, data)
    except OSError as error:
        raise InputError(
            f"{target.url} cannot be written: {error.strerror}. Name another folder with --output"
        ) from None
    show({"report": target.url, "finished": content["finished"]}, target.url_of(PAGE), as_json)
