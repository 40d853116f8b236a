"""The recipes with an objective of their own resume on two ranks, and go on to an export and a score."""

import gzip

import pytest

import orchestrator
from orchestrator.checkpoints.catalog import checkpoint_folder
from orchestrator.checkpoints.reading import WEIGHTS, Checkpoint
from tests.recipes.helpers import SHRUNK, sources
from tests.support.resuming import resumes_as_unbroken
from tests.support.shared import shared_data
from tests.support.training import execute

QUICK = (*SHRUNK, "train={steps: 6, micro_batch_size: 3, workers: 2, precision: fp32, log_every: 1, max_restarts: 0}")
PARTITIONED = "train={zero_stage: 3, deepspeed: {zero_optimization: {stage3_param_persistence_threshold: 0}}}"
HOW = {
    "electra": [PARTITIONED],
    "distilbert": [PARTITIONED],
    "tinybert": [PARTITIONED],
    "t5": [PARTITIONED, "train={optimizer: adamw, learning_rate: 1e-3}"],
    "xlnet": [PARTITIONED],
    "reformer": [],
    "elmo": [PARTITIONED, "evaluate.tasks.sst.frozen=true"],
}


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    folder = tmp_path_factory.mktemp("beyond")
    with gzip.open(shared_data("tasks/sst2/dev.tsv.gz")) as stream:
        (folder / "sst.tsv").write_bytes(b"".join(stream.readlines()[:65]))
    task = f"{{kind: classification, train: {folder}/sst.tsv, test: {folder}/sst.tsv, text: sentence, epochs: 1}}"
    return [*QUICK, sources(folder, "en-news-abc"), f"store={folder}/store"], f"evaluate.tasks.sst={task}"


@pytest.fixture(scope="module")
def teacher(common):
    return execute(orchestrator.load("bert", [*common[0], "train.workers=1"]), until="export").config.run_url


@pytest.mark.parametrize("name", HOW)
def test_a_recipe_resumes_and_is_scored(name, common, request):
    taught = [f"objective.teacher={request.getfixturevalue('teacher')}"] if name in ("distilbert", "tinybert") else []
    resumed = resumes_as_unbroken(orchestrator.load(name, [*common[0], common[1], *HOW[name], *taught]), "evaluate")
    export = resumed.result("export").summary
    assert export["logit_difference"] < 1e-5
    assert 0 < resumed.result("evaluate").summary["model"]["tasks"]["sst"]["score"] <= 1

    assert orchestrator.load_model(resumed.stages["export"]["url"]).config.hidden_size == 128
    stored = Checkpoint(checkpoint_folder(resumed.training, 6)).shapes(WEIGHTS)
    beside_the_model = {key.partition(".")[0] for key in stored} - {"model"}
    assert beside_the_model == {"electra": {"generator"}, "tinybert": {"projection"}, "elmo": {"softmax"}}.get(
        name, set()
    )
