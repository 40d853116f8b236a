from types import SimpleNamespace

import pytest

from orchestrator.cli.output import summarise


@pytest.mark.parametrize(
    ("validation", "unigram", "lines"),
    [
        (4.5, 6.25, ["  on held-out text: validation loss 4.50, against a unigram loss of 6.25"]),
        (4.5, None, ["  on held-out text: validation loss 4.50"]),
        (None, None, []),
    ],
)
def test_the_losses_that_an_objective_has_are_shown(validation, unigram, lines):
    summary = {"parameters": 9, "steps": 2, "tokens": 64, "workers": 1, "device": "cpu", "zero_stage": 0}
    summary |= {"precision": "fp32", "non_finite_steps": 0, "validation_loss": validation, "unigram_loss": unigram}
    plan = SimpleNamespace(stages={"train": SimpleNamespace(result=SimpleNamespace(summary=summary, url="store"))})
    assert [line for line in summarise(plan).split("\n") if "loss" in line] == lines
