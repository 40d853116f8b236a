"""What a user sees of a training that is under way."""

from types import SimpleNamespace

import pytest

from orchestrator.store.folder import Folder
from orchestrator.training import downtime
from orchestrator.training.downtime import Downtime
from tests.support.command import orchestrator
from tests.support.training import Notes


def test_time_is_lost_to_a_hang_a_start_and_redone_steps_but_not_to_the_queue(tmp_path, monkeypatch):
    clock, folder = SimpleNamespace(now=0, monotonic=lambda: clock.now), Folder(str(tmp_path))
    monkeypatch.setattr(downtime, "time", clock)

    def after(seconds, action, step):
        clock.now += seconds
        action(step)

    first = Downtime.read(folder)
    after(50, first.start, 100)
    after(200, first.reach, 200)
    assert (first.seconds, first.share) == (200, 0)
    after(30, first.reach, 200)
    after(20, first.start, 190)
    assert first.seconds_lost == pytest.approx(30 + 20 + 10 * 2)
    after(220, first.reach, 300)
    first.write(folder)

    clock.now += 86_400
    second = Downtime.read(folder)
    after(30, second.start, 300)
    assert (second.summary(), second.share) == ({"seconds": 500, "seconds_lost": 100, "restarts": 2}, 0.2)


def test_the_progress_line_and_the_checkpoints_show_the_validation_loss(workshop, tmp_path, monkeypatch):
    details = []
    monkeypatch.setattr(Notes, "update", lambda self, done, detail="": details.append(detail))
    checkpoint = "checkpoint={every_steps: 2, keep: 9, keep_best: false}"
    outcome = workshop.train("train={steps: 8, validate_every: 4, zero_stage: 0}", checkpoint)
    early, late = filter(None, outcome.column("validation_loss"))
    assert f"validation loss {late:.3f}, " in details[-1]
    listed = orchestrator("checkpoints", "list", outcome.report["run"], "--json", cwd=tmp_path).json
    found = [(entry["step"], entry["validation_step"], entry["validation_loss"]) for entry in listed]
    assert found == [(2, None, None), (4, 4, early), (6, 4, early), (8, 8, late)]
    lines = orchestrator("checkpoints", "list", outcome.report["run"], cwd=tmp_path).stdout.splitlines()
    assert lines[2].endswith(f"validation loss {early:.3f} at step 4")
