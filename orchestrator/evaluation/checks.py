"""Proofs that a saved fine-tuned model gives our predictions in plain transformers."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from scipy.special import expit, softmax

from orchestrator.errors import OrchestratorError
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.kinds.supervised import Call, Supervised
from orchestrator.evaluation.kinds.text_to_text import TextToText

_EXAMPLES_TO_ENCODE, _EXAMPLES_TO_RUN, _EXAMPLES_TO_WRITE = 64, 4, 2
# Relative to the largest score. It allows for TF32, and for other padding.
_TOLERANCE = 5e-3


def check_tokenizer(kind: Supervised, examples: Sequence[Example]) -> None:
    """The part that needs no weights, and so can fail before any time is spent on training."""
    with tempfile.TemporaryDirectory(prefix="orchestrator-tokenizer-") as scratch:
        kind.config.save_pretrained(scratch)
        kind.save_tokenizer(scratch)
        _check_ids(kind, transformers.AutoTokenizer.from_pretrained(scratch), examples)


@torch.inference_mode()
def check_saved(kind: Supervised, folder: str, examples: Sequence[Example]) -> str:
    """Returns what was compared: `predictions`, or only `ids` where transformers has no class for the head."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    _check_ids(kind, tokenizer, examples)
    if kind.network.own_head:
        return "ids"
    head = "Seq2SeqLM" if isinstance(kind, TextToText) else kind.network.head
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder).to(kind.device)
    if isinstance(kind, TextToText):
        _check_writing(kind, model, tokenizer, examples[:_EXAMPLES_TO_WRITE])
    elif calls := _calls(kind, examples, _EXAMPLES_TO_RUN):
        scores = kind.score_rows([call.row for call in calls])
        _check_scores(kind, model, tokenizer, calls, scores)
        _check_pipeline(kind, model, tokenizer, calls[0], scores[0])
    return "predictions"


def _calls(kind: Supervised, examples: Sequence[Example], count: int) -> list[Call]:
    spread = examples[:: max(len(examples) // count, 1)][:count]
    return [call for example in spread for call in kind.calls(example)]


def _encode(tokenizer: Any, call: Call) -> dict[str, list[int]]:
    pair, is_split = None if call.pair is None else [call.pair], not isinstance(call.text, str)
    encoded = tokenizer([call.text], pair, is_split_into_words=is_split, truncation=call.truncation)
    return {name: rows[0] for name, rows in encoded.items()}


def _check_ids(kind: Supervised, tokenizer: Any, examples: Sequence[Example]) -> None:
    for call in _calls(kind, examples, _EXAMPLES_TO_ENCODE):
        encoded, types = _encode(tokenizer, call), call.row.types if kind.network.uses_types else None
        _expect(encoded["input_ids"] == call.row.ids and encoded.get("token_type_ids") == types, "token ids", call)


def _check_scores(kind: Supervised, model: Any, tokenizer: Any, calls: list[Call], ours: list[np.ndarray]) -> None:
    """In one batch, padded as the saved tokenizer pads."""
    batch = tokenizer.pad([_encode(tokenizer, call) for call in calls], return_tensors="pt").to(kind.device)
    head = kind.network.head
    output = model(**{name: rows[:, None] if head == "MultipleChoice" else rows for name, rows in batch.items()})
    logits = torch.stack([output.start_logits, output.end_logits], -1) if head == "QuestionAnswering" else output.logits
    for call, own, theirs, mask in zip(calls, ours, logits, batch["attention_mask"].bool(), strict=True):
        if own.ndim == 2:
            own, theirs = own[: len(call.row.ids)], theirs[mask]
        _expect(_are_close(own, theirs.cpu().numpy()), "scores", call)


def _check_pipeline(kind: Supervised, model: Any, tokenizer: Any, call: Call, ours: np.ndarray) -> None:
    parts = {"model": model, "tokenizer": tokenizer, "device": kind.device}
    if kind.network.head == "TokenClassification":
        found = transformers.pipeline("token-classification", **parts)(call.text, ignore_labels=[])
        expected = softmax(ours, -1).max(-1)[[piece["index"] for piece in found]]
        _expect(_are_close(expected, [piece["score"] for piece in found]), "scores in `pipeline`", call)
    elif kind.network.head == "SequenceClassification" and len(kind.setup.labels) != 1:
        pair = {} if call.pair is None else {"text_pair": call.pair}
        best = transformers.pipeline("text-classification", **parts)({"text": call.text} | pair, truncation=True)
        expected = ours if kind.outputs else expit(ours) if kind.setup.many_labels else softmax(ours)
        _expect(_are_close(expected.max(), best["score"]), "scores in `pipeline`", call)


def _check_writing(kind: TextToText, model: Any, tokenizer: Any, examples: Sequence[Example]) -> None:
    for example in examples:  # One at a time on both sides, so that no padding can tip a tie.
        (call,), (ours,) = kind.calls(example), kind.predict([example])
        (ids,) = model.generate(**tokenizer.pad([_encode(tokenizer, call)], return_tensors="pt").to(kind.device))
        _expect(tokenizer.decode(ids[1:], skip_special_tokens=True).strip() == ours["written"], "answers", call)


def _are_close(ours: np.ndarray, theirs: Any) -> bool:
    return bool(np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * np.abs(ours).max(initial=0) + 1e-5))


def _expect(agrees: bool, what: str, call: Call) -> None:
    if not agrees:
        raise OrchestratorError(
            f"in transformers, the fine-tuned model gives other {what} than here for {call.text!r:.200}, so it is not "
            "saved. The task's `export: false` scores it without saving it"
        )
