"""`orchestrator checkpoints`. These need only the run's address: no Ray, no torch and no DeepSpeed."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import Json, RunArgument, show
from orchestrator.errors import DamagedError, InputError

if TYPE_CHECKING:
    from orchestrator.store.folder import Folder

app = typer.Typer(help="List, verify and fetch a run's checkpoints.", no_args_is_help=True)


def _open(run: str, needed: bool = True) -> tuple[Folder, dict[int, Folder]]:
    from orchestrator.checkpoints.catalog import checkpoint_folder, list_steps
    from orchestrator.steps.lock import find_training
    from orchestrator.store.retries import first_contact

    with first_contact(f"{run} cannot be read"):
        training = find_training(run)
    kept = {step: checkpoint_folder(training, step) for step in list_steps(training)}
    if needed and not kept:
        raise InputError(f"{run} has no checkpoint yet")
    return training, kept


@app.command("list")
def list_(run: RunArgument, as_json: Json = False) -> None:
    """Show the kept checkpoints, oldest first."""
    entries = [{"step": step, "url": folder.url} for step, folder in _open(run, needed=False)[1].items()]
    show(entries, "\n".join(f"{entry['step']:>8}  {entry['url']}" for entry in entries) or "no checkpoint yet", as_json)


@app.command()
def verify(run: RunArgument, as_json: Json = False) -> None:
    """Read every kept checkpoint and compare it with its checksums. The exit status is 1 if one is damaged."""
    from orchestrator.checkpoints.reading import faults_of
    from orchestrator.steps.result import MANIFEST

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
    as_json: Json = False,
) -> None:
    """Fetch a checkpoint's weights as a folder that transformers loads."""
    from orchestrator.checkpoints.model_folder import write_model_folder
    from orchestrator.checkpoints.reading import Checkpoint
    from orchestrator.store.folder import Folder

    training, kept = _open(run)
    step = max(kept) if step is None else step
    if step not in kept:
        raise InputError(f"{run} has no checkpoint of step {step}; it has kept {', '.join(map(str, kept))}")
    target = str(folder.absolute())
    try:
        write_model_folder(training, Checkpoint(kept[step]), Folder(target))
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}") from None
    show({"step": step, "folder": target}, f"step {step} is in {target}", as_json)
