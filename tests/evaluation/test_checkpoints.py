"""`evaluate.every_steps`."""

import json
from functools import partial
from pathlib import Path

import pytest

from orchestrator.checkpoints.catalog import list_steps
from orchestrator.errors import InputError
from orchestrator.report.build import report_of
from orchestrator.steps.step import StoredRun
from tests.evaluation.helpers import config_for, tiny_model
from tests.support import faults
from tests.support.jobs import InProcess
from tests.support.training import execute
from tests.support.waiting import until
from tests.training.test_divergence import blow_up

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = [{"text": f"this is {word} number {n}", "label": word} for n in range(8) for word in ("good", "bad")]
    (folder / "mood.jsonl").write_text("\n".join(map(json.dumps, rows)))
    mood = {"kind": "classification", "train": f"{folder}/mood.jsonl", "test": f"{folder}/mood.jsonl", "epochs": 1}
    return {"mood": mood, "text": {"kind": "perplexity", "test": f"{folder}/mood.jsonl"}}


def settings(tasks, every_steps=6):
    return f"evaluate={json.dumps({'tasks': tasks, 'every_steps': every_steps})}", "checkpoint.keep=1"


def points(store):
    return [json.loads(path.read_text())["points"] for path in Path(store).glob("curve/*/curve.json")]


def wait_for_scores(store, count, loop, step):
    until(lambda: sum(map(len, points(store))) >= count, 120)


def test_checkpoints_are_scored_while_training_goes_on_and_change_nothing(workshop, tasks):
    store = workshop.new_store()
    compute = faults.at_step(15, partial(wait_for_scores, store, 4))
    outcome = workshop.train(*settings(tasks), "model.dropout=0.1", store=store, compute=compute, until=None)
    plain = workshop.train("model.dropout=0.1")
    assert (outcome.training.name, outcome.column("loss")) == (plain.training.name, plain.column("loss"))
    assert sum("mood seed 0 at step 6: accuracy" in note for note in outcome.notes) == 1

    report = report_of(StoredRun.open(outcome.config.run_url))
    rows = report["checkpoint_scores"]
    assert [row["step"] for row in rows] == list_steps(outcome.training) == [6, 12, 18, 20]
    assert rows[-1]["flops"] == pytest.approx(report["compute"]["flops"]) == rows[0]["flops"] * 20 / 6
    assert rows[-1]["average"] == pytest.approx(report["scores"]["model"]["average"])
    assert report["best"]["score"]["value"] == max(row["average"] for row in rows)
    page = outcome.result("report").files["report.html"].read().decode()
    assert "Score against compute" in page and page.count('<circle class="best"') == 3
    assert all(stage["cached"] for stage in execute(outcome.config, compute="no cluster").stages.values())


def test_with_no_spare_room_they_are_scored_afterwards_as_their_own_exports_would_be(workshop, tasks, tmp_path):
    compute, text = InProcess(), {"text": tasks["text"]}
    compute.spare = lambda: None
    flat = "train={schedule: wsd, warmup_share: 0, decay_share: 0}"
    outcome = workshop.train(*settings(text), flat, compute=compute, until="evaluate")
    (curve,) = points(outcome.config.store)
    assert [point["step"] for point in curve] == [6, 12, 18]
    shorter = workshop.train(*settings(text, None), flat, "train.steps=12", until="evaluate")
    assert curve[1]["metrics"] == json.loads(shorter.result("evaluate").files["scores.json"].read())["text"]


def blow_up_once_scored(store, loop, step):
    if step == 12:
        blow_up(loop, step)
    elif not loop.schedule.rollbacks:
        wait_for_scores(store, 1, loop, step)


def test_the_score_of_a_checkpoint_that_is_rolled_back_is_replaced(workshop, tasks):
    store = workshop.new_store()
    compute = faults.at_step([12, 14], partial(blow_up_once_scored, store))
    outcome = workshop.train(*settings({"text": tasks["text"]}, 13), store=store, compute=compute, until="evaluate")
    assert sum("text at step 13" in note for note in outcome.notes) == 2
    ((point,),) = points(store)
    assert point["metrics"]["perplexity"] < 1000


def test_a_training_that_has_not_kept_them_is_not_repeated(workshop, tasks):
    store = workshop.train("checkpoint={every_steps: 6, keep: 2}").config.store
    outcome = workshop.train(*settings({"text": tasks["text"]}), store=store, until="evaluate")
    assert outcome.stages["train"]["cached"]
    assert any("2 of the 3 checkpoints" in note for note in outcome.notes)


def test_it_needs_a_training(workshop, tasks, tmp_path):
    model = tiny_model(tmp_path / "model", "bert", workshop.prepared.stages["tokenizer"]["url"])
    with pytest.raises(InputError, match=r"evaluate\.every_steps: .* no `train` section"):
        execute(config_for(tmp_path, model, {"mood": tasks["mood"]}, every_steps=5))
