import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.training import TrainConfig
from orchestrator.training.optimizers import Lamb
from orchestrator.training.schedule import Origin, Rates, Schedule

BERT = [{"share": 0.9, "sequence_length": 128}, {"share": 0.1, "sequence_length": 512, "batch_size": 64}]


def schedule_of(epoch_tokens=0, **settings):
    return Schedule.of(TrainConfig(**settings), epoch_tokens)


def test_phases_divide_the_steps():
    line = schedule_of(steps=1000, phases=BERT)
    assert [line.at(step)[1:3] for step in (1, 900, 901, 1000)] == [(256, 128), (256, 128), (64, 512), (64, 512)]


def test_the_batch_ramps_linearly_to_its_full_size():
    line = schedule_of(steps=100, batch_size=50, batch_ramp={"start": 10, "share": 0.4})
    assert [line.at(step).batch_size for step in range(1, 101)] == [*range(10, 50), *[50] * 60]


@given(st.integers(1, 300), st.booleans(), st.booleans())
def test_the_closed_form_equals_counting(steps, phases, ramp):
    line = schedule_of(steps=steps, phases=BERT * phases, batch_ramp={"start": 3, "share": 0.95} if ramp else None)
    seen = 0
    for step in range(1, steps + 1):
        seen += line.at(step).tokens_per_step
        assert line.tokens_after(step) == seen


@given(st.integers(1, 10**13))
def test_a_budget_in_tokens_is_met_within_a_step(tokens):
    line = schedule_of(tokens=tokens, phases=BERT)
    assert 0 <= line.tokens_after(line.steps) - tokens < 256 * 128


def test_a_budget_in_epochs():
    settings = {"batch_size": 10, "sequence_length": 10, "epoch_tokens": 1000}
    assert (schedule_of(epochs=2.5, **settings).steps, schedule_of(**settings).steps) == (25, 10)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("linear", {1: 0.1, 10: 1, 55: 0.5, 99: 1 / 90}),
        ("cosine", {5: 0.5, 40: 0.75, 55: 0.5}),
        ("inverse_sqrt", {10: 1, 40: 0.5, 90: 1 / 3}),
        ("wsd", {10: 1, 89: 1, 90: 10 / 11, 99: 1 / 11}),
    ],
)
def test_schedules(schedule, expected):
    line = schedule_of(steps=99, schedule=schedule, learning_rate=1, warmup_share=0.1)
    assert {step: line.learning_rate(step) for step in expected} == pytest.approx(expected)


@pytest.mark.parametrize("schedule", ["linear", "cosine", "inverse_sqrt", "wsd"])
@pytest.mark.parametrize("steps", [1100, 2000, 100_000])
@pytest.mark.parametrize("rate", [2.5e-5, 7e-4, 3e-3])
@pytest.mark.parametrize("frozen", [0, 0.3])
def test_a_branch_starts_at_its_checkpoints_rate_and_joins_the_schedule(schedule, steps, rate, frozen):
    train = TrainConfig(schedule=schedule, learning_rate=7e-4, embeddings_first_share=frozen)
    line = Schedule(train, steps, Origin(1000, 0, 0, Rates(rate, rate)))
    rates = np.array([(rate, rate), *(line.rates(step) for step in range(1001, 1101))])
    assert np.abs(np.diff(rates, axis=0)).max() <= max(rate, 7e-4) / 10 * 1.001
    assert rates.min() > 0 and rates.max() <= max(rate, 7e-4)
    assert line.rates(steps) == Schedule(train, steps).rates(steps)


def test_a_branch_on_its_parents_schedule_keeps_to_it():
    parent = schedule_of(steps=100, schedule="cosine")
    branch = Schedule(parent.train, 100, Origin(40, 0, 0, parent.rates(40)))
    assert all(branch.rates(step) == parent.rates(step) for step in range(41, 101))


def test_a_branch_with_another_batch_size_spends_what_is_left_of_the_budget():
    train = TrainConfig(tokens=20_000, batch_size=4, sequence_length=10)
    line = Schedule.of(train, 0, Origin(900, 9000, 0, Rates(1, 1)))
    assert (line.steps, line.tokens_after(901), line.tokens_after(line.steps)) == (900 + 275, 9040, 20_000)


@pytest.mark.parametrize(
    ("steps", "held_out", "interval"), [(400, 100, 20), (400, 1024, 125), (10_000, 1024, 500), (10**6, 1024, 1000)]
)
def test_validation_comes_often_on_a_short_run_and_takes_a_small_share(steps, held_out, interval):
    assert schedule_of(steps=steps, batch_size=64).validation_interval(held_out * 512) == interval


def test_the_rate_falls_towards_its_floor():
    line = schedule_of(steps=10_000, schedule="cosine", learning_rate=1, final_rate_share=0.1)
    assert line.learning_rate(10_000) == pytest.approx(0.1, rel=1e-4)


def test_lamb_on_a_worked_example():
    matrix, bias = torch.tensor([[3.0, 4.0]]), torch.tensor([1.0])
    matrix.grad, bias.grad = torch.tensor([[2.0, -0.5]]), torch.tensor([7.0])
    groups = [{"params": [matrix], "weight_decay": 0.1}, {"params": [bias], "weight_decay": 0}]
    Lamb().build(groups, TrainConfig(learning_rate=0.01, betas=(0.9, 0.999), epsilon=1e-30)).step()
    # Adam's first direction is the gradient's sign. With the decay it is (1.3, -0.6), scaled to the weight's norm of 5.
    scale = 0.01 * 5 / math.hypot(1.3, 0.6)
    assert matrix[0].tolist() == pytest.approx([3 - 1.3 * scale, 4 + 0.6 * scale])
    assert bias.item() == pytest.approx(0.99)
