"""`orchestrator predict`: runs a model on text from the command line."""

from __future__ import annotations

import json
from typing import Any

from orchestrator.errors import InputError
from orchestrator.evaluation.documents import as_json
from orchestrator.evaluation.language_model import Generator, Query, load_language_model
from orchestrator.evaluation.models import local_folder, open_device
from orchestrator.evaluation.stored import StoredModel
from orchestrator.evaluation.tasks.base import Prediction, SupervisedTask
from orchestrator.steps.step import Result

MASK = "[MASK]"

_GUESSES = 5


def predict_task(stored: StoredModel, texts: list[str]) -> tuple[Prediction, str]:
    """The prediction, and its description."""
    task = stored.task
    if not isinstance(task, SupervisedTask):
        raise InputError(f"a {task.kind} task takes its documents through --input")
    example = task.typed_example(texts)
    (prediction,) = stored.open(open_device()).predict_whole([example])
    prediction = {"kind": task.kind} | prediction | task.annotate(example, prediction, stored.setup)
    text = prediction["written"] if "written" in prediction else task.describe(prediction)
    return json.loads(json.dumps(prediction, default=as_json)), text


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
