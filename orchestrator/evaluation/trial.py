"""One trial on its worker: read the task, fine-tune, score, save, and check what was saved."""

from __future__ import annotations

import json
import shutil
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import transformers
from scipy.special import expit, softmax

from orchestrator.config.evaluate import FINE_TUNED, Task
from orchestrator.data.sampling import mix
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.evaluation.bootstrap import resampled
from orchestrator.evaluation.breakdown import BREAKDOWN, BREAKDOWN_FORMAT, break_down
from orchestrator.evaluation.contrastive import train_contrastively
from orchestrator.evaluation.dataset import Dataset, read_dataset
from orchestrator.evaluation.distillation import distil
from orchestrator.evaluation.examples import Example
from orchestrator.evaluation.fine_tuning import Report, Session, fine_tune
from orchestrator.evaluation.metrics import Metrics
from orchestrator.evaluation.models import local_folder, open_device
from orchestrator.evaluation.placement import RANK_TIMEOUT_SECONDS
from orchestrator.evaluation.pooling import read_pooling
from orchestrator.evaluation.tasks.base import Call, Prediction, SupervisedModel, TaskModel
from orchestrator.evaluation.tasks.embedding import EmbeddingModel
from orchestrator.evaluation.tasks.retrieval import RetrievalModel
from orchestrator.evaluation.tasks.text_to_text import TextToTextModel
from orchestrator.export.model_card import CARD
from orchestrator.export.task_card import task_card
from orchestrator.steps.job import WORK
from orchestrator.steps.step import Result
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import InputFile
from orchestrator.training import devices
from orchestrator.training.single_device import SingleProcessGroup

_EXAMPLES_TO_ENCODE, _EXAMPLES_TO_RUN, _EXAMPLES_TO_WRITE = 64, 4, 2
# Relative to the largest score. It allows for TF32, and for other padding.
_TOLERANCE = 5e-3


def check_tokenizer(task_model: SupervisedModel, examples: Sequence[Example]) -> None:
    """The part that needs no weights, and so can fail before any time is spent on training."""
    with tempfile.TemporaryDirectory(prefix="orchestrator-tokenizer-") as scratch:
        task_model.config.save_pretrained(scratch)
        task_model.save_tokenizer(scratch)
        _check_ids(task_model, transformers.AutoTokenizer.from_pretrained(scratch), examples)


