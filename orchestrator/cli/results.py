"""`orchestrator checkpoints`, `report` and `predict`: using what a run has left. They need only its address."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.output import Json, RunArgument, printable, show
from orchestrator.errors import DamagedError, InputError, did_you_mean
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
    """Show the kept checkpoints, oldest first, and why each is kept."""
    from orchestrator.checkpoints.catalog import reason_to_keep
    from orchestrator.checkpoints.reader import state_of

    training, kept = _open(run, needed=False)
    best = state_of(kept[max(kept)]).get("best_step") if kept else None
    entries, lines = [], []
    for step, folder in kept.items():
        marked = reason_to_keep(training, step)
        reasons = [*(marked.split(", ") if marked else ()), *["best"] * (step == best), *["last"] * (step == max(kept))]
        entries.append({"step": step, "url": folder.url, "reasons": reasons or ["recent"]})
        lines.append(printable(f"{step:>8}  {folder.url}  {', '.join(reasons) or 'recent'}"))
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
    as_json: Json = False,
) -> None:
    """Fetch a checkpoint's weights as a folder that transformers loads."""
    from orchestrator.checkpoints.reader import Checkpoint, write_model_folder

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


Texts = Annotated[
    list[str],
    typer.Argument(metavar="TEXT...", help="A text. Or a pair, a question and its passage, or a text and its options."),
]
Task = Annotated[str | None, typer.Option(metavar="NAME", help="Use the model of this task, where there are several.")]
Untuned = Annotated[bool, typer.Option("--pretrained", help="Use the model as it was before any fine-tuning.")]
Tokens = Annotated[int, typer.Option(min=1, help="The most tokens to continue a text with.")]


def predict(
    run: RunArgument,
    texts: Texts,
    task: Task = None,
    pretrained: Untuned = False,
    tokens: Tokens = 40,
    as_json: Json = False,
) -> None:
    """Try a run's fine-tuned model, or have its pretrained one fill each [MASK] or continue the text."""
    from orchestrator.evaluation.steps import find_models

    if not all(map(str.strip, texts)) or any(text != text.encode(errors="replace").decode() for text in texts):
        raise InputError("TEXT is empty, or is not in the terminal's encoding")
    if task and pretrained:
        raise InputError("--task and --pretrained exclude each other")
    models = find_models(run)
    if task and task not in models.trials:
        hint = did_you_mean(task, models.trials) if models.trials else "it has none"
        raise InputError(f"{run} has no finished task '{task}' with a model to try; {hint}")
    if not task and not pretrained and models.trials and not any(mask in texts[0] for mask in ("[MASK]", "<mask>")):
        if len(models.trials) > 1:
            raise InputError(f"choose a model with --task ({', '.join(models.trials)}), or pass --pretrained")
        (task,) = models.trials
    if not task and models.pretrained is None:
        raise InputError(f"{run} has no finished model yet")

    from orchestrator.evaluation import predict

    if task:
        result, text = predict.predict_task(models.tasks[task], models.trials[task], models.pretrained, texts)
        result, lines = {"task": task} | result, [text]
    else:
        assert models.pretrained
        result = predict.predict_tokens(models.pretrained, " ".join(texts), tokens)
        if result["kind"] == "masks":
            lines = [
                ", ".join(f"{one['text']} ({one['probability']:.1%})" for one in top) for top in result["prediction"]
            ]
        else:
            lines = f"{result['text']}{result['prediction']}".split("\n")
    show(result, "\n".join(map(printable, lines)), as_json)
