"""Tries a model on text that a person has typed."""

from __future__ import annotations

import re
from typing import Any

from orchestrator.config.evaluate import TaskConfig
from orchestrator.errors import InputError
from orchestrator.evaluation import metrics
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.encoding import split_words
from orchestrator.evaluation.kinds.supervised import Setup, Supervised
from orchestrator.evaluation.kinds.table import kind_for
from orchestrator.evaluation.language_model import Query, Writer, load_language_model
from orchestrator.evaluation.models import local_folder
from orchestrator.evaluation.steps import MODEL
from orchestrator.steps.step import Result
from orchestrator.training.devices import likely_device

MASK = "[MASK]"

_GUESSES = 5
_MENTION = re.compile(r"\[\[(.+?)\]\]")


def try_task(trial: Result, pretrained: Result | None, texts: list[str]) -> dict[str, Any]:
    """With the trial's fine-tuned model, or with `pretrained` where it scored that as it is."""
    name, setup = trial.summary["kind"], dict(trial.summary["setup"])
    settings = {key: setup.pop(key) for key in ("stride", "max_answer_length")}
    example = _example(name, texts)
    model, prefix = (trial, f"{MODEL}/") if trial.summary["training"] else (pretrained, "")
    if model is None:
        raise InputError("the model that this run scored is no longer in the store")
    with local_folder(model, prefix) as folder:
        kind = kind_for(name, folder)
        assert issubclass(kind, Supervised)
        task = TaskConfig.model_construct(kind=name, test={}, **settings)
        (prediction,) = kind.restore(folder, task, Setup(**setup), likely_device()).predict([example])
    if name == "multiple_choice" and prediction["prediction"] is not None:
        prediction["option"] = example.options[prediction["prediction"]]
    if name == "tagging" and metrics.are_entity_tags(setup["labels"]):
        found = metrics.entities(prediction["prediction"])
        prediction["entities"] = [{"text": " ".join(example.texts[at:end]), "type": tag} for tag, at, end in found]
    return {"kind": name} | prediction


def _example(kind: str, texts: list[str]) -> Example:
    def expect(is_met: bool, wanted: str) -> None:
        if not is_met:
            raise InputError(f"a {kind} task takes {wanted}")

    if kind == "multiple_choice":
        expect(len(texts) >= 3, "a text and then two options or more, each as an argument of its own")
        return Example(texts[:1], options=texts[1:])
    if kind == "tagging":
        expect(len(texts) == 1, "one text")
        return Example(split_words(texts[0]))
    if kind == "relation":
        marked = list(_MENTION.finditer(texts[0]))
        expect(len(texts) == 1 and len(marked) in (1, 2), "one text, with [[two brackets]] round each mention")
        spans = [(found.start() - 4 * at, found.end() - 4 * (at + 1)) for at, found in enumerate(marked)]
        return Example([_MENTION.sub(r"\1", texts[0])], spans=spans)
    if kind == "question_answering":
        expect(len(texts) == 2, "a question and then a passage")
    expect(len(texts) <= 2, "one text or a pair")
    return Example(texts)


def try_language_model(model: Result, text: str, new_tokens: int) -> dict[str, Any]:
    """Fills each mask, or continues the text."""
    with local_folder(model) as folder:
        language = load_language_model(folder, None, 1, likely_device())
        if language.style != "masked":
            (written,) = Writer(language, new_tokens).write(language.framer.pieces([text.rstrip(" ")]))
            return {"kind": "continuation", "text": text.rstrip(" "), "prediction": written}
        tokenizer = language.tokenizer
        ids = tokenizer(text.replace(MASK, tokenizer.mask_token), verbose=False).input_ids
        positions = [at for at, piece in enumerate(ids) if piece == tokenizer.mask_token_id]
        if not positions:
            raise InputError(f"this model fills masks: put {MASK} where it should guess")
        if len(ids) > language.framer.max_length:
            raise InputError(f"the text has {len(ids)} tokens, and the model takes {language.framer.max_length}")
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
