"""From what a study's runs have left in the store to effects and their confidence intervals.

Arms with one seed share their first weights and their order of examples, so each effect is taken within a seed, and
Student's t is applied to those differences. That holds whatever the arms' variances and correlations are.
"""

from __future__ import annotations

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from orchestrator.evaluation.scores import SCORES, estimate
from orchestrator.steps.step import Result, check_format, store_of
from orchestrator.store.filesystem import redacted
from orchestrator.store.folder import Folder, to_json
from orchestrator.studies.design import Study, confounders

if TYPE_CHECKING:
    from orchestrator.studies.sweep import Arms


Scores = Mapping[tuple[str, ...], Mapping[int, float]]
"""By the level of each factor, and by seed."""

_EXPONENTS = np.geomspace(0.01, 3, 500)
_FEWEST_POINTS = 4


def estimate_effects(
    factors: Mapping[str, Sequence[str]], scores: Scores, confidence: float
) -> Iterator[dict[str, Any]]:
    """Each level against its factor's first, averaged over the other factors, and then each pair's interaction."""
    names = list(factors)
    changes = [(place, factors[name][0], level) for place, name in enumerate(names) for level in factors[name][1:]]
    pairs = [pair for pair in itertools.combinations(changes, 2) if pair[0][0] != pair[1][0]]
    for contrast in [*((change,) for change in changes), *pairs]:
        if differences := _by_seed(contrast, scores):
            yield {
                "factors": [names[place] for place, _, _ in contrast],
                "levels": [level for _, _, level in contrast],
                "against": [first for _, first, _ in contrast],
                **estimate(differences, confidence),
            }


def _by_seed(contrast: Sequence[tuple[int, str, str]], scores: Scores) -> list[float]:
    """A difference, or a difference of differences, for each seed that has all the runs that it takes."""
    groups = []
    for cell in scores:
        if all(cell[place] == first for place, first, _ in contrast):
            corners = [(cell, 1)]
            for place, _, level in contrast:
                moved = [((*corner[:place], level, *corner[place + 1 :]), sign) for corner, sign in corners]
                corners = moved + [(corner, -sign) for corner, sign in corners]
            if all(scores.get(corner) for corner, _ in corners):
                groups.append(corners)
    terms = [(scores[corner], sign) for corners in groups for corner, sign in corners]
    seeds = set.intersection(*(set(values) for values, _ in terms)) if terms else set()
    return [math.fsum(sign * values[seed] for values, sign in terms) / len(groups) for seed in sorted(seeds)]


def fit_curve(sizes: Sequence[float], values: Sequence[float]) -> dict[str, float] | None:
    """Least squares for `limit + scale * (size / smallest) ** -exponent`. It takes four different sizes."""
    if len(set(sizes)) < _FEWEST_POINTS:
        return None
    relative, observed = np.array(sizes) / min(sizes), np.array(values)

    def fit(exponent: float) -> tuple[float, float, float, float]:
        scale, limit = np.polyfit(relative**-exponent, observed, 1)
        error = np.sqrt(np.mean((limit + scale * relative**-exponent - observed) ** 2))
        return float(error), float(limit), float(scale), float(exponent)

    best = min(map(fit, _EXPONENTS))
    return dict(zip(("error", "limit", "scale", "exponent"), best, strict=True)) | {"smallest": min(sizes)}


RECORD = "study.json"
_FORMAT = 1
_LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte")
_SAME_WITHIN = 0.02


def write_record(study: Study, arms: Arms, failures: Mapping[str, Exception]) -> None:
    """Which results belong to the study, by their place in the store, so that the store can be moved."""
    root, runs = f"{study.store.rstrip('/')}/", []
    for arm in arms:
        urls = {stage: planned.url for stage, planned in arm.run.plan.stages.items()}
        urls |= {"held_out": arm.scoring.url_in(study.store)} if arm.scoring else {}
        entry = {"name": arm.config.name, "levels": arm.variant.levels, "seed": arm.config.seed}
        entry["results"] = {stage: url.removeprefix(root) for stage, url in urls.items()}
        runs.append(entry | {"error": str(failures[arm.address]) if arm.address in failures else None})
    protocol = vars(study.protocol) | {"warnings": [*study.protocol.warnings, *confounders(study)]}
    record = {"format": _FORMAT, "name": study.name, **protocol, "runs": runs}
    _write_if_changed(Folder(study.address), RECORD, to_json(redacted(record)))


def write_report(address: str) -> dict[str, Any]:
    from orchestrator.report.pages import report_files

    report = analyse(address)
    for name, content in report_files(report).items():
        _write_if_changed(Folder(address), name, content)
    return report


