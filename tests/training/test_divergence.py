"""A loss spike is found and rolled back. A training that stays diverged gives no model."""

import math
from functools import cache, partial

import numpy as np
import pytest

from orchestrator.checkpoints.catalog import list_steps
from orchestrator.config.training import TrainConfig
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.report.build import report_of
from orchestrator.steps.step import Result, StoredRun
from orchestrator.training import spikes
from orchestrator.training.schedule import Schedule
from orchestrator.training.spikes import LossHistory, StepLoss
from tests.support import faults
from tests.support.jobs import InProcess


def suspects(losses):
    history, schedule, found = LossHistory(), Schedule(TrainConfig(), len(losses) + 1), []
    for step, loss in enumerate(losses, 1):
        history.add(StepLoss(step, 0, loss), is_sound=True)
        if spikes.is_suspect(history, schedule, step):
            found.append(history.high_since)
            history = LossHistory()
    return found


@pytest.mark.parametrize("noise", [0.01, 0.3, 1.5])
@pytest.mark.parametrize("steps", [100, 20_000])
def test_noise_is_no_spike(noise, steps):
    losses = 4 + 5 / np.sqrt(np.arange(1, steps + 1)) + np.random.default_rng(0).normal(0, noise, steps)
    assert suspects(losses.tolist()) == []


def test_a_lasting_rise_is_suspect_and_a_brief_or_very_slow_one_is_not():
    flat = [3.0] * 500
    assert suspects([*flat, *[4.0] * 500]) == [501]
    assert suspects([*flat, *np.linspace(3, 7, 200), *[7.0] * 300])
    assert suspects([*flat, *[9.0] * 10, *flat]) == []
    assert suspects([*flat, *np.linspace(3, 4, 2000)]) == []


def test_harder_text_is_told_from_a_damaged_model():
    history = LossHistory()
    for step, loss in enumerate([3.0] * 10 + [5.0] * 3, 1):
        history.add(StepLoss(step, 0, loss), is_sound=True)
    assert spikes.confirm(history, 13, lambda entry: 3.4) is None
    assert "spiked at step 11: by step 13 it had gone from 3 to 4.8" in spikes.confirm(history, 13, lambda entry: 4.8)
    assert spikes.confirm(history, 13, lambda entry: math.nan)


def blow_up(loop, step):
    """A bad batch: this update is far too large, unless the batch was passed over."""
    if not loop.schedule.skipped_tokens(step):
        apply = loop.engine.step

        def too_far(rates):
            loop.engine.step = apply
            return apply(type(rates)(0.5, 0.5))

        loop.engine.step = too_far


def blow_up_and_die(marker, loop, step):
    if step == 12:
        blow_up(loop, step)
    elif bool(loop.schedule.rollbacks) == (step == 11):  # Between the spike's start and its finding, and after it.
        faults.once(faults.kill, marker, loop, step)


@cache
def rolled_back(workshop):
    return workshop.train(compute=faults.at_step(12, blow_up), until=None)


def test_a_spike_is_named_and_rolled_back(workshop):
    outcome, healthy = rolled_back(workshop), workshop.train()
    (rollback,) = outcome.result("train").summary["rollbacks"]
    assert (rollback["step"], rollback["rate_share"]) == (9, 1)
    assert rollback["finding"].startswith("the loss spiked at step 13")
    assert any("spiked at step 13" in note and "Rolled back to step 9" in note for note in outcome.notes)
    assert "Rolled back to step 9" in report_of(StoredRun.open(outcome.config.run_url))["spikes"][0]
    assert outcome.column("step") == list(range(1, 21))
    assert outcome.column("loss")[:9] == healthy.column("loss")[:9]
    assert outcome.column("loss")[9] != healthy.column("loss")[9]
    assert outcome.column("validation_loss")[-1] == pytest.approx(healthy.column("validation_loss")[-1], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [
        ("checkpoint={every_minutes: 1e-9, keep: 1}", "train.validate_every=1"),
        ("train={workers: 2, zero_stage: 3, micro_batch_size: 3}", "checkpoint.every_steps=7"),
        ("train={workers: 2, zero_stage: 1, validation_sequences: 0}",),
    ],
    ids=["checkpoints by the clock", "ZeRO 3", "no checkpoint to go back to"],
)
def test_a_rollback_does_not_depend_on_how_the_work_is_done(workshop, how):
    outcome = workshop.train(*how, compute=faults.at_step(12, blow_up))
    assert outcome.column("loss") == pytest.approx(rolled_back(workshop).column("loss"), rel=1e-4)


@pytest.mark.slow
def test_a_rollback_does_not_depend_on_when_the_losses_are_read(workshop):
    outcome = workshop.train("train={log_every: 100, validate_every: 100}", compute=faults.at_step(12, blow_up))
    ours, expected = (one.result("train").summary for one in (outcome, rolled_back(workshop)))
    assert (ours["rollbacks"], ours["loss"]) == (expected["rollbacks"], expected["loss"])