@torch.inference_mode()
def check_saved(task_model: SupervisedModel, folder: str, examples: Sequence[Example]) -> str:
    """Returns what was compared: `predictions`, or only `ids` where transformers has no class for the head."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    _check_ids(task_model, tokenizer, examples)
    if task_model.network.own_head:
        return "ids"
    if isinstance(task_model, EmbeddingModel):
        _check_vectors(task_model, folder, _calls(task_model, examples, _EXAMPLES_TO_RUN))
        return "predictions"
    head = "Seq2SeqLM" if isinstance(task_model, TextToTextModel) else task_model.network.head
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder).to(task_model.device)
    if isinstance(task_model, TextToTextModel):
        _check_writing(task_model, model, tokenizer, examples[:_EXAMPLES_TO_WRITE])
    elif calls := _calls(task_model, examples, _EXAMPLES_TO_RUN):
        scores = task_model.score_rows([call.row for call in calls])
        _check_scores(task_model, model, tokenizer, calls, scores)
        _check_pipeline(task_model, model, tokenizer, calls[0], scores[0])
    return "predictions"


def _calls(task_model: SupervisedModel, examples: Sequence[Example], count: int) -> list[Call]:
    spread = examples[:: max(len(examples) // count, 1)][:count]
    return [call for example in spread for call in task_model.calls(example)]


def _encode(tokenizer: Any, call: Call) -> dict[str, list[int]]:
    pair, is_split = None if call.pair is None else [call.pair], not isinstance(call.text, str)
    encoded = tokenizer([call.text], pair, is_split_into_words=is_split, truncation=call.truncation)
    return {name: rows[0] for name, rows in encoded.items()}


def _check_ids(task_model: SupervisedModel, tokenizer: Any, examples: Sequence[Example]) -> None:
    for call in _calls(task_model, examples, _EXAMPLES_TO_ENCODE):
        encoded, types = _encode(tokenizer, call), call.row.types if task_model.network.uses_types else None
        _expect(encoded["input_ids"] == call.row.ids and encoded.get("token_type_ids") == types, "token ids", call)


def _check_scores(
    task_model: SupervisedModel, model: Any, tokenizer: Any, calls: list[Call], ours: list[np.ndarray]
) -> None:
    """In one batch, padded as the saved tokenizer pads."""
    batch = tokenizer.pad([_encode(tokenizer, call) for call in calls], return_tensors="pt").to(task_model.device)
    head = task_model.network.head
    output = model(**{name: rows[:, None] if head == "MultipleChoice" else rows for name, rows in batch.items()})
    logits = torch.stack([output.start_logits, output.end_logits], -1) if head == "QuestionAnswering" else output.logits
    for call, own, theirs, mask in zip(calls, ours, logits, batch["attention_mask"].bool(), strict=True):
        if own.ndim == 2:
            own, theirs = own[: len(call.row.ids)], theirs[mask]
        _expect(_are_close(own, theirs.cpu().numpy()), "scores", call)


def _check_pipeline(task_model: SupervisedModel, model: Any, tokenizer: Any, call: Call, ours: np.ndarray) -> None:
    parts = {"model": model, "tokenizer": tokenizer, "device": task_model.device}
    if task_model.network.head == "TokenClassification":
        found = transformers.pipeline("token-classification", **parts)(call.text, ignore_labels=[])
        expected = softmax(ours, -1).max(-1)[[piece["index"] for piece in found]]
        _expect(_are_close(expected, [piece["score"] for piece in found]), "scores in `pipeline`", call)
    elif task_model.network.head == "SequenceClassification" and len(task_model.setup.labels) != 1:
        pair = {} if call.pair is None else {"text_pair": call.pair}
        best = transformers.pipeline("text-classification", **parts)({"text": call.text} | pair, truncation=True)
        expected = ours if task_model.outputs else expit(ours) if task_model.setup.many_labels else softmax(ours)
        _expect(_are_close(expected.max(), best["score"]), "scores in `pipeline`", call)


def _check_vectors(task_model: EmbeddingModel, folder: str, calls: list[Call]) -> None:
    setup = replace(task_model.setup, pooling=asdict(read_pooling(folder, None)))
    saved = type(task_model).restore(folder, task_model.task, setup, task_model.device)
    for call in calls:
        ours, theirs = (model.embed([str(call.text)])[0] for model in (task_model, saved))
        _expect(_are_close(ours, theirs), "vectors", call)


def _check_writing(task_model: TextToTextModel, model: Any, tokenizer: Any, examples: Sequence[Example]) -> None:
    for example in examples:  # One at a time on both sides, so that no padding can tip a tie.
        (call,), (ours,) = task_model.calls(example), task_model.predict([example])
        (ids,) = model.generate(**tokenizer.pad([_encode(tokenizer, call)], return_tensors="pt").to(task_model.device))
        _expect(tokenizer.decode(ids[1:], skip_special_tokens=True).strip() == ours["written"], "answers", call)


def _are_close(ours: np.ndarray, theirs: Any) -> bool:
    return bool(np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * np.abs(ours).max(initial=0) + 1e-5))


def _expect(agrees: bool, what: str, call: Call) -> None:
    if not agrees:
        raise OrchestratorError(
            f"in transformers, the fine-tuned model gives other {what} than here for {call.text!r:.200}, so it is not "
            "saved. The task's `export: false` scores it without saving it"
        )


_TRAINING_SHARE = 0.9


def run_trial(
    task: Task,
    key: str,
    trial_seed: int | None,
    files: Mapping[str, list[InputFile]],
    models: Mapping[str, tuple[Result, str]],
    output: Folder,
    report: Report,
    gpu_is_assigned: bool,
    as_rank: bool = False,
) -> dict[str, Any] | None:
    """Returns the trial's summary. `key` is the task's in the config. Of several ranks, only the first has one."""
    seed, started, device = trial_seed or 0, time.monotonic(), open_device(gpu_is_assigned, as_rank)
    group = devices.ProcessGroup(RANK_TIMEOUT_SECONDS) if as_rank else SingleProcessGroup()
    report = (lambda share, detail: None) if group.rank else report
    data = read_dataset(task, key, files)
    devices.tune_allocator(device, zero_stage=0)
    torch.manual_seed(int(mix(seed)[0]))
    summary: dict[str, Any] = {"kind": task.kind, "seed": trial_seed, "training": None, "tests": {}}
    with ExitStack() as stack:
        folders = {role: stack.enter_context(local_folder(*place)) for role, place in models.items()}
        task_model = task.model_class_for(folders["model"]).open(folders["model"], task, data, seed, device)
        if isinstance(task_model, SupervisedModel):
            task_model.group = group
            session = Session(seed, partial(_score_of, task_model, data), report, output / WORK)
            summary["training"] = _train(task_model, folders, data, session.part("training", 0, _TRAINING_SHARE))
            summary["setup"] = asdict(task_model.setup)
        first, predictions = _TRAINING_SHARE if task.trains else 0, {}
        for number, name in enumerate(data.tests):
            task_model.on_progress = lambda share, done=number: report(  # type: ignore[misc]
                first + (1 - first) * (done + share) / len(data.tests), "scoring"
            )
            predictions[name] = task_model.predict(data.tests[name])
        if group.rank:
            return None
        if isinstance(task_model, SupervisedModel) and task.trains and task_model.task.export:
            summary["checked"] = _export(task_model, data, output)
    breakdowns = {}
    for name, own in predictions.items():
        summary["tests"][name], breakdowns[name] = _test(task_model, data.tests[name], own, name, output)
    output.write(BREAKDOWN, json.dumps({"format": BREAKDOWN_FORMAT, "tests": breakdowns}).encode())
    lines = summary["training"]["epochs"] if summary["training"] and data.dev else []
    summary |= {
        "layout": asdict(data.format),
        "counted": _counted(task_model, data, next(iter(summary["tests"].values()))["metrics"]),
        "dev_score": max((_score_of(task_model, data, line["dev"]) for line in lines), default=None),
        "examples": {"train": len(data.train), "dev": len(data.dev), "in_files": data.in_files},
        "device": devices.name_of(device),
        "seconds": round(time.monotonic() - started, 1),
    }
    if "checked" in summary:
        card = task_card(summary, output.read_json(f"{FINE_TUNED}/config.json"), breakdowns)
        output.write(f"{FINE_TUNED}/{CARD}", card.encode())
    return summary


def _train(
    task_model: SupervisedModel, folders: Mapping[str, str], data: Dataset, session: Session
) -> dict[str, Any] | None:
    """A model that is scored as it is may still have a threshold to tune."""
    if not task_model.task.trains:
        if data.dev and task_model.setup.threshold is not None:
            task_model.validate(data.dev)
        return None
    if task_model.task.export:
        check_tokenizer(task_model, data.train)
    if isinstance(task_model, RetrievalModel):
        return train_contrastively(task_model, data, session)
    return distil(folders, task_model, data, session) if "teacher" in folders else fine_tune(task_model, data, session)


def _counted(task_model: TaskModel, data: Dataset, metrics: Metrics) -> list[str]:
    """The metrics whose mean is the task's score."""
    if absent := [name for name in task_model.task.metrics if name not in metrics]:
        raise InputError(f"`metrics` names {absent[0]}, and with these labels the task has only {', '.join(metrics)}")
    is_suited = data.format.metrics and set(data.format.metrics) <= set(metrics)
    return task_model.task.metrics or list(
        data.format.metrics if is_suited else task_model.task.default_metrics(data.format, task_model.setup)
    )


