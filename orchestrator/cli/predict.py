"""`orchestrator predict`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from orchestrator.cli.options import Json, RunArgument, show
from orchestrator.cli.words import printable
from orchestrator.config.section import did_you_mean
from orchestrator.errors import InputError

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
    from orchestrator.evaluation.finding import find_models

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

    from orchestrator.evaluation import trying

    if task:
        result = {"task": task} | trying.try_task(models.trials[task], models.pretrained, texts)
    else:
        assert models.pretrained
        result = trying.try_language_model(models.pretrained, " ".join(texts), tokens)
    show(result, "\n".join(map(printable, _in_words(result))), as_json)


def _in_words(result: dict[str, Any]) -> list[str]:
    answer = result["prediction"]
    if "written" in result:
        return [result["written"]]
    match result["kind"]:
        case "continuation":
            return f"{result['text']}{answer}".split("\n")
        case "masks":
            return [", ".join(f"{one['text']} ({one['probability']:.1%})" for one in guesses) for guesses in answer]
        case "tagging":
            return [" ".join(f"{word}/{tag}" for word, tag in zip(result["words"], answer, strict=True))]
        case "multiple_choice":
            return [f"{result['option']} ({result['probabilities'][answer]:.1%})"]
        case "regression":
            return [f"{answer:.3f}"]
        case "question_answering":
            return [answer or "(no answer)"]
    return [f"{answer} ({result['probability']:.1%})" if "probability" in result else ", ".join(answer) or "(none)"]