@pytest.mark.slow
def test_a_rollback_does_not_depend_on_kills_and_keeps_the_checkpoint_that_it_needs(workshop, tmp_path):
    compute = faults.at_step([11, 12, 15], partial(blow_up_and_die, tmp_path / "done"))
    outcome = workshop.train("checkpoint={every_steps: 2, keep: 1}", "train.max_restarts=2", compute=compute)
    assert sum("a worker failed" in note for note in outcome.notes) == 2
    assert outcome.column("loss") == rolled_back(workshop).column("loss")
    assert list_steps(outcome.training) == [20]


def spoil_weights(loop, step):
    if not loop.schedule.rollbacks:
        next(loop.engine.learner.parameters()).data.fill_(math.nan)


def test_weights_that_are_not_finite_are_not_saved_and_are_rolled_back(workshop):
    outcome = workshop.train("checkpoint.every_steps=2", compute=faults.at_step(12, spoil_weights))
    (rollback,) = outcome.result("train").summary["rollbacks"]
    assert rollback["step"] == 8 and "not finite in 5 steps in a row, up to 16" in rollback["finding"]
    assert None not in outcome.column("loss")


def test_a_rate_that_is_too_high_is_halved_until_training_holds(workshop):
    outcome = workshop.train("train={learning_rate: 0.6, warmup_share: 0}")
    shares = [rollback["rate_share"] for rollback in outcome.result("train").summary["rollbacks"]]
    assert shares[:2] == [1, 0.5]
    assert outcome.column("learning_rate")[-1] == pytest.approx(0.6 * shares[-1] / 21)


def test_with_no_rollbacks_a_spike_is_only_named(workshop):
    store = workshop.new_store()
    with pytest.raises(OrchestratorError, match="-9"):
        compute = InProcess(
            wrap=lambda work: faults.AtStep((19,), faults.kill, None, faults.AtStep((12,), blow_up, None, work))
        )
        workshop.train("train.max_rollbacks=0", "checkpoint.every_steps=6", store=store, compute=compute)
    (spike,) = report_of(StoredRun.open(f"{store}/runs/small"))["spikes"]
    assert "spiked at step 13" in spike and "Rolled back" not in spike


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [
        "{batch_size: 1, sequence_length: 16}",
        "{batch_size: 16, batch_ramp: {start: 1, share: 0.5}, embeddings_first_share: 0.3}",
        "{phases: [{share: 0.5, sequence_length: 8}, {share: 0.5, sequence_length: 64, batch_size: 2}]}",
    ],
)
def test_a_noisy_healthy_run_is_left_alone(workshop, how):
    outcome = workshop.train("train={steps: 150, learning_rate: 5e-3}", f"train={how}")
    assert outcome.result("train").summary["rollbacks"] == []


def meet_harder_text(marker, loop, step):
    make, confirm = loop.loader.micro_batches, spikes.confirm

    def harder(position, *sizes):
        is_harder = position >= 50 * 8 * 32
        return [batch | {"labels": 599 - batch["labels"]} if is_harder else batch for batch in make(position, *sizes)]

    loop.loader.micro_batches = harder
    spikes.confirm = lambda *arguments: marker.touch() or confirm(*arguments)


@pytest.mark.slow
def test_harder_text_is_looked_into_and_left_alone(workshop, tmp_path):
    losses = []
    for how in ("{zero_stage: 0}", "{workers: 2, zero_stage: 3, activation_checkpointing: true}"):
        marker = tmp_path / str(len(losses))
        compute = faults.at_step(1, partial(meet_harder_text, marker))
        outcome = workshop.train("train={steps: 60, learning_rate: 1e-2}", f"train={how}", compute=compute)
        assert marker.exists() and outcome.result("train").summary["rollbacks"] == []
        losses.append(outcome.column("loss"))
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "finding"),
    [
        ("{steps: 12}", "the loss spiked at step .*, after 4 rollbacks"),
        ("{steps: 12, max_rollbacks: 0}", "training has diverged: the validation loss is .* at step 12"),
        ("{steps: 12, max_rollbacks: 0, validation_sequences: 0, workers: 2}", ".* training loss is .* at step 12"),
        ("{steps: 10000, max_rollbacks: 0, warmup_share: 0}", r".* training loss is .* at step 1\d\d,"),
    ],
    ids=["after its tries", "at the end", "without validation", "long before the end"],
)
def test_a_diverged_run_fails(workshop, how, finding):
    store = workshop.new_store()
    with pytest.raises(InputError, match=rf"train\.learning_rate: {finding}"):
        workshop.train("train.learning_rate=5", f"train={how}", store=store, until="export")
    assert Result.open(StoredRun.open(f"{store}/runs/small").training.url) is None
    assert not (store / "export").exists()
