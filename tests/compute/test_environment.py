"""A variable that is added while a native thread is in `getenv` can crash the process."""

import os
import sys

import pytest

from orchestrator.compute.ray_internals import with_variables
from tests.support.command import orchestrator
from tests.support.training import SMALL

WATCHED_COMMAND = """
import os, runpy, sys

def watch(event, arguments, started=[]):
    if event == "os.putenv":
        if not started and getattr(sys.modules.get("ray"), "is_initialized", bool)():
            started.append(True)
        if started:
            change = "changed" if arguments[0] in os.environb else "added"
            with open("variables.txt", "a") as log:
                print(change, arguments[0].decode(), file=log)

sys.addaudithook(watch)
runpy.run_module("orchestrator", run_name="__main__")
"""


def test_a_block_restores_what_differs_and_touches_nothing_else(monkeypatch):
    monkeypatch.setenv("TEST_CHANGED", "before")
    before, written, putenv = dict(os.environ), [], os.putenv
    monkeypatch.setattr(os, "putenv", lambda name, value: (written.append(name), putenv(name, value)))

    with pytest.raises(KeyboardInterrupt), with_variables({"TEST_CHANGED": "within", "TEST_ADDED": "within"}):
        assert dict(os.environ) == before | {"TEST_CHANGED": "within", "TEST_ADDED": "within"}
        os.environ["TEST_SET_BY_THE_BLOCK"] = "within"
        written.clear()
        raise KeyboardInterrupt

    assert (dict(os.environ), written) == (before, [b"TEST_CHANGED"])


@pytest.mark.ray
@pytest.mark.slow
def test_a_driver_adds_no_variable_once_ray_has_started(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("RAY_TRAIN_")]:  # Left by earlier tests.
        monkeypatch.delenv(name)
    (tmp_path / "small.yaml").write_text(SMALL)
    watched = (sys.executable, "-c", WATCHED_COMMAND)
    run = orchestrator("run", "small.yaml", "train={steps: 2, workers: 1}", cwd=tmp_path, command=watched)
    assert run.returncode == 0, run.stderr
    writes = (tmp_path / "variables.txt").read_text().splitlines()
    assert "changed RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S" in writes
    assert [write for write in writes if write.startswith("added")] == []
