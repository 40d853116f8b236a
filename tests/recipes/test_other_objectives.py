"""The small example of each recipe with an objective of its own resumes on two ranks, to an export and a score."""

import gzip
import itertools
import math

import pytest
import transformers

import orchestrator
from orchestrator.checkpoints.catalog import checkpoint_folder
from orchestrator.checkpoints.reader import WEIGHTS, Checkpoint
from orchestrator.errors import InputError
from tests.evaluation.helpers import evaluate
from tests.recipes.helpers import sources
from tests.support.ranks import ROOT
from tests.support.resuming import resumes_as_unbroken
from tests.support.shared import shared_data
from tests.support.training import execute

pytestmark = pytest.mark.slow

QUICK = (
    "model.size=tiny",
    "train={steps: 4, batch_size: 3, sequence_length: 32, workers: 2, precision: fp32, log_every: 1, max_restarts: 0}",
)
PARTITIONED = "train={zero_stage: 3, deepspeed: {zero_optimization: {stage3_param_persistence_threshold: 0}}}"
CENTURY = "evaluate.tasks.century={train_limit: 32, limit: 16, epochs: 1}"
HOW = {
    "electra": [PARTITIONED, CENTURY],
    "distilbert": [PARTITIONED, CENTURY],
    "tinybert": [PARTITIONED, CENTURY],
    "t5": [PARTITIONED, CENTURY, "train={optimizer: adamw, learning_rate: 1e-3}"],
    "xlnet": [PARTITIONED, CENTURY],
    "reformer": ["evaluate.tasks.held_out.limit=1"],
    "elmo": [PARTITIONED, CENTURY],
    "ernie": [PARTITIONED, "knowledge.epochs=1", "evaluate.tasks.relations={train_limit: 32, limit: 64, epochs: 1}"],
    "kagnet": [PARTITIONED, "knowledge.epochs=1", "evaluate.tasks.commonsense.limit=40"],
}
BESIDE_THE_MODEL = {"electra": "generator", "tinybert": "projection", "elmo": "softmax", "ernie": "entity_head"}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder, outcomes = tmp_path_factory.mktemp("beyond"), {}
    common = [*QUICK, sources(folder, "en-news-abc"), f"store={folder}/store"]
    for name, lines in {
        "commonsenseqa/train_rand_split.jsonl": 30,
        "conceptnet/train.txt": 8000,
    }.items():
        with gzip.open(shared_data(f"tasks/{name}.gz")) as stream:
            (folder / name.partition("/")[0]).write_bytes(b"".join(itertools.islice(stream, lines)))

    def run(name):
        own = [] if name in ("distilbert", "tinybert") else ["tokenizer.vocab_size=2000"]
        if name == "kagnet":
            own += [f"objective.questions={folder}/commonsenseqa", f"knowledge.triples={folder}/conceptnet"]
        if name in ("distilbert", "tinybert"):
            teacher = execute(
                orchestrator.load("bert", [*common, "tokenizer.vocab_size=2000", "train.workers=1"]), until="export"
            )
            keys = ["objective", *["evaluate.tasks.century.distillation"] * (name == "tinybert")]
            own += [f"{key}.teacher={teacher.config.run_url}" for key in keys]
        if name not in outcomes:
            config = ROOT / f"benchmarks/knowledge/{name}.yaml" if name in ("ernie", "kagnet") else f"small-{name}"
            outcomes[name] = resumes_as_unbroken(orchestrator.load(config, [*common, *HOW[name], *own]))
        return outcomes[name]

    return run


@pytest.mark.parametrize("name", HOW)
def test_a_recipe_resumes_and_is_scored(small, name):
    resumed = small(name)
    assert resumed.result("export").summary["logit_difference"] < 1e-5
    (task,) = resumed.result("evaluate").summary["model"]["tasks"].values()
    assert all(math.isfinite(metric["mean"]) for metric in task["metrics"].values())
    assert orchestrator.load_model(resumed.stages["export"]["url"]).config.hidden_size == 128

    stored = Checkpoint(checkpoint_folder(resumed.training, 4)).shapes(WEIGHTS)
    assert {key.partition(".")[0] for key in stored} == {"model", BESIDE_THE_MODEL.get(name, "model")}


def test_kagnet_shows_the_paths_behind_an_answer(small):
    outcome = small("kagnet")
    assert outcome.result("tokens").summary["statements_with_a_path"] > 0.1
    folder = outcome.stages["export"]["url"]
    model, tokenizer = orchestrator.load_model(folder), transformers.AutoTokenizer.from_pretrained(folder)
    table, nonsense = model.explain(tokenizer, "Where would you put books?", ["table", "xqzt"], paths=50)
    assert "book -AtLocation-> table" in table["paths"]
    assert sum(table["paths"].values()) <= 1 + 1e-6
    assert nonsense["paths"] == {}
    assert table["probability"] + nonsense["probability"] == pytest.approx(1)


def test_a_task_that_the_model_cannot_serve_is_refused(small, tmp_path):
    with pytest.raises(InputError, match=r"century\.frozen: ELMo is used through a mix of its layers"):
        orchestrator.load("small-elmo", ["evaluate.tasks.century.frozen=false"])
    (tmp_path / "facts.tsv").write_text("text\thead\ttail\tlabel\na b\ta\tb\tx\nb a\tb\ta\ty\n")
    task = {"kind": "relation", "train": tmp_path / "facts.tsv", "test": tmp_path / "facts.tsv", "frozen": True}
    for name, reason in {"elmo": "no table of its tokens", "kagnet": "only the task that it was made for"}.items():
        with pytest.raises(InputError, match=reason):
            evaluate(tmp_path, small(name).stages["export"]["url"], {"facts": task})
