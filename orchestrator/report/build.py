"""The `report` stage: the report of one run."""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np

from orchestrator.checkpoints.catalog import checkpoint_folder, list_steps
from orchestrator.checkpoints.reader import state_of
from orchestrator.config.loading import recipes
from orchestrator.config.schema import Config
from orchestrator.data.shards import SAMPLES
from orchestrator.evaluation.breakdown import read_breakdown
from orchestrator.evaluation.steps import checkpoint_scores
from orchestrator.export.run_facts import facts_of, thinned_metrics
from orchestrator.report.pages import report_files
from orchestrator.steps.job import Job
from orchestrator.steps.process import heavy_imports
from orchestrator.steps.step import Result, Step, StoredRun
from orchestrator.store.folder import Folder, downloaded
from orchestrator.training.metrics import read_metrics
from orchestrator.training.schedule import Rollback


def report_step(config: Config, stages: Iterable[Step]) -> Step:
    """`stages` are the last steps of the stages to report on. Those that they need are covered too."""
    return Step(
        name="report",
        stage="report",
        kind="report",
        version=3,
        settings={"reasons": config.reasons, "published": config.published and config.published.citation},
        build="orchestrator.report.build:build",
        needs=tuple(step for step in stages if step.name in ("export", "evaluate")),
    )


_POINTS, _EXAMPLES, _EXAMPLE_CHARACTERS = 300, 3, 400
_CURVES = ("step", "tokens", "flops", "loss", "validation_loss", "unigram_loss", "tokens_per_second")


def build(job: Job) -> dict[str, Any]:
    run, export = StoredRun.open(job.config.run_url), job.needs.get("export")
    report = report_of(run)
    # The examples are text from the corpus, so they are made here and not in the export, which is for publishing.
    if export and export.summary["checked"] == "logits" and (tokens := run.result("tokens")):
        report["export"] |= {"examples": job.call("trying the model", _try_model, (export, tokens)).value}
    for name, content in report_files(report).items():
        job.output.write(name, content)
    return {"examples": (report["export"] or {}).get("examples", [])}


def _try_model(needs: tuple[Result, Result], output: Folder) -> list[dict[str, Any]]:
    with heavy_imports():
        from orchestrator.report.examples import examples_of

    export, tokens = needs
    with downloaded(export.files) as folder:
        return examples_of(folder, json.loads(tokens.files[SAMPLES].read()))


def report_of(run: StoredRun) -> dict[str, Any]:
    """As far as the run has come."""
    facts = facts_of(run)
    if facts["export"]:
        finished = run.result("report")
        facts["export"] = {"examples": []} | facts["export"] | (finished.summary if finished else {})
    corpus, scores = run.result("corpus"), run.result("evaluate")
    lines = thinned_metrics(run.training, _POINTS) if "train" in run.lock.steps else []
    return {
        "kind": "run",
        "finished": all(stage["finished"] for stage in facts["stages"].values()),
        **facts,
        "rejects": {reason: _rejects(corpus, reason) for reason in corpus.summary["dropped"]} if corpus else {},
        "breakdown": read_breakdown(scores) if scores else {},
        "curves": [{key: line.get(key) for key in _CURVES} for line in lines],
        **(_checkpoints(run) if "train" in run.lock.steps else {}),
        "published": _published(),
    }


def _checkpoints(run: StoredRun) -> dict[str, Any]:
    """The scores along the way, the best of the kept checkpoints, and what happened to the training."""
    training, scores = run.training, checkpoint_scores(run)
    kept, lines = list_steps(training), [line for line in read_metrics(training) if "flops" in line]
    state = state_of(checkpoint_folder(training, kept[-1])) if kept else {}

    def flops_at(step: int) -> float | None:
        steps, flops = ([0, *(line[key] for line in lines)] for key in ("step", "flops"))
        return float(np.interp(step, steps, flops)) if lines else None

    def best(values: dict[int, float | None], choose: Any) -> dict[str, Any] | None:
        known = {step: value for step, value in values.items() if value is not None and step in kept}
        step = choose(known, key=known.get, default=None)
        return step and {"step": step, "flops": flops_at(step), "value": known[step]}

    for row in scores:
        # Perplexity enters no average, and is often a decoder's only task.
        bits = [task["metrics"].get("bits_per_byte") for task in row["tasks"].values() if task["score"] is None]
        row |= {"flops": flops_at(row["step"]), "bits_per_byte": fmean(bits) if bits and None not in bits else None}
    return {
        "checkpoint_scores": scores,
        "best": {
            "score": best({row["step"]: row["average"] for row in scores}, max),
            "bits_per_byte": best({row["step"]: row["bits_per_byte"] for row in scores}, min),
            "validation_loss": best({state.get("best_step", 0): state.get("best_loss")}, min),
        },
        "branched_at": (state.get("origin") or {}).get("step"),
        "spikes": [*(str(Rollback(**one)) for one in state.get("rollbacks", ())), *state.get("spikes", ())],
    }


def _rejects(corpus: Result, reason: str) -> list[dict[str, Any]]:
    file = corpus.top_files.get(f"rejects/{reason}.jsonl")
    rejects = [json.loads(line) for line in file.read().splitlines()[:_EXAMPLES]] if file else []
    return [reject | {"text": reject["text"][:_EXAMPLE_CHARACTERS]} for reject in rejects]


@cache
def _published() -> list[dict[str, Any]]:
    return [
        {
            "objective": config.objective_kind or "mlm",
            "vocab_size": config.tokenizer.vocab_size if config.tokenizer and not config.model.pretrained else None,
            **{key: getattr(config.objective, key, "none") for key in ("masking", "unit", "sentence_task")},
            **config.published.model_dump(include={"title", "data", "parameters", "scores"}),
        }
        for config in recipes().values()
        if config.published and config.published.scores
    ]
