"""The stage's last step: the means over seeds, the average over tasks, and the difference from the baseline."""

from __future__ import annotations

import math
from statistics import fmean, stdev
from typing import Any

from orchestrator.evaluation.dispatch import MODEL
from orchestrator.evaluation.steps import DETAILS, DETAILS_FORMAT, SCORES, Trial
from orchestrator.steps.job import Job
from orchestrator.steps.result import Result

Entry = dict[str, Any]


def build(job: Job) -> dict[str, Any]:
    results: dict[str, dict[str, list[Result]]] = {"model": {}, "baseline": {}}
    for step in job.step.needs:
        trial: Trial = step.argument
        result = job.needs[step.name]
        results[trial.subject].setdefault(trial.task, []).append(result)
        for name, file in result.files.items():
            if name.startswith("predictions/") and trial.subject == "model":
                seed = "" if trial.seed is None else f".seed-{trial.seed}"
                test = name.removeprefix("predictions/").removesuffix(".jsonl")
                job.output.write(f"predictions/{trial.task}/{test}{seed}.jsonl", file.read())
    model, baseline = (_of_subject(tasks) if tasks else None for tasks in results.values())
    assert model
    details = {
        "format": DETAILS_FORMAT,
        "model": model,
        "baseline": baseline,
        "difference": baseline and _difference(model, baseline),
    }
    means = {
        task: {name: one["mean"] for name, one in entry["metrics"].items()} for task, entry in model["tasks"].items()
    }
    job.output.write_json(SCORES, means)
    job.output.write_json(DETAILS, details)
    return details


def over_seeds(values: list[float]) -> Entry:
    """`interval` is Student's 95% interval of the mean. It covers the luck of the seed, not that of the test set."""
    mean, interval = fmean(values), None
    if len(values) > 1:
        from scipy.special import stdtrit

        margin = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
        interval = [mean - margin, mean + margin]
    return {"mean": mean, "interval": interval, "values": values}


def _of_subject(tasks: dict[str, list[Result]]) -> Entry:
    entries: dict[str, Entry] = {}
    for task, results in tasks.items():
        tests = list(results[0].summary["tests"])
        best = max(results, key=lambda result: result.summary["dev_score"] or 0)
        entries[task] = _of_tests(results, tests) | {
            "kind": best.summary["kind"],
            "trials": [_in_store(result) for result in results],
            "best_trial": _in_store(best),
            "fine_tuned": f"{_in_store(best)}/{MODEL}" if best.files_under(f"{MODEL}/") else None,
            "checked": best.summary.get("checked"),
            "constant_trials": sum(all("constant" in one for one in own.summary["tests"].values()) for own in results),
        }
        entries |= {f"{task}/{name}": _of_tests(results, [name]) for name in tests if name}
    # As in GLUE: each task counts once, with the mean of its metrics and of its test sets.
    scores = [entries[task]["score"] for task in tasks if entries[task]["score"] is not None]
    return {"average": fmean(scores) if scores else None, "tasks": entries}


def _of_tests(results: list[Result], names: list[str]) -> Entry:
    by_seed = [[result.summary["tests"][name] for name in names] for result in results]
    shared = [metric for metric in by_seed[0][0]["metrics"] if all(metric in test["metrics"] for test in by_seed[0])]
    metrics = {
        metric: over_seeds([fmean(test["metrics"][metric] for test in tests) for tests in by_seed]) for metric in shared
    }
    counted = results[0].summary["counted"]
    return {
        "score": fmean(metrics[name]["mean"] for name in counted) if counted else None,
        "counted": counted,
        "metrics": metrics,
        **{key: sum(test[key] for test in by_seed[0]) for key in ("examples", "cut")},
    }


def _difference(model: Entry, baseline: Entry) -> Entry:
    def minus(ours: float | None, theirs: float | None) -> float | None:
        return None if ours is None or theirs is None else ours - theirs

    tasks = {}
    for task, ours in model["tasks"].items():
        theirs = baseline["tasks"][task]
        shared = [name for name in ours["metrics"] if name in theirs["metrics"]]
        tasks[task] = {
            "score": minus(ours["score"], theirs["score"]),
            "metrics": {name: ours["metrics"][name]["mean"] - theirs["metrics"][name]["mean"] for name in shared},
        }
    return {"average": minus(model["average"], baseline["average"]), "tasks": tasks}


def _in_store(result: Result) -> str:
    """Relative, so that a store can be moved."""
    return "/".join(result.url.split("/")[-2:])
