"""One trial, on its worker: read the task, fine-tune if it has `train`, score, and keep what a user may want."""

from __future__ import annotations

import json
import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from orchestrator.errors import InputError
from orchestrator.evaluation.checks import check_saved, check_tokenizer
from orchestrator.evaluation.data.dataset import Dataset, read_dataset
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.dispatch import MODEL, Order, StatusFile
from orchestrator.evaluation.distillation import distil
from orchestrator.evaluation.fine_tuning import fine_tune
from orchestrator.evaluation.kinds.base import Kind, Prediction
from orchestrator.evaluation.kinds.supervised import Supervised
from orchestrator.evaluation.kinds.table import KINDS, kind_for
from orchestrator.evaluation.loading import local_folder
from orchestrator.evaluation.metrics import Metrics
from orchestrator.objectives.randomness import mix
from orchestrator.store.folder import Folder
from orchestrator.training import devices

_TRAINING_SHARE = 0.9


def run_trial(order: Order) -> dict[str, Any]:
    task, seed, started = order.task, order.trial.seed or 0, time.monotonic()
    status, device = StatusFile(order.output), devices.likely_device()
    data = read_dataset(task, order.trial.key, order.files)
    devices.tune_allocator(device, zero_stage=0)
    torch.manual_seed(int(mix(seed)[0]))
    summary: dict[str, Any] = {"kind": task.kind, "seed": order.trial.seed, "training": None, "tests": {}}
    with ExitStack() as stack:
        folders = {role: stack.enter_context(local_folder(*place)) for role, place in order.models.items()}
        chosen = KINDS[task.kind] if task.frozen else kind_for(task.kind, folders["model"])
        kind = chosen.open(folders["model"], task, data, seed, device)
        if isinstance(kind, Supervised):
            if task.trains:
                if task.export:
                    check_tokenizer(kind, data.train)
                teach = partial(distil, kind, folders) if task.distillation else partial(fine_tune, kind)
                summary["training"] = teach(
                    data,
                    seed,
                    partial(_score_of, kind, data),
                    lambda share, text: status.write(share * _TRAINING_SHARE, text),
                )
            elif data.dev and kind.setup.threshold is not None:
                kind.develop(data.dev)
            summary["setup"] = asdict(kind.setup) | {"stride": task.stride, "max_answer_length": task.max_answer_length}
        first = _TRAINING_SHARE if task.trains else 0
        for number, name in enumerate(data.tests):
            kind.on_progress = lambda share, done=number: status.write(  # type: ignore[misc]
                first + (1 - first) * (done + share) / len(data.tests), "scoring"
            )
            summary["tests"][name] = _test(kind, data, name, order.output)
        if isinstance(kind, Supervised) and task.trains and task.export:
            summary["checked"] = _export(kind, data, order.output)
    lines = summary["training"]["epochs"] if summary["training"] and data.dev else []
    return summary | {
        "counted": _counted(kind, data, next(iter(summary["tests"].values()))["metrics"]),
        "dev_score": max((_score_of(kind, data, line["dev"]) for line in lines), default=None),
        "examples": {"train": len(data.train), "dev": len(data.dev), "in_files": data.in_files},
        "device": devices.name_of(device),
        "seconds": round(time.monotonic() - started, 1),
    }


def _counted(kind: Kind, data: Dataset, metrics: Metrics) -> list[str]:
    """The metrics whose mean is the task's score."""
    if absent := [name for name in kind.task.metrics if name not in metrics]:
        raise InputError(f"`metrics` names {absent[0]}, and with these labels the task has only {', '.join(metrics)}")
    is_suited = data.format.metrics and set(data.format.metrics) <= set(metrics)
    return kind.task.metrics or list(data.format.metrics if is_suited else kind.usual_metrics)


def _score_of(kind: Kind, data: Dataset, metrics: Metrics) -> float:
    return fmean(metrics[name] for name in _counted(kind, data, metrics))


def _test(kind: Kind, data: Dataset, name: str, output: Folder) -> dict[str, Any]:
    examples = data.tests[name]
    predictions = kind.predict(examples)
    with output.writing(f"predictions/{name or 'test'}.jsonl") as stream:
        for example, prediction in zip(examples, predictions, strict=True):
            known = {"id": example.id, "line": example.spot.line, "label": example.label}
            line = {key: value for key, value in known.items() if value is not None} | prediction
            stream.write(json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
    cut = sum("cut" in prediction for prediction in predictions)
    return {"metrics": kind.measure(examples, predictions), "examples": len(examples), "cut": cut} | (
        {"constant": True} if _is_constant(examples, predictions) else {}
    )


def _is_constant(examples: Sequence[Example], predictions: Sequence[Prediction]) -> bool:
    """Whether every example or word got one answer, though the right ones differ. Such a model has learnt nothing."""

    def count(answers: Iterable[Any]) -> int:
        return len({one for answer in answers for one in (answer if isinstance(answer, list) else [answer])})

    given = [line["prediction"] for line in predictions if "prediction" in line]
    return count(given) == 1 < count(example.label for example in examples) and len(examples) > 1


def _export(kind: Supervised, data: Dataset, output: Folder) -> str:
    kind.on_progress = lambda share: None
    with tempfile.TemporaryDirectory(prefix="orchestrator-fine-tuned-") as scratch:
        kind.save(scratch)
        checked = check_saved(kind, scratch, data.train)
        for path in sorted(filter(Path.is_file, Path(scratch).iterdir())):
            with path.open("rb") as saved, output.writing(f"{MODEL}/{path.name}") as copy:
                shutil.copyfileobj(saved, copy, 1 << 20)
    return checked
