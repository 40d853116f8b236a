import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from orchestrator.compute import ray_compute
from orchestrator.compute.cluster import connect


@pytest.mark.ray
@pytest.mark.slow
def test_a_task_that_stalls_is_started_again_elsewhere(tmp_path, monkeypatch, private_network):
    @dataclass
    class StallsOnce:
        mark: Path
        may_run_twice = True

        def __call__(self, number):
            if number == 1 and not self.mark.exists():
                self.mark.touch()
                time.sleep(120)
                return "stalled"
            return number

    monkeypatch.setattr(ray_compute, "_LEAST_PATIENCE_SECONDS", 1)
    with connect() as compute:
        for _ in ("with a stall", "with the worker that replaces the stalled one"):
            assert sorted(compute.map(StallsOnce(tmp_path / "mark"), range(5), 2)) == [(n, n) for n in range(5)]
