"""The report of one run."""

from __future__ import annotations

import json
from functools import cache
from typing import Any

from orchestrator.config.recipes import recipes
from orchestrator.errors import InputError
from orchestrator.export.card import CARD, model_card
from orchestrator.export.facts import facts_of, thinned_metrics, urls_of
from orchestrator.report.pages import report_files
from orchestrator.steps.job import Job
from orchestrator.steps.lock import Lock
from orchestrator.steps.result import Result
from orchestrator.store.folder import Folder

_POINTS, _EXAMPLES, _EXAMPLE_CHARACTERS = 300, 3, 400
_CURVES = ("step", "tokens", "loss", "validation_loss", "unigram_loss", "tokens_per_second")


def build(job: Job) -> dict[str, Any]:
    report = report_of(job.config.run_url)
    for name, content in report_files(report).items():
        job.output.write(name, content)
    if export := job.needs.get("export"):
        card = model_card(report).encode()
        job.output.write(CARD, card)
        if CARD not in export.files:  # An earlier release's manifest vouches for the card as it is.
            Folder(export.url).write(CARD, card)
    return {}


def report_of(run: str) -> dict[str, Any]:
    """As far as the run has come."""
    urls = urls_of(run, Lock.read(run))
    if not urls:
        raise InputError(
            f"{run} is no run or study. Their addresses are <store>/runs/<name> and <store>/studies/<name>"
        )
    facts = facts_of(run)
    corpus = Result.open(urls["corpus"]) if "corpus" in urls else None
    lines = thinned_metrics(Folder(urls["train"]), _POINTS) if "train" in urls else []
    return {
        "kind": "run",
        "finished": all(stage["finished"] for stage in facts["stages"].values()),
        **facts,
        "rejects": {reason: _rejects(corpus, reason) for reason in corpus.summary["dropped"]} if corpus else {},
        "curves": [{key: line.get(key) for key in _CURVES} for line in lines],
        "published": _published(),
    }


def _rejects(corpus: Result, reason: str) -> list[dict[str, Any]]:
    file = corpus.files.get(f"rejects/{reason}.jsonl")
    rejects = [json.loads(line) for line in file.read().splitlines()[:_EXAMPLES]] if file else []
    return [reject | {"text": reject["text"][:_EXAMPLE_CHARACTERS]} for reject in rejects]


@cache
def _published() -> list[dict[str, Any]]:
    return [
        {
            "objective": config.objective_kind or "mlm",
            "vocab_size": config.tokenizer.vocab_size if config.tokenizer and not config.model.pretrained else None,
            **config.objective.model_dump(include={"masking", "unit", "sentence_task"}),
            **config.published.model_dump(include={"title", "data", "parameters", "scores"}),
        }
        for config in recipes().values()
        if config.published and config.published.scores
    ]
