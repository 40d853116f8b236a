import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.training import TrainConfig
from orchestrator.training.optimizers import Lamb
from orchestrator.training.schedule import Schedule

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
