"""Effects and their intervals.

Arms with one seed share their first weights and their order of examples, so each effect is taken within a seed, and
Student's t is applied to those differences. That holds whatever the arms' variances and correlations are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

Scores = Mapping[tuple[str, ...], Mapping[int, float]]
"""By the level of each factor, and by seed."""

_EXPONENTS = np.geomspace(0.01, 3, 500)
_FEWEST_POINTS = 4


def estimate(values: Sequence[float], confidence: float) -> dict[str, Any]:
    """The mean, with no interval where there is only one value."""
    from scipy.special import stdtrit

    mean, count = fmean(values), len(values)
    if count < 2:
        return {"mean": mean, "low": None, "high": None, "seeds": count}
    margin = float(stdtrit(count - 1, (1 + confidence) / 2)) * stdev(values) / math.sqrt(count)
    return {"mean": mean, "low": mean - margin, "high": mean + margin, "seeds": count}


def effects(factors: Mapping[str, Sequence[str]], scores: Scores, confidence: float) -> Iterator[dict[str, Any]]:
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