def analyse(address: str) -> dict[str, Any]:
    record = Folder(address).read_json(RECORD)
    check_format(f"{address}/{RECORD}", record.get("format"), _FORMAT)
    runs = [_outcome(entry, record, store_of(address)) for entry in record["runs"]]
    names = list(dict.fromkeys(name for run in runs for name in run["scores"]))
    primary = record["metric"] or record["loss"] or next(iter(names), None)
    names.sort(key=lambda name: name != primary)
    points = [
        (run[record["curve"]], run["scores"][primary]) for run in runs if record["curve"] and primary in run["scores"]
    ]
    curve = fit_curve(*zip(*points, strict=True)) if points else None
    return {
        "kind": "study",
        **{key: record[key] for key in ("name", "question", "factors", "seeds", "budget", "confidence")},
        "finished": all(primary in run["scores"] for run in runs),
        "metric": primary,
        "metrics": {name: _compare(name, runs, record) for name in names},
        "curve": curve and curve | {"against": record["curve"], "points": points},
        "warnings": [*record["warnings"], *_warnings(runs, record, primary)],
        "runs": runs,
    }


def _outcome(entry: dict[str, Any], record: dict[str, Any], store: str) -> dict[str, Any]:
    from orchestrator.export.run_facts import thinned_metrics

    urls = {name: url if url[0] == "/" or "://" in url else f"{store}/{url}" for name, url in entry["results"].items()}
    results = {name: result for name, url in urls.items() if (result := Result.open(url))}
    corpus, train, apart = (
        results[name].summary if name in results else {} for name in ("corpus", "train", "held_out")
    )
    own = {"held_out_loss": train.get("comparable_loss"), "unigram_loss": train.get("comparable_unigram_loss")}
    losses: dict[str, Any] = apart if record["scores_apart"] else own
    scores = {record["loss"]: losses.get(record["loss"])}
    if "evaluate" in results:
        tasks = json.loads(results["evaluate"].files[SCORES].read())
        scores |= {f"{task}.{name}": value for task, values in tasks.items() for name, value in values.items()}
    return {
        **{key: entry[key] for key in ("name", "levels", "seed", "error")},
        "scores": {name: value for name, value in scores.items() if isinstance(value, int | float)},
        "beats_unigram": losses["held_out_loss"] < losses["unigram_loss"] if all(map(losses.get, own)) else None,
        "unigram_loss": losses.get("unigram_loss"),
        "corpus_bytes": corpus.get("bytes_out"),
        **{key: train.get(key) for key in ("parameters", "tokens", "flops", "precision", "device", "non_finite_steps")},
        "validation_sequences": None if record["scores_apart"] else train.get("validation_sequences"),
        "losses": [[line["tokens"], line["loss"]] for line in thinned_metrics(Folder(urls["train"]), 50)],
    }


def _compare(metric: str, runs: list[dict[str, Any]], record: dict[str, Any]) -> dict[str, Any]:
    scores: dict[tuple[str, ...], dict[int, float]] = defaultdict(dict)
    for run in runs:
        if metric in run["scores"]:
            scores[tuple(run["levels"].values())][run["seed"]] = run["scores"][metric]
    lower_is_better, confidence = metric.endswith(_LOWER_IS_BETTER), record["confidence"]
    effects = estimate_effects(record["factors"], scores, confidence)
    return {
        "lower_is_better": lower_is_better,
        "effects": [effect | {"verdict": verdict(effect, lower_is_better)} for effect in effects],
        "arms": [
            {"levels": list(levels), **estimate(list(values.values()), confidence)} for levels, values in scores.items()
        ],
    }


def verdict(effect: Mapping[str, Any], lower_is_better: bool) -> str:
    if effect["low"] is None:
        return "too few seeds to tell"
    if effect["low"] <= 0 <= effect["high"]:
        return "no detectable difference"
    if len(effect["factors"]) > 1:
        return "they interact"
    return "better" if (effect["mean"] < 0) == lower_is_better else "worse"


def _warnings(runs: list[dict[str, Any]], record: dict[str, Any], primary: str | None) -> Iterator[str]:
    trained = [run for run in runs if run["tokens"]]
    varies_model = any(key.startswith("model") for key in record["varied_keys"])
    for key in [record["budget"], *([] if varies_model else ["parameters"])]:
        amounts = [run[key] for run in trained if run[key]]
        if amounts and max(amounts) > (1 + _SAME_WITHIN) * min(amounts):
            yield f"arms also differ in their {key}: from {min(amounts):,.0f} to {max(amounts):,.0f}"
    for key in ("precision", "device", "validation_sequences"):
        if (
            len(found := sorted({str(run[key]) for run in trained if run[key] is not None})) > 1
            and f"train.{key}" not in record["varied_keys"]
        ):
            yield f"arms also differ in their {key}: {', '.join(found)}"
    troubles = {
        "have no score, and are left out with the runs that they pair with": lambda run: primary not in run["scores"],
        "skipped steps whose loss was not finite": lambda run: run["non_finite_steps"],
        "do not get below the unigram loss, so they have learnt no context yet": lambda run: (
            run["beats_unigram"] is False
        ),
    }
    for trouble, has in troubles.items():
        if count := sum(bool(has(run)) for run in runs):
            yield f"{count} of {len(runs)} runs {trouble}"


def _write_if_changed(folder: Folder, name: str, content: bytes) -> None:
    if not folder.exists(name) or folder.read(name) != content:
        folder.write(name, content)
