"""The real command on a real Ray cluster."""

import json
import signal
from pathlib import Path

import pytest

from tests.evaluation.helpers import config_for, tiny_model
from tests.support.command import Started, orchestrator

pytestmark = [pytest.mark.cluster, pytest.mark.ray]


def test_a_stopped_evaluation_keeps_the_trials_that_it_finished(workshop, tmp_path):
    tiny_model(tmp_path / "model", "bert", workshop.prepared.stages["tokenizer"]["url"])
    (tmp_path / "reviews.tsv").write_text("text\tlabel\n" + "fine\tgood\ndull\tbad\n" * 4)
    task = {"kind": "classification", "train": "reviews.tsv", "test": "reviews.tsv", "dev_share": 0}
    config_for(tmp_path, "./model", {"short": task, "endless": task | {"epochs": 10**7}})
    trials = tmp_path / "store/trial"

    with Started("run", "scored.yaml", cwd=tmp_path) as started:
        started.wait_until(lambda: list(trials.glob("*/manifest.json")) and list(trials.glob("*/work/status.json")))
        started.process.send_signal(signal.SIGTERM)
        assert started.wait(60) == 75, started.stderr
        assert not started.processes()

    resumed = orchestrator("run", "scored.yaml", "evaluate.tasks.endless=null", "--json", cwd=tmp_path)
    scores = json.loads(Path(resumed.json["stages"]["evaluate"]["url"], "scores.json").read_text())
    assert list(scores) == ["short"]
    assert "to run" not in resumed.stderr
