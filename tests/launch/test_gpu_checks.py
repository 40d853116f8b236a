"""`doctor --gpu`, on whatever devices there are."""

import pytest

from orchestrator.launch.trials import Outcome
from tests.support.command import orchestrator


@pytest.mark.ray
@pytest.mark.slow
def test_it_runs_to_its_end_and_leaves_nothing_in_the_store(tmp_path):
    report = orchestrator("doctor", "--gpu", "--json", cwd=tmp_path).json
    checks = [finding["check"] for finding in report["checks"]]
    assert report["ok"]
    assert checks[-9:] == ["ZeRO 0", "ZeRO 1", "ZeRO 2", "ZeRO 3", "resume", "compile", "speed", "speed", "speed"]
    assert "× Trainer's" in report["checks"][-3]["found"]
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(("norm", "passes"), [(2.01, True), (2.3, False), (float("nan"), False)])
def test_a_wrong_or_skipped_step_shows_in_the_error(norm, passes):
    expected = Outcome(1, {1: (5, 1), 2: (4, 2), 3: (3, 1)})
    assert (Outcome(1, {2: (4, norm), 3: (3, 1)}).error_against(expected) < 0.05) == passes
