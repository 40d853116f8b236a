"""The supervisor and the loop under faults, on real ranks."""

import os
import re
import signal
import time
from functools import partial

import numpy as np
import pytest

from orchestrator.checkpoints.catalog import checkpoint_folder, list_steps
from orchestrator.checkpoints.reader import Checkpoint
from orchestrator.errors import InputError, OrchestratorError, StoppedError
from orchestrator.steps.job import Capacity
from orchestrator.steps.step import StoredRun
from orchestrator.training.status import Request
from tests.support import faults

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def losses(workshop):
    return pytest.approx(workshop.train().column("loss"), rel=1e-4)


def test_the_retry_budget_starts_again_at_each_checkpoint(workshop, tmp_path, losses):
    compute = faults.at_step([6, 10, 14], partial(faults.once, faults.kill, tmp_path / "done"), rank=1)
    outcome = workshop.train("train.workers=2", "train.max_restarts=1", "checkpoint.every_steps=4", compute=compute)
    assert re.findall(r"a worker failed, and training goes on from step (\d+)", str(outcome.notes)) == ["4", "8", "12"]
    assert outcome.column("loss") == losses


def test_failures_without_progress_end_the_run(workshop):
    with pytest.raises(OrchestratorError, match="failed 2 times with no new checkpoint"):
        workshop.train("train.max_restarts=1", compute=faults.at_step(2, faults.kill))


@pytest.mark.parametrize(
    ("stage", "precision", "spoil"),
    [
        *((stage, "fp32", faults.spoil_gradient) for stage in range(4)),
        (0, "bf16", faults.spoil_gradient),
        *(pytest.param(stage, "bf16", faults.spoil_gradient, marks=pytest.mark.exhaustive) for stage in (2, 3)),
        (1, "fp32", faults.spoil_loss),
    ],
)
def test_a_step_that_is_not_finite_on_one_rank_is_skipped_by_all_and_counted(workshop, stage, precision, spoil):
    how = ("train.workers=2", f"train.zero_stage={stage}", f"train.precision={precision}", "train.steps=5")
    spoilt = workshop.train(*how, "checkpoint={every_steps: 1, keep: 5}", compute=faults.at_step(3, spoil, rank=1))
    assert spoilt.column("non_finite_steps") == [0, 0, 1, 1, 1]
    assert [norm is None for norm in spoilt.column("grad_norm")] == [False, False, True, False, False]
    before, during, after = (Checkpoint(checkpoint_folder(spoilt.training, step)) for step in (2, 3, 4))
    for group in ("weights", "exp_avg", "exp_avg_sq"):
        for name in before.shapes(group):
            assert np.array_equal(before.read(group, name), during.read(group, name))
    assert not np.array_equal(during.read("exp_avg", name), after.read("exp_avg", name))
    assert (during.state["updates"], after.state["updates"]) == (2, 3)


def test_several_in_a_row_stop_the_run_with_no_retry(workshop):
    config = ("train.max_restarts=3", "train.max_non_finite_steps=3", "train.max_rollbacks=0")
    with pytest.raises(InputError, match="not finite in 3 steps in a row, up to 9"):
        workshop.train(*config, compute=faults.at_step([2, 3, 7, 8, 9], faults.spoil_loss))


def test_overflows_of_the_loss_scale_are_no_reason_to_stop(workshop):
    outcome = workshop.train("train.precision=fp16", "train.deepspeed.fp16.initial_scale_power=26")
    assert outcome.column("non_finite_steps")[-1] > 5
    assert outcome.column("grad_norm")[-1] is not None


def hear_from_driver(trigger, loop, step):
    """Makes the test's trigger, and waits until the driver has answered it."""
    while loop.metrics_logger.request == Request.NONE:
        time.sleep(0.3)
        trigger()


def signalled_in_step_7(number, marker):
    """The driver gets the signal once it has seen that training is under way."""
    compute = faults.at_step(7, partial(hear_from_driver, marker.touch), rank=0)
    start, unsent = compute.run_ranks, [number]

    def run_ranks(function, workers, watch, timeout):
        def poll():
            watch()
            if unsent and watch.training and marker.exists():
                os.kill(os.getpid(), unsent.pop())

        start(function, workers, poll, timeout)

    compute.run_ranks = run_ranks
    return compute


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_the_step_under_way_and_stops(workshop, tmp_path, losses, number):
    store = workshop.new_store()
    with pytest.raises(StoppedError, match="checkpoint at step 7"):
        workshop.train("train.workers=2", store=store, compute=signalled_in_step_7(number, tmp_path / "reached"))
    assert list_steps(StoredRun.open(f"{store}/runs/small").training) == [7]
    resumed = workshop.train(store=store)
    assert resumed.stages["train"]["resumed_from"] == 7
    assert resumed.column("loss") == losses


def changing_cluster(marker, before, after):
    """A cluster whose capacity changes in step 6."""
    compute = faults.at_step(6, partial(faults.once, partial(hear_from_driver, marker.touch), marker), rank=0)
    start = compute.run_ranks
    compute.sizes = []
    compute.capacity = lambda: after(len(compute.sizes)) if marker.exists() else before

    def run_ranks(function, workers, *rest):
        compute.sizes.append(workers)
        start(function, workers, *rest)

    compute.run_ranks = run_ranks
    return compute


def test_a_draining_node_causes_a_save_and_the_run_goes_on_with_fewer(workshop, tmp_path, losses):
    def after(attempts):
        return Capacity(1, leaving=frozenset(["spot"] if attempts == 1 else []))

    compute = changing_cluster(tmp_path / "drained", Capacity(2), after)
    outcome = workshop.train("train.workers={min: 1, max: 2}", compute=compute)
    assert compute.sizes == [2, 1]
    assert outcome.stages["train"]["resumed_from"] == 6
    assert outcome.column("loss") == losses


def test_the_run_grows_at_the_next_checkpoint(workshop, tmp_path, losses):
    compute = changing_cluster(tmp_path / "grown", Capacity(1), lambda attempts: Capacity(3))
    outcome = workshop.train("train.workers={min: 1, max: 2}", "checkpoint.every_steps=5", compute=compute)
    assert compute.sizes == [1, 2]
    assert outcome.stages["train"]["resumed_from"] == 10
    assert outcome.column("loss") == losses
