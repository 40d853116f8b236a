"""Stores as earlier releases wrote them. Never rewrite one: add the next version beside it."""

import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.corpus.sources import listing
from orchestrator.pipeline.planning import make_plan
from orchestrator.steps.step import Result, StoredRun
from orchestrator.training.metrics import read_metrics
from tests.support.cli import status_of
from tests.support.jobs import InProcess
from tests.support.training import execute

# Each store holds a run of two ranks at ZeRO 2 that was killed in step 3. These are the unbroken run's losses.
LOSSES = {"version-1": [5.711391, 5.647473, 5.513292, 5.438675]}


@pytest.mark.parametrize("version", LOSSES)
def test_an_old_store_opens_whole_and_its_run_resumes(tmp_path, version):
    project = shutil.copytree(Path(__file__).parent / version, tmp_path / version)
    results = [Result.open(str(manifest.parent)) for manifest in project.glob("store/*/*/manifest.json")]
    assert {result.manifest["kind"] for result in results} == {"extract", "corpus", "tokenizer", "tokens"}
    assert all(len(file.read()) == file.size for result in results for file in result.files.values())

    outcome = execute(orchestrator.load(project / "config.yaml"))
    assert [name for name, stage in outcome.stages.items() if not stage["cached"]] == ["train", "export", "report"]
    assert outcome.stages["train"]["resumed_from"] == 2
    assert outcome.column("loss") == pytest.approx(LOSSES[version], rel=1e-4)


@pytest.fixture
def defaults(tmp_path):
    """A finished and an unfinished run of a release that filtered all text as web pages, and read READMEs."""
    return shutil.copytree(Path(__file__).parent / "version-1-defaults", tmp_path / "project")


def test_a_finished_run_is_not_built_again_though_defaults_and_versions_have_changed(defaults, capfd):
    for _ in ("with the old lock", "with the new one"):
        outcome = execute(orchestrator.load(defaults / "finished.yaml"), compute="no cluster")
        assert [stage["cached"] for stage in outcome.stages.values()] == [True] * 7
        assert any("an earlier release" in note and "--restart" in note for note in outcome.notes)
    run = outcome.config.run_url
    assert status_of(["run", defaults / "finished.yaml", f"store={defaults}/store", "--repair"]) == 0
    assert status_of(["report", run]) == 0
    assert "/project" not in Path(run, "model-card.md").read_text()
    capfd.readouterr()
    assert status_of(["predict", run, "the miller sold the ladder", "--task", "article"]) == 0
    assert capfd.readouterr().out.split()[0] in ("True", "False")


def test_an_unfinished_run_resumes_with_the_losses_that_it_would_have_had(defaults):
    config = orchestrator.load(defaults / "unfinished.yaml")
    outcome = execute(config)
    assert outcome.stages["train"]["resumed_from"] == 2
    assert outcome.column("loss") == pytest.approx([5.775939, 5.783433, 5.791486, 5.760741], rel=1e-5)
    assert make_plan(config).missing == []


@pytest.mark.parametrize(
    ("change", "first_built"),
    [
        ("evaluate.tasks.article.epochs=1", "evaluate.model.article.0"),
        ("evaluate.seeds=2", "evaluate.model.article.0"),  # Or two releases' metrics would share a mean.
        ("corpus.filters=[gopher]", "extract-0"),
        ("train.steps=3", "extract-0"),
        ("name=new", "extract-0"),
    ],
)
def test_a_new_training_starts_from_todays_corpus_and_a_new_task_from_the_old_model(defaults, change, first_built):
    assert make_plan(orchestrator.load(defaults / "finished.yaml", [change])).missing[0].step.name == first_built


def test_an_unfinished_run_over_many_files_keeps_to_its_lock(defaults, monkeypatch):
    monkeypatch.setattr(listing, "MANY_FILES", 5)
    assert len(list((defaults / "text").iterdir())) > 5
    lock = defaults / "store/runs/unfinished/lock.json"
    lock.write_text(lock.read_text().replace('"/project/', f'"{defaults}/'))  # As if it had been begun here.
    shutil.rmtree(defaults / "text")
    assert make_plan(orchestrator.load(defaults / "unfinished.yaml")).missing[0].step.name == "train"


def test_an_old_corpus_is_not_kept_once_its_text_has_changed_or_with_restart(defaults):
    config = orchestrator.load(defaults / "finished.yaml")
    assert make_plan(config, restart=True).missing[0].step.name == "extract-0"
    (defaults / "text/0.txt").unlink()
    assert make_plan(config).missing[0].step.name == "extract-0"


def test_an_unfinished_run_keeps_the_micro_batch_and_the_spikes_that_it_would_have_had(defaults):
    seen = []
    compute = InProcess(wrap=lambda work: seen.append(work.config.train) or work)
    execute(orchestrator.load(defaults / "unfinished.yaml"), until="train", compute=compute)
    assert [(train.micro_batch_size, train.max_rollbacks) for train in seen] == [(32, 0)]


def test_a_branch_of_an_old_checkpoint_warms_from_its_rate(defaults):
    branch = ["name=branch", "train={steps: 22, learning_rate: 0.01, continue_from: {run: finished}}"]
    old = StoredRun.open(f"{defaults}/store/runs/finished")
    reused = [f"{stage}.from={old.url_of(stage)}" for stage in ("corpus", "tokenizer")]
    outcome = execute(orchestrator.load(defaults / "finished.yaml", [*branch, *reused, "train.log_every=1"]), "train")
    first, second = outcome.column("learning_rate")[:2]
    assert 2 * first - second == pytest.approx(read_metrics(old.training)[-1]["learning_rate"])
