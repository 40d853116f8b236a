"""`orchestrator predict`: runs a model on text from the command line."""

from __future__ import annotations

from typing import Any

from orchestrator.config.evaluate import FINE_TUNED, Task
from orchestrator.errors import InputError
from orchestrator.evaluation.language_model import Generator, Query, load_language_model
from orchestrator.evaluation.models import local_folder, open_device
from orchestrator.evaluation.tasks.base import Prediction, Setup, SupervisedModel, SupervisedTask
from orchestrator.steps.step import Result

MASK = "[MASK]"

_GUESSES = 5


def predict_task(
    settings: dict[str, Any], trial: Result, pretrained: Result | None, texts: list[str]
) -> tuple[Prediction, str]:
    """The prediction, and its description. The model is the trial's, or `pretrained` if that was scored as it is."""
    task = Task.choose(settings["kind"], settings)
    assert isinstance(task, SupervisedTask)
    example = task.typed_example(texts)
    setup = Setup(**{key: value for key, value in trial.summary["setup"].items() if key in vars(Setup())})
    model, prefix = (trial, f"{FINE_TUNED}/") if trial.summary["training"] else (pretrained, "")
    if model is None:
        raise InputError("the model that this run scored is no longer in the store")
    with local_folder(model, prefix) as folder:
        model_class = task.model_class_for(folder)
        assert issubclass(model_class, SupervisedModel)
        (prediction,) = model_class.restore(folder, task, setup, open_device()).predict([example])
    prediction = {"kind": task.kind} | prediction | task.annotate(example, prediction, setup)
    return prediction, prediction["written"] if "written" in prediction else task.describe(prediction)


def predict_tokens(model: Result, text: str, new_tokens: int) -> dict[str, Any]:
    """Fills each mask, or continues the text."""
    with local_folder(model) as folder:
        language = load_language_model(folder, None, 1, open_device())
        if language.style != "masked":
            (written,) = Generator(language, new_tokens).generate(language.builder.pieces([text.rstrip(" ")]))
            return {"kind": "continuation", "text": text.rstrip(" "), "prediction": written}
        tokenizer = language.tokenizer
        ids = tokenizer(text.replace(MASK, tokenizer.mask_token), verbose=False).input_ids
        positions = [at for at, piece in enumerate(ids) if piece == tokenizer.mask_token_id]
        if not positions:
            raise InputError(f"this model fills masks: put {MASK} where it should guess")
        if len(ids) > language.builder.max_length:
            raise InputError(f"the text has {len(ids)} tokens, and the model takes {language.builder.max_length}")
        query = Query(0, ids, positions, [])
        best = language.logits([query], [(0, query)])[:, : len(tokenizer)].softmax(-1).topk(_GUESSES)
    guesses = [
        [
            {"text": tokenizer.decode([piece]).strip(), "probability": round(share, 6)}
            for piece, share in zip(pieces, shares, strict=True)
        ]
        for pieces, shares in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]
    return {"kind": "masks", "prediction": guesses}
