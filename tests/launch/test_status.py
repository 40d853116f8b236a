"""`status`, `logs` and `cancel`, as the store and a scheduler's answer decide them."""

import json
import signal
import sys
import threading
import time

import pytest

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.launch import slurm
from orchestrator.launch import status as launch_status
from orchestrator.launch.launcher import VARIABLE, Handle, JobSpec, JobState
from orchestrator.launch.status import (
    Heartbeat,
    LogReader,
    State,
    ask_to_stop,
    cancel,
    observe,
    open_run,
    status_of,
    write_job,
)
from orchestrator.steps.process import interruptible
from orchestrator.store.folder import Folder
from tests.support.command import Started, orchestrator
from tests.support.waiting import until

DRIVER = """
import sys, time
from orchestrator.launch.status import Heartbeat
from orchestrator.store.folder import Folder

with Heartbeat().beating(Folder(sys.argv[1])):
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(launch_status, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(launch_status, "_SECONDS_BETWEEN_READS", 0.05)


@pytest.fixture
def run(tmp_path):
    return Folder(f"{tmp_path}/store/runs/a")


@pytest.mark.slow
def test_a_driver_that_is_stuck_is_slow_and_one_that_is_killed_is_dead(run, tmp_path, monkeypatch):
    monkeypatch.setattr(launch_status, "_SLOW_AFTER_SECONDS", 0)
    # As if its clock were wrong, so that only watching can tell.
    monkeypatch.setattr(launch_status, "EXPIRY_SECONDS", 0)
    with Started("-c", DRIVER, run.url, cwd=tmp_path, command=[sys.executable]) as driver:
        driver.wait_until(lambda: State.read(run))
        with monkeypatch.context() as patient:
            patient.setattr(launch_status, "BEAT_SECONDS", 10)
            status = status_of(run)
        assert (status["state"], status["slow"]) == ("running", True)
        driver.process.send_signal(signal.SIGKILL)
        driver.wait()
    assert (status_of(run)["state"], observe(run).exit_status) == ("dead", 75)


@pytest.mark.parametrize(
    ("record", "exit_status", "scheduler", "expected", "over"),
    [
        ("queued", None, "queued", "queued", False),
        ("queued", None, "running", "starting", False),
        ("queued", None, "ended", "failed", True),
        ("queued", None, None, "queued", False),
        ("running", None, "running", "running", False),
        ("running", None, "queued", "queued", False),
        ("running", None, "ended", "dead", True),
        ("stopped", 75, "queued", "queued", False),
        ("stopped", 75, "ended", "stopped", True),
        ("stopped", 75, None, "stopped", False),
        ("failed", 1, "queued", "queued", False),
        ("failed", 1, "ended", "failed", True),
        ("failed", 2, "queued", "failed", True),
        ("finished", 0, "running", "finished", True),
    ],
)
def test_the_state_follows_from_the_record_and_the_scheduler(
    run, monkeypatch, record, exit_status, scheduler, expected, over
):
    def poll(handle):
        if scheduler is None:
            raise OrchestratorError("not on this machine")
        return JobState(scheduler, "")

    monkeypatch.setattr(slurm.SlurmLauncher, "poll", poll)
    State(record, "s1", exit_status=exit_status).write(run)
    write_job(run, "s1", Handle("slurm", ["7"], {}, ""))
    assert ((seen := observe(run)).state, seen.is_over) == (expected, over)


def test_status_shows_the_losses_the_speed_the_time_left_and_the_checkpoint(workshop, tmp_path):
    outcome = workshop.train("train.steps=4", "train.zero_stage=0")
    run, beat = open_run(outcome.report["run"]), Heartbeat()
    assert status_of(run)["state"] == "finished"
    beat.begin("train", 1000, "steps", done=4)
    beat._began -= 100
    beat.update(14)
    beat.state.write(run)
    status = status_of(run)
    assert [status[key] for key in ("state", "stage", "step", "last_checkpoint")] == ["running", "train", 14, 4]
    assert (status["loss"], status["seconds_left"]) == (outcome.column("loss")[-1], pytest.approx(9860, rel=0.1))
    shown = orchestrator("status", run.url, cwd=tmp_path).stdout
    for line in (
        "Step 14",
        f"Loss {status['loss']:.3f}",
        f"Validation loss {outcome.column('validation_loss')[-1]:.3f} at step 4",
        f"Throughput {outcome.column('tokens_per_second')[-1]:,.0f} tokens/s",
        "Time left 2 h",
        "Last checkpoint step 4",
    ):
        assert line in " ".join(shown.split())


def test_cancel_stops_a_driver_through_the_store_alone_and_not_the_next_one(run):
    beat, answers = Heartbeat(), []
    asking = threading.Thread(target=lambda: answers.append(cancel(run, 60, print)))
    with pytest.raises(KeyboardInterrupt), interruptible(), beat.beating(run):
        until(lambda: State.read(run), every=0.01)
        asking.start()
        time.sleep(60)
    asking.join()
    assert (answers, observe(run).state, cancel(run, 60, print)) == ([True], "cancelled", False)
    with (later := Heartbeat()).beating(run):
        time.sleep(0.2)
    assert (later.cancelled, observe(run).state) == (False, "finished")


def test_logs_are_read_once_and_in_order(any_store):
    run = Folder(f"{any_store}/runs/a")
    reader = LogReader(run)
    seen = [reader.read()]
    for files in ({"1": "é\n"}, {}, {"1": "é\nb\n", "2": "c\n"}, {"2": "c\nd\n"}):
        for name, text in files.items():
            run.write(f"logs/{name}.log", text.encode())
        seen.append(reader.read())
    assert seen == ["", "é\n", "", "b\nc\n", "d\n"]
    assert LogReader(run, skip_existing=True).read() == ""


def test_an_address_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(InputError, match="is no run"):
        open_run(str(tmp_path))


@pytest.mark.parametrize(
    ("stored", "cancelled", "status", "message"),
    [
        (None, False, 2, "the store is a folder that only the submitting machine can see"),
        ("later", False, 1, "has been started again since"),
        ("s1", True, 1, "cancelled"),
        ("s1", False, 2, "its release may differ: from_the_future: unknown key"),
    ],
)
def test_a_job_that_cannot_or_should_not_run_ends_with_a_status_that_is_not_retried(
    run, tmp_path, stored, cancelled, status, message
):
    if stored:
        (state := State("queued", stored)).write(run)
    if cancelled:
        ask_to_stop(run, state)
    order = JobSpec("run", {"from_the_future": 1}, run.url, "ray", "s1")
    result = orchestrator("job", cwd=tmp_path, env={VARIABLE: order.to_json()})
    assert (result.returncode, message in result.stderr) == (status, True), result.stderr


@pytest.mark.slow
def test_a_store_that_does_not_answer_ends_a_run_with_the_status_that_launchers_retry(tmp_path, s3_server):
    environment = {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    result = orchestrator("run", "quickstart", "store=s3://bucket/a", cwd=tmp_path, env=environment)
    assert (result.returncode, "s3://bucket/a cannot be read" in result.stderr) == (75, True), result.stderr


def test_records_of_this_format_are_read_for_good(run):
    run.write("state.json", json.dumps({"format": 1, "state": "stopped", "time": 0, "added_later": 1}).encode())
    assert status_of(run)["state"] == "stopped"
    run.write("state.json", b'{"format": 2}')
    with pytest.raises(InputError, match="upgrade"):
        status_of(run)
