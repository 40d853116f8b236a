import itertools
from collections import Counter

import numpy as np
import pytest

from orchestrator.studies.analysis import estimate_effects, fit_curve, verdict

FACTORS = {"a": ["off", "on"], "b": ["off", "on"]}
MEANS = {("off", "off"): 0.0, ("on", "off"): 1.0, ("off", "on"): -0.2, ("on", "on"): 1.2}
TRUTH = {("a",): 1.2, ("b",): 0.0, ("a", "b"): 0.4}


@pytest.mark.parametrize(("seeds", "confidence"), [(3, 0.95), (5, 0.8)])
def test_intervals_cover_the_true_effect_at_their_rate_with_unequal_and_correlated_noise(seeds, confidence):
    random, covered, trials = np.random.default_rng(0), Counter(), 2000
    for _ in range(trials):
        luck = random.normal(0, 2, seeds)
        scores = {
            cell: dict(enumerate((mean + luck + random.normal(0, spread, seeds)).tolist()))
            for (cell, mean), spread in zip(MEANS.items(), (0.1, 0.1, 0.3, 1), strict=True)
        }
        for effect in estimate_effects(FACTORS, scores, confidence):
            covered[tuple(effect["factors"])] += effect["low"] <= TRUTH[tuple(effect["factors"])] <= effect["high"]
    print({key: count / trials for key, count in covered.items()})
    error = 3.5 * (confidence * (1 - confidence) / trials) ** 0.5
    assert {key: count / trials for key, count in covered.items()} == pytest.approx(
        dict.fromkeys(TRUTH, confidence), abs=error
    )


def test_a_failed_run_takes_out_its_seed_and_a_failed_variant_its_pair():
    scores = {cell: {seed: mean + seed for seed in range(3)} for cell, mean in MEANS.items()}
    del scores["on", "on"][2]
    assert [(effect["mean"], effect["seeds"]) for effect in estimate_effects(FACTORS, scores, 0.95)] == [
        (pytest.approx(value), 2) for value in TRUTH.values()
    ]
    del scores["on", "on"]
    assert [effect["mean"] for effect in estimate_effects(FACTORS, scores, 0.95)] == pytest.approx([1, -0.2])


@pytest.mark.parametrize(
    ("differences", "lower_is_better", "expected"),
    [
        ([1, 1.1, 0.9], True, "worse"),
        ([1, 1.1, 0.9], False, "better"),
        ([1, -1, 0.5], True, "no detectable difference"),
        ([0, 0, 0], True, "no detectable difference"),
        ([5], True, "too few seeds to tell"),
    ],
)
def test_verdicts(differences, lower_is_better, expected):
    scores = {("off",): dict.fromkeys(range(3), 0), ("on",): dict(enumerate(differences))}
    (effect,) = estimate_effects({"a": ["off", "on"]}, scores, 0.95)
    assert verdict(effect, lower_is_better) == expected


def test_a_power_law_is_recovered():
    sizes = [size for size, _ in itertools.product([1e6, 2e6, 4e6, 8e6, 16e6], range(3))]
    noise = np.random.default_rng(0).normal(0, 0.002, len(sizes))
    curve = fit_curve(sizes, 3 + 2 * (np.array(sizes) / 1e6) ** -0.4 + noise)
    assert (curve["limit"], curve["scale"], curve["exponent"]) == pytest.approx((3, 2, 0.4), rel=0.03)
    assert fit_curve(sizes[:9], [1] * 9) is None
