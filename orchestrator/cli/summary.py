"""What a run ends with: the corpus funnel, the validation loss, a few guesses, the scores and where the result is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from orchestrator.cli.corpus_summary import describe_corpus
from orchestrator.cli.scores import describe_scores
from orchestrator.cli.words import printable
from orchestrator.export.facts import warnings_of
from orchestrator.pipeline.planning import Plan

_TITLES = {"train": "Checkpoints", "export": "Model", "evaluate": "Scores and predictions", "report": "Report"}
_PAGES = {"train": "/checkpoints", "report": "/report.html"}


def summarise(plan: Plan) -> str:
    results = {stage: planned.result for stage, planned in plan.stages.items() if planned.result}
    lines = [
        line
        for stage, describe in {"corpus": describe_corpus, "train": _training, "report": _examples}.items()
        if stage in results
        for line in describe(results[stage].summary)
    ]
    if "evaluate" in results:
        lines += describe_scores(results["evaluate"].summary, plan.config.store)
    shown = [stage for stage in results if stage in _TITLES] or list(results)[-1:]
    places = [
        f"{_TITLES.get(stage, stage.capitalize())}: {results[stage].url}{_PAGES.get(stage, '')}" for stage in shown
    ]
    return "\n".join([*lines, "", *places])


def _training(train: dict[str, Any]) -> Iterator[str]:
    yield "\nTraining"
    yield f"  {train['parameters']:,} parameters, {train['steps']:,} steps, {train['tokens']:,} tokens"
    yield f"  {train['workers']} × {train['device']}, ZeRO {train['zero_stage']}, {train['precision']}"
    if train["non_finite_steps"]:
        yield f"  {train['non_finite_steps']} steps were skipped, because their loss or gradient was not finite"
    if train["validation_loss"] is not None:
        # An objective that does not predict the text's own pieces has no unigram to compare with.
        unigram = "" if train["unigram_loss"] is None else f", against a unigram loss of {train['unigram_loss']:.2f}"
        yield f"  on held-out text: validation loss {train['validation_loss']:.2f}{unigram}"
    yield from (f"  Warning: {warning}." for warning in warnings_of(train))


def _examples(report: dict[str, Any]) -> Iterator[str]:
    if examples := report.get("examples", ()):
        yield "\nThe model's guesses"
    for example in examples:
        yield printable(f"  {example['text']}")
        yield printable(f"    → {', '.join(map(repr, example['guesses']))}  (the text has {example['answer']!r})")
