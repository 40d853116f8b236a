"""A finished run whose budget is raised goes on from where its decay began."""

import json
import shutil

import pytest

from orchestrator.checkpoints.catalog import list_steps
from orchestrator.errors import OrchestratorError
from orchestrator.pipeline.forecast import forecast
from orchestrator.pipeline.planning import make_plan
from tests.support import faults
from tests.support.cli import status_of

WSD = "train={schedule: wsd, warmup_share: 0, decay_share: 0.2}"


@pytest.fixture(scope="module")
def short(workshop):
    return workshop.train(WSD, "train.steps=10")


@pytest.fixture
def store(workshop, short):
    """A moved copy, which is all that a branch may need."""
    return workshop.new_store(like=short.config.store)


def branch_step(config, **options):
    extended = make_plan(config, **options).steps["train"].extended
    return extended and int(extended.partition("/")[2])


@pytest.mark.slow
def test_a_raised_budget_goes_on_resumes_is_cached_and_can_be_raised_again(workshop, store):
    reason = forecast(workshop.config(WSD, store=store))["stages"]["train"]["reason"]
    assert reason == "train.steps changed from 10 to 20. It goes on from step 8, where the shorter run's decay began"
    for step in (9, 14):  # Before and after it has a checkpoint of its own.
        with pytest.raises(OrchestratorError, match="-9"):
            workshop.train(WSD, "checkpoint.every_steps=4", store=store, compute=faults.at_step(step, faults.kill))
    longer, whole = workshop.train(WSD, store=store), workshop.train(WSD)
    assert longer.stages["train"]["resumed_from"] == 12
    assert longer.column("loss") == whole.column("loss")
    assert longer.column("flops") == pytest.approx(whole.column("flops"))
    assert longer.training.name != whole.training.name
    assert workshop.train(WSD, store=store, compute="no cluster").stages["train"]["cached"]

    assert branch_step(workshop.config(WSD, "train.steps=15", store=store)) == 8
    assert workshop.train(WSD, "train.steps=30", store=store).stages["train"]["resumed_from"] == 16
    assert workshop.train(WSD, store=store, compute="no cluster").training == longer.training

    restarted = workshop.train(WSD, store=store, restart=True)
    assert (restarted.training.name, restarted.stages["train"]["resumed_from"]) == (whole.training.name, None)
    assert workshop.train(WSD, store=store, compute="no cluster").training == restarted.training


@pytest.mark.parametrize(
    ("change", "step"),
    [
        ("train.steps=11", 8),
        ("train.tokens=5000", 8),
        ("train.epochs=1", 8),
        ("train={steps: 20, batch_size: 16}", 8),
        ("train={steps: 20, batch_size: 16, weight_decay: 0.3}", 8),
        ("train={steps: 10, batch_size: 16}", None),
        ("train.steps=9", None),
        ("train.tokens=2560", None),
        ("train.learning_rate=1e-3", None),
        ("name=other", None),
        ("tokenizer.vocab_size=500", None),
    ],
)
def test_only_a_larger_budget_goes_on(workshop, store, change, step):
    config = workshop.config(WSD, change, store=store)
    assert branch_step(config) == step
    assert branch_step(config, restart=True) is branch_step(config, extend=False) is None


def test_a_budget_in_tokens_is_met_with_another_batch_size(workshop, store):
    longer = workshop.train(WSD, "train={tokens: 5120, batch_size: 16}", store=store)
    assert longer.column("tokens") == [*range(256, 2049, 256), *range(2560, 5121, 512)]


def test_a_rate_that_rollbacks_have_lowered_stays_low(workshop):
    short = workshop.train(WSD, "train.learning_rate=0.6")
    share = short.result("train").summary["rollbacks"][-1]["rate_share"]
    longer = workshop.train(WSD, "train={learning_rate: 0.6, steps: 25}", store=short.config.store)
    assert share < 1 and longer.column("learning_rate")[15:20] == pytest.approx([0.6 * share] * 5)


def test_plan_says_when_a_larger_budget_trains_from_nothing(workshop, store):
    (checkpoint,) = store.glob("train/*/checkpoints/step-00000008")
    shutil.rmtree(checkpoint)
    (warning,) = forecast(workshop.config(WSD, store=store))["warnings"]
    assert "trains from nothing" in warning


def test_the_start_of_the_decay_and_the_best_checkpoint_are_kept_and_listed(workshop, capfd):
    # At this rate the validation loss goes up and down.
    noisy = "train={learning_rate: 0.05, batch_size: 1, decay_share: 0.5, final_rate_share: 1, validate_every: 1}"
    outcome = workshop.train(WSD, noisy, "checkpoint={keep: 1, milestones: [1]}")
    losses = outcome.column("validation_loss")
    best = losses.index(min(losses)) + 1
    assert best not in (1, 10, 20)
    assert list_steps(outcome.training) == sorted([1, 10, best, 20])
    capfd.readouterr()
    assert status_of(["checkpoints", "list", outcome.config.run_url, "--json"]) == 0
    reasons = {entry["step"]: entry["reasons"] for entry in json.loads(capfd.readouterr().out)}
    assert reasons == {1: ["milestone"], 10: ["decay starts"], best: ["best"], 20: ["last"]}
