"""Naming a hung, frozen or slow rank and a bad node, on real ranks and real stacks."""

import os
import re
import signal
import socket
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest

from orchestrator.errors import BadNodesError, InputError, OrchestratorError
from orchestrator.steps.job import Capacity
from orchestrator.training import hangs, interconnect, monitor, preflight, stragglers
from orchestrator.training.hangs import RankState
from orchestrator.training.status import RankProcess
from tests.support import faults
from tests.support.command import orchestrator
from tests.support.jobs import InProcess

HOST = socket.gethostname()
TWO = ("train.workers=2", "checkpoint.every_steps=5")


@pytest.fixture(scope="module")
def losses(workshop):
    return pytest.approx(workshop.train().column("loss"), rel=1e-4)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(monitor, "_SECONDS_BETWEEN_INSPECTIONS", 1)


def freeze(loop, step):
    os.kill(os.getpid(), signal.SIGSTOP)


def pause(loop, step):
    time.sleep(5)


def named(notes, finding):
    """The stack that follows a finding."""
    return re.search(rf"train: {re.escape(finding)}.*\n((    .*\n)+)", "\n".join([*notes, ""]))[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "rank", "minutes", "finding"),
    [(faults.hang, 1, 0.15, "keeps the others waiting"), (freeze, 0, 30, "is frozen")],
)
def test_a_hung_rank_is_named_with_its_stack_and_restarted(workshop, tmp_path, losses, fault, rank, minutes, finding):
    compute = faults.at_step(7, partial(faults.once, fault, tmp_path / "done"), rank=rank)
    outcome = workshop.train(*TWO, "train.max_restarts=3", f"train.timeout_minutes={minutes}", compute=compute)
    assert named(outcome.notes, f"rank {rank} on {HOST} {finding}").splitlines()[0].endswith(f" in {fault.__name__}")
    assert (compute.suspects, outcome.stages["train"]["resumed_from"]) == ({HOST}, 5)
    assert outcome.column("loss") == losses
    summary = outcome.result("train").summary
    assert (summary["restarts"], 1 < summary["seconds_lost"] < summary["seconds"]) == (1, True)


@pytest.mark.slow
def test_a_rank_that_goes_on_after_all_costs_no_restart_and_no_node(workshop):
    compute = faults.at_step(7, pause, rank=1)
    outcome = workshop.train(*TWO, compute=compute)
    assert "in pause" in named(outcome.notes, f"rank 1 on {HOST} keeps the others waiting")
    assert (compute.suspects, outcome.result("train").summary["restarts"]) == (set(), 0)


@pytest.mark.slow
def test_a_node_that_keeps_freezing_stops_the_run_for_other_machines(workshop):
    compute = faults.at_step(2, freeze, rank=1)
    compute.capacity = lambda: Capacity(2, can_grow=True)
    with pytest.raises(BadNodesError, match=f"because a rank on {HOST} froze") as caught:
        workshop.train(*TWO, compute=compute)
    assert (caught.value.nodes, caught.value.exit_status) == ([HOST], 75)


@pytest.mark.slow
def test_a_hang_that_may_be_the_runs_own_is_not_tried_on_other_machines(workshop):
    compute = faults.at_step(2, faults.hang, rank=1)
    compute.capacity = lambda: Capacity(2, can_grow=True)
    with pytest.raises(OrchestratorError, match="failed 1 times") as caught:
        workshop.train(*TWO, "train.timeout_minutes=0.15", compute=compute)
    assert caught.value.exit_status == 1


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ("waiting data", [1]),
        ("waiting waiting", []),
        ("save save", []),
        ("compile load", []),
        ("data", []),
        ("device data device device", [1]),
        ("waiting device device data", [3]),
        ("waiting save save save", []),
        ("waiting frozen data", [1]),
        ("waiting unread", []),
    ],
)
def test_only_the_odd_one_out_is_blamed(places, expected):
    states = [
        RankState(
            RankProcess(rank, "n", 0, 0),
            place if place in ("waiting", "frozen") else "busy",
            (place,) * (place != "unread"),
        )
        for rank, place in enumerate(places.split())
    ]
    assert [state.process.rank for state in hangs.culprits(states)] == expected


@dataclass
class SecondRankIsSlow:
    """As on a throttled card of a machine with several."""

    function: Any

    def __call__(self):
        from orchestrator.training.trainer import Trainer

        def throttled(*arguments):
            time.sleep(0.3 * (os.environ["RANK"] == "1"))

        def detector(trainer):
            found = stragglers.StragglerDetector(
                trainer.engine.learner, trainer.layout.device, trainer.group, trainer.nodes
            )
            trainer.engine.learner.register_forward_pre_hook(throttled)
            return found

        Trainer._straggler_detector, stragglers._LEAST_SECONDS = detector, 1
        self.function()


@pytest.mark.slow
def test_a_slow_rank_is_named_once_with_its_stack_and_training_goes_on(workshop, losses):
    compute = InProcess(wrap=SecondRankIsSlow)
    outcome = workshop.train(*TWO, compute=compute)
    assert named(outcome.notes, f"rank 1 on {HOST} is slow").count(".py:") > 3
    assert (str(outcome.notes).count("is slow"), compute.suspects) == (1, {HOST})
    assert outcome.column("loss") == losses


@pytest.mark.parametrize(
    ("seconds", "batch_size", "expected"),
    [
        ([[5, 5, 9, 9]] * 4, 8, [2, 3]),
        ([[5, 5, 5, 6]] * 4, 8, []),
        ([[5, 5, 5, 9], [5, 5, 5, 5]] * 4, 8, []),
        ([[10, 5, 5, 5]] * 4, 5, []),
        ([[0.1, 0.1, 0.1, 0.3]] * 4, 8, []),
    ],
)
def test_noise_a_larger_share_and_a_trifle_make_no_straggler(seconds, batch_size, expected):
    streaks = stragglers.Streaks("abcd")
    assert [finding.rank for own in seconds for finding in streaks.add(own, 20, batch_size)] == expected


@pytest.mark.parametrize(
    ("gigabytes", "has_infiniband", "expected"),
    [([1, 1], True, [None]), ([1, 1], False, []), ([20, 15, 20], True, []), ([20, 20, 1], True, [2])],
)
def test_a_slow_link_is_laid_to_its_node_and_tcp_everywhere_to_none(gigabytes, has_infiniband, expected):
    rates = {node: rate * 1e9 for node, rate in enumerate(gigabytes)}
    assert [finding.node for finding in interconnect.judge(min(rates.values()), rates, has_infiniband)] == expected


@pytest.mark.parametrize(("first", "kind"), [(None, BadNodesError), ("no driver", InputError)])
def test_one_node_without_gpus_is_worth_a_retry_and_all_are_not(first, kind):
    compute = InProcess()
    compute.capacity = lambda: Capacity(8, gpus=True)
    compute.on_every_node = lambda function: {"head": (0, None), "n1": (4, first), "n2": (4, "no driver")}
    with pytest.raises(kind, match="n2 do not work: no driver"):
        preflight.check_gpus(compute)


@pytest.mark.ray
@pytest.mark.slow
def test_gpus_that_torch_cannot_use_end_a_run_before_its_first_stage(workshop, tmp_path):
    claimed = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 64}'}
    done = orchestrator("run", workshop.file, cwd=tmp_path, env=claimed)
    assert (done.returncode, f"the GPUs of {HOST} do not work: " in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "store/corpus").exists()