def _score_of(task_model: TaskModel, data: Dataset, metrics: Metrics) -> float:
    return fmean(metrics[name] for name in _counted(task_model, data, metrics))


def _test(
    task_model: TaskModel, examples: list[Example], predictions: list[Prediction], name: str, output: Folder
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The test set's part of the summary, and its breakdown."""
    task, setup = task_model.task, task_model.setup
    with output.writing(f"predictions/{name or 'test'}.jsonl") as stream:
        for example, prediction in zip(examples, predictions, strict=True):
            known = {"id": example.id, "line": example.location.line, "label": example.label}
            line = {key: value for key, value in known.items() if value is not None} | prediction
            stream.write(json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
    cut = sum("cut" in prediction for prediction in predictions)
    scores = task_model.measure(examples, predictions)
    summary = {"metrics": scores, "examples": len(examples), "cut": cut}
    decisions = [task.decisions(*pair, setup) for pair in zip(examples, predictions, strict=True)]
    return summary | ({"constant": True} if _is_constant(examples, predictions) else {}), {
        **break_down(examples, decisions, task.has_named_labels),
        "resamples": resampled(task.resamplers(examples, predictions, setup), len(examples), scores),
    }


def _is_constant(examples: Sequence[Example], predictions: Sequence[Prediction]) -> bool:
    """Whether every example or word got one answer, though the right ones differ. That model has learnt nothing."""

    def count(answers: Iterable[Any]) -> int:
        return len({one for answer in answers for one in (answer if isinstance(answer, list | dict) else [answer])})

    given = [line["prediction"] for line in predictions if "prediction" in line]
    return bool(given) and count(given) <= 1 < count(example.label for example in examples) and len(examples) > 1


def _export(task_model: SupervisedModel, data: Dataset, output: Folder) -> str:
    task_model.on_progress, task_model.group = lambda share: None, SingleProcessGroup()
    with tempfile.TemporaryDirectory(prefix="orchestrator-fine-tuned-") as scratch:
        task_model.save(scratch)
        checked = check_saved(task_model, scratch, data.train)
        for path in sorted(filter(Path.is_file, Path(scratch).rglob("*"))):
            with path.open("rb") as saved, output.writing(f"{FINE_TUNED}/{path.relative_to(scratch)}") as copy:
                shutil.copyfileobj(saved, copy, 1 << 20)
    return checked
