"""The paired bootstrap over test examples.

Every trial scores the same resamples of a test set and keeps those scores, so any two trials can be compared later.
A resampler computes its metrics for many resamples at once, which calling `measure` on each would take minutes for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from orchestrator.evaluation.examples import Decision

RESAMPLES = 1000
_DRAWS_AT_ONCE = 2_000_000

Resampler = Callable[[np.ndarray], Mapping[str, np.ndarray]]
"""From the examples' indices, `[resamples, examples]`, to each metric's value for each resample."""


def resampled(resamplers: Iterable[Resampler], count: int, measured: Mapping[str, float]) -> dict[str, list[float]]:
    """Leaves out a metric that does not come to its `measured` value, as when a subclass has redefined it."""
    from orchestrator.data.sampling import mix

    found: dict[str, list[float]] = {}
    for resampler in resamplers if count > 1 else ():
        whole = resampler(np.arange(count)[None])
        names = [name for name in whole if math.isclose(whole[name][0], measured.get(name, math.nan), abs_tol=1e-6)]
        for numbers in np.array_split(np.arange(RESAMPLES), min(-(-RESAMPLES * count // _DRAWS_AT_ONCE), RESAMPLES)):
            scores = resampler((mix(numbers[:, None], np.arange(count)) % np.uint64(count)).astype(np.int64))
            for name in names:
                found.setdefault(name, []).extend(scores[name].round(6).tolist())
    return found


def interval(ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]]) -> list[float]:
    """The 95% interval of the difference of two means. Each side has the resampled scores of each of its trials."""
    return np.percentile(np.mean(ours, 0) - np.mean(theirs, 0), [2.5, 97.5]).tolist()


def means(values: Mapping[str, Sequence[float]], sizes: Sequence[int] | None = None) -> Resampler:
    """For metrics that are a sum over examples, divided by their number or else by the sum of their `sizes`."""
    columns = {name: np.asarray(column, float) for name, column in values.items()}

    def scores(draws: np.ndarray) -> dict[str, np.ndarray]:
        total = draws.shape[1] if sizes is None else np.asarray(sizes)[draws].sum(1)
        return {name: column[draws].sum(1) / total for name, column in columns.items()}

    return scores


def correlations(gold: Sequence[float], predicted: Sequence[float]) -> Resampler:
    from scipy.stats import rankdata

    def pearson(*sides: np.ndarray) -> np.ndarray:
        one, other = (side - side.mean(1, keepdims=True) for side in sides)
        return _ratio((one * other).sum(1), np.sqrt((one**2).sum(1) * (other**2).sum(1)))

    def scores(draws: np.ndarray) -> dict[str, np.ndarray]:
        sides = [np.asarray(side, float)[draws] for side in (gold, predicted)]
        return {"pearson": pearson(*sides), "spearman": pearson(*(rankdata(side, axis=1) for side in sides))}

    return scores


def of_classes(decisions: Sequence[Sequence[Decision]], is_pooled: Callable[[str], bool] | None) -> Resampler:
    """From each example's decisions. `f1` is over the classes that are pooled, or else it is `macro_f1`."""
    from scipy import sparse

    classes: dict[str, int] = {}
    cells: list[list[tuple[int, int]]] = [[], [], []]
    for example, own in enumerate(decisions):
        for one in own:
            for table, name in zip(cells, (one.gold, one.predicted, None if one.is_wrong else one.gold), strict=True):
                if name is not None:
                    table.append((classes.setdefault(name, len(classes)), example))
    tables = [
        sparse.csr_array((np.ones(len(own)), np.reshape(own, (-1, 2)).T.astype(int)), (len(classes), len(decisions)))
        for own in cells
    ]
    pooled = [index for name, index in classes.items() if is_pooled and is_pooled(name)]

    def scores(draws: np.ndarray) -> dict[str, np.ndarray]:
        times = np.stack([np.bincount(draw, minlength=len(decisions)) for draw in draws], 1)
        gold, predicted, right = (table @ times for table in tables)
        macro = _ratio(_ratio(2 * right, gold + predicted).sum(0), (gold + predicted > 0).sum(0))
        wanted, found, hits = (counts[pooled].sum(0) for counts in (gold, predicted, right))
        total = gold.sum(0)
        spread = (total**2 - (gold**2).sum(0)) * (total**2 - (predicted**2).sum(0))
        return {
            "f1": _ratio(2 * hits, wanted + found) if is_pooled else macro,
            "macro_f1": macro,
            "precision": _ratio(hits, found),
            "recall": _ratio(hits, wanted),
            "matthews": _ratio(right.sum(0) * total - (gold * predicted).sum(0), np.sqrt(spread.clip(0))),
        }

    return scores


def _ratio(above: Any, below: Any) -> np.ndarray:
    return np.divide(above, below, out=np.zeros(np.shape(above)), where=below > 0)
