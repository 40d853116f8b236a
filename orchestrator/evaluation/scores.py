"""The scores of all trials together: means over seeds, and differences from the baseline."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from orchestrator.config.evaluate import FINE_TUNED
from orchestrator.errors import InputError
from orchestrator.evaluation.bootstrap import interval
from orchestrator.evaluation.breakdown import BREAKDOWN, BREAKDOWN_FORMAT, read_breakdown
from orchestrator.steps.step import Result
from orchestrator.store.folder import Folder

SCORES, DETAILS = "scores.json", "details.json"
DETAILS_FORMAT = 1

Entry = dict[str, Any]
Trials = Mapping[str, list[Result]]
"""By task."""


def write_scores(ours: Trials, theirs: Trials, output: Folder) -> Entry:
    """Returns the details. `theirs` are the baseline's."""
    breakdowns, tried = {}, {"model": ours, "baseline": theirs}
    ours, theirs = ({task: _chosen(task, results) for task, results in tasks.items()} for tasks in tried.values())
    for task, results in ours.items():
        for result in results:
            seed = "" if result.summary["seed"] is None else f".seed-{result.summary['seed']}"
            for name, file in result.folder("predictions/").items():
                output.write(f"predictions/{task}/{name.removesuffix('.jsonl')}{seed}.jsonl", file.read())
        for test, found in read_breakdown(best_of(results)).items():
            breakdowns[f"{task}/{test}".rstrip("/")] = {key: found[key] for key in found if key != "resamples"}
    model, baseline = _of_subject(ours), _of_subject(theirs) if theirs else None
    for subject, tasks in zip((model, baseline or {}), tried.values(), strict=True):
        for task, rates in ((task, dev_scores_by_rate(results)) for task, results in tasks.items()):
            if len(rates) > 1:
                subject["tasks"][task]["learning_rates"] = [{"rate": one, "dev_score": rates[one]} for one in rates]
    resamples = dict(_resamples(ours))
    for task, own in resamples.items():
        if beside := {name: interval(own[name], own[f"bm25_{name}"]) for name in own if f"bm25_{name}" in own}:
            model["tasks"][task]["against_bm25"] = beside
    difference = baseline and _difference(model, baseline, resamples, dict(_resamples(theirs)))
    details = {"format": DETAILS_FORMAT, "model": model, "baseline": baseline, "difference": difference}
    means = {
        task: {name: one["mean"] for name, one in entry["metrics"].items()} for task, entry in model["tasks"].items()
    }
    output.write_json(SCORES, means)
    output.write_json(DETAILS, details)
    output.write_json(BREAKDOWN, {"format": BREAKDOWN_FORMAT, "tests": breakdowns})
    return details


def dev_scores_by_rate(results: Sequence[Result]) -> dict[float | None, float | None]:
    """The mean over seeds, or None for a rate at which one has diverged."""
    by_rate: dict[float | None, list[Entry]] = {}
    for result in results:
        by_rate.setdefault(_rate_of(result), []).append(result.summary)
    return {
        rate: None if any("diverged" in one for one in own) else fmean(one["dev_score"] or 0 for one in own)
        for rate, own in by_rate.items()
    }


def _rate_of(result: Result) -> float | None:
    return (result.summary["training"] or {}).get("learning_rate")


def at_best_rate(results: Sequence[Result]) -> list[Result]:
    """The test sets have no say in it. Empty where every rate has diverged."""
    sound = {rate: score for rate, score in dev_scores_by_rate(results).items() if score is not None}
    return [result for result in results if sound and _rate_of(result) == max(sound, key=sound.__getitem__)]


def _chosen(task: str, results: Sequence[Result]) -> list[Result]:
    if not (chosen := at_best_rate(results)):
        cause = next(result.summary["diverged"] for result in results if "diverged" in result.summary)
        raise InputError(cause, f"evaluate.tasks.{task}")
    return chosen


def best_of(results: Sequence[Result]) -> Result:
    return max(results, key=lambda result: result.summary["dev_score"] or 0)


Resamples = dict[str, list[list[float]]]
"""By metric, the resampled scores of each seed and test set."""


def _resamples(tasks: Trials) -> Iterator[tuple[str, Resamples]]:
    """For each entry of the scores."""
    for task, results in tasks.items():
        seeds, tests = list(map(read_breakdown, results)), list(results[0].summary["tests"])
        for entry, names in ({task: tests} | {f"{task}/{name}": [name] for name in tests if name}).items():
            parts = [seed.get(name, {}).get("resamples", {}) for seed in seeds for name in names]
            shared = [metric for metric in parts[0] if all(metric in part for part in parts)]
            yield entry, {metric: [part[metric] for part in parts] for metric in shared}


def estimate(values: Sequence[float], confidence: float) -> dict[str, Any]:
    """The mean, with Student's t interval where there are several values."""
    from scipy.special import stdtrit

    mean, count = fmean(values), len(values)
    if count < 2:
        return {"mean": mean, "low": None, "high": None, "seeds": count}
    margin = float(stdtrit(count - 1, (1 + confidence) / 2)) * stdev(values) / math.sqrt(count)
    return {"mean": mean, "low": mean - margin, "high": mean + margin, "seeds": count}


def over_seeds(values: list[float]) -> Entry:
    """The 95% interval covers the variance between seeds, not that of the test set."""
    found = estimate(values, 0.95)
    return {"mean": found["mean"], "interval": [found["low"], found["high"]] if values[1:] else None, "values": values}


def _of_subject(tasks: Trials) -> Entry:
    entries: dict[str, Entry] = {}
    for task, results in tasks.items():
        tests = list(results[0].summary["tests"])
        best = best_of(results)
        entries[task] = of_tests(results, tests) | {
            "kind": best.summary["kind"],
            "trials": [_in_store(result) for result in results],
            "best_trial": _in_store(best),
            "fine_tuned": f"{_in_store(best)}/{FINE_TUNED}" if best.files_under(f"{FINE_TUNED}/") else None,
            "checked": best.summary.get("checked"),
            "constant_trials": sum(all("constant" in one for one in own.summary["tests"].values()) for own in results),
        }
        entries |= {f"{task}/{name}": of_tests(results, [name]) for name in tests if name}
    # As in GLUE: each task counts once, with the mean of its metrics and of its test sets.
    scores = [entries[task]["score"] for task in tasks if entries[task]["score"] is not None]
    return {"average": fmean(scores) if scores else None, "tasks": entries}


def of_tests(results: list[Result], names: list[str]) -> Entry:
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


def _difference(model: Entry, baseline: Entry, left: dict[str, Resamples], right: dict[str, Resamples]) -> Entry:
    def minus(ours: float | None, theirs: float | None) -> float | None:
        return None if ours is None or theirs is None else ours - theirs

    tasks = {}
    for task, ours in model["tasks"].items():
        theirs = baseline["tasks"][task]
        shared = [name for name in ours["metrics"] if name in theirs["metrics"]]
        tasks[task] = {
            "score": minus(ours["score"], theirs["score"]),
            "metrics": {name: ours["metrics"][name]["mean"] - theirs["metrics"][name]["mean"] for name in shared},
            "intervals": {
                name: interval(own, right[task][name]) for name, own in left[task].items() if name in right[task]
            },
        }
    return {"average": minus(model["average"], baseline["average"]), "tasks": tasks}


def _in_store(result: Result) -> str:
    """Relative, so that a store can be moved."""
    return "/".join(result.url.split("/")[-2:])
