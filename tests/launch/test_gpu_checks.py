"""`doctor --gpu`, on whatever devices there are."""

import pytest

from orchestrator.launch.doctor import check_bandwidth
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


@pytest.mark.parametrize(
    ("rate", "has_infiniband", "fails"), [(1e9, True, True), (1e9, False, False), (2e10, True, False)]
)
def test_tcp_in_place_of_infiniband_fails(rate, has_infiniband, fails):
    assert bool(check_bandwidth("16 ranks", rate, has_infiniband).remedy) == fails
