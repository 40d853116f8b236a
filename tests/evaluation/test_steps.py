"""The stage as a whole: what it leaves in the store, what it caches, and which models it takes."""

import json
import math
import subprocess
import sys
import threading
from pathlib import Path
from statistics import fmean

import pytest
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli.main import app
from orchestrator.cli.output import summarise
from orchestrator.errors import InputError
from orchestrator.pipeline.planning import make_plan
from orchestrator.store.folder import Folder
from tests.evaluation.helpers import Evaluation, config_for, evaluate, tiny_model
from tests.support.jobs import InProcess

REVIEWS = "sentence\tlabel\n" + "".join(
    f"a {word} film, take {take}\t{label}\n" for take in range(15) for word, label in (("fine", 1), ("dull", 0))
)
SIMILAR = "sentence1\tsentence2\tscore\n" + "".join(f"cat {'a' * size}\tdog\t{size}\n" for size in range(12))
TAGGED = "Ada B-PER\nmet O\nRome B-LOC\n\nIt O\nran O\n\n" * 4


@pytest.fixture(scope="module")
def desk(tmp_path_factory, workshop):
    """A folder with two tiny models and a few task files."""
    folder, tokenizer = tmp_path_factory.mktemp("desk"), workshop.prepared.stages["tokenizer"]["url"]
    tiny_model(folder / "ours", "bert", tokenizer, "AutoModelForMaskedLM")
    tiny_model(folder / "theirs", "llama", tokenizer, "AutoModelForCausalLM")
    questions = [{"question": f"Who {n}?", "context": f"Ada {n}.", "answers": ["Ada"] * (n % 2)} for n in range(20)]
    files = {
        "reviews.tsv": REVIEWS,
        "dutch.tsv": REVIEWS.replace("fine", "mooie"),
        "similar.tsv": SIMILAR,
        "tagged": TAGGED,
        "questions.jsonl": "\n".join(map(json.dumps, questions)),
        "choices.jsonl": json.dumps({"text": "Tea is", "options": ["hot", "blue"], "label": 0}),
        "relations.tsv": "text\thead\ttail\trelation\nAda met Bo\tAda\tBo\tmet\nAda hit Bo\tAda\tBo\thit\n",
        "story.txt": "The river rises in France.\n",
    }
    for name, content in files.items():
        (folder / name).write_text(content)
    return folder


def on(kind, file, **keys):
    return {"kind": kind, "train": file, "test": file, "epochs": 2, "precision": "fp32"} | keys


TASKS = {
    "reviews": on("classification", "reviews.tsv", test={"en": "reviews.tsv", "nl": "dutch.tsv"}, seeds=3),
    "similar": on("regression", "similar.tsv"),
    "tags": on("tagging", "tagged", epochs=30, learning_rate=1e-2, dev_share=0),
    "questions": on("question_answering", "questions.jsonl", epochs=1),
    "choices": on("multiple_choice", "choices.jsonl", epochs=1),
    "relations": on("relation", "relations.tsv", epochs=1),
    "story": {"kind": "perplexity", "test": "story.txt"},
    "shots": {"kind": "prompt", "train": "reviews.tsv", "test": "dutch.tsv", "shots": 2, "limit": 4}
    | {"template": "{sentence}:", "choices": {0: "bad", 1: "good"}},
}


class Counting(InProcess):
    def __init__(self):
        super().__init__()
        self.orders = []

    def call(self, function, concurrency, poll):
        self.orders.append(function.trial.title)
        return super().call(function, concurrency, poll)


@pytest.fixture(scope="module")
def done(desk):
    return evaluate(desk, "./ours", TASKS, baseline="./theirs")


def test_scores_are_means_over_seeds_and_test_sets(done):
    summaries = [trial.summary for trial in done.trials("reviews")]
    assert [summary["seed"] for summary in summaries] == [0, 1, 2]
    assert len({summary["training"]["epochs"][0]["loss"] for summary in summaries}) == 3
    for language in ("en", "nl"):
        values = [summary["tests"][language]["metrics"]["accuracy"] for summary in summaries]
        assert done.scores[f"reviews/{language}"]["accuracy"] == pytest.approx(fmean(values))
    assert done.scores["reviews"]["f1"] == pytest.approx(
        (done.scores["reviews/en"]["f1"] + done.scores["reviews/nl"]["f1"]) / 2
    )
    assert len(done.details["model"]["tasks"]["reviews"]["metrics"]["f1"]["interval"]) == 2
    assert summaries[0]["examples"] == {"train": 27, "dev": 3, "in_files": {"train": 30, "test.en": 30, "test.nl": 30}}


def test_the_average_counts_each_task_once_and_no_perplexity(done):
    scores = done.scores
    counted = [fmean(scores["similar"].values()), *(scores[task]["f1"] for task in ("tags", "questions", "relations"))]
    counted += [scores[task]["accuracy"] for task in ("reviews", "choices", "shots")]
    model, baseline, difference = (done.details[key] for key in ("model", "baseline", "difference"))
    assert model["average"] == pytest.approx(fmean(counted))
    assert difference["average"] == pytest.approx(model["average"] - baseline["average"])
    theirs = done.trials("similar", "baseline")[0].summary["tests"][""]["metrics"]["pearson"]
    assert difference["tasks"]["similar"]["metrics"]["pearson"] == pytest.approx(scores["similar"]["pearson"] - theirs)


def test_bits_per_byte_follow_from_the_perplexity(done):
    (line,), scores = done.predictions("story"), done.scores["story"]
    assert scores["bits_per_byte"] == pytest.approx(math.log2(scores["perplexity"]) * line["tokens"] / 26)
    assert scores["word_perplexity"] == pytest.approx(scores["perplexity"] ** (line["tokens"] / 5))


def test_the_threshold_for_no_answer_is_chosen_on_held_out_questions(done):
    summary = done.trials("questions")[0].summary
    assert summary["examples"]["dev"] == 2
    for line in done.predictions("questions"):
        assert (line["start"] is None) == (line["no_answer_odds"] > summary["setup"]["threshold"])


def test_predictions_give_the_scores(done):
    lines = done.predictions("reviews", "nl")
    assert [line["line"] for line in lines] == list(range(2, 32))
    expected = done.trials("reviews")[0].summary["tests"]["nl"]["metrics"]["accuracy"]
    assert fmean(line["label"] == line["prediction"] for line in lines) == expected


def test_the_summary_shows_both_models(done):
    text = summarise(make_plan(done.config))
    assert all(
        word in text for word in ("baseline", "difference", "reviews/nl", "±", "average", done.fine_tuned("tags"))
    )


def test_only_what_is_new_is_run(done, desk):
    def orders(tasks, **options):
        compute = Counting()
        config = config_for(desk, "./ours", tasks, **options).model_copy(update={"name": "other"})
        Evaluation(config, compute)
        return sorted(compute.orders)

    assert orders(TASKS | {"new": on("classification", "dutch.tsv")}) == ["new seed 0"]
    assert orders({"renamed": TASKS["similar"] | {"micro_batch_size": 3}}, seeds=2) == ["renamed seed 1"]
    assert orders({"story": TASKS["story"]}, seeds=5) == []
    assert orders({"swapped": TASKS["reviews"] | {"test": {"en": "dutch.tsv", "nl": "reviews.tsv"}, "seeds": 1}})


@pytest.mark.slow
def test_the_same_seed_gives_the_same_model_in_another_store(done, desk, any_store):
    again = evaluate(desk, "./ours", {"similar": TASKS["similar"]}, store=any_store)
    assert again.predictions("similar") == done.predictions("similar")
    assert predict(again, "cat a", "dog")["prediction"] == pytest.approx(
        done.predictions("similar")[1]["prediction"], abs=1e-4
    )


def test_a_fine_tuned_model_is_scored_again_as_it_is(done, desk, tmp_path):
    symmetric = f"{done.config.store}/{done.details['baseline']['tasks']['similar']['fine_tuned']}"
    again = evaluate(tmp_path, symmetric, {"similar": {"kind": "regression", "test": desk / "similar.tsv"}})
    assert again.scores["similar"] == done.trials("similar", "baseline")[0].summary["tests"][""]["metrics"]
    assert predict(again, "cat a", "dog")["prediction"] == pytest.approx(
        again.predictions("similar")[1]["prediction"], abs=1e-4
    )


@pytest.mark.slow
def test_a_student_learns_from_its_teacher_and_not_from_the_labels(desk, tmp_path):
    keys = {"epochs": 25, "learning_rate": 2e-2, "batch_size": 16, "dev_share": 0}
    (desk / "flipped.tsv").write_text(REVIEWS.replace("fine", "x").replace("dull", "fine").replace("x", "dull"))
    teacher = evaluate(desk, "./ours", {"flipped": on("classification", "flipped.tsv", **keys)}, store=tmp_path)
    settings = {"layer_epochs": 3, "layer_learning_rate": 3e-3, "teacher_epochs": 0}
    tasks = {
        "misled": on(
            "classification", "reviews.tsv", distillation=settings | {"teacher": teacher.fine_tuned("flipped")}, **keys
        ),
        "taught": on("regression", "similar.tsv", distillation={"teacher": "./ours", "layer_epochs": 1, "augment": 2}),
    }
    compute = Counting()
    done = Evaluation(config_for(desk, "./ours", tasks, store=tmp_path, baseline="./ours"), compute)
    assert done.details["difference"]["tasks"]["misled"]["metrics"]["accuracy"] == -1
    losses = [line["loss"] for line in done.trials("misled")[0].summary["training"]["layer_epochs"]]
    assert losses[2] < losses[0]
    assert compute.orders.index("taught seed 0 (teacher)") < compute.orders.index("taught seed 0")
    summary = done.trials("taught")[0].summary
    assert summary["examples"]["train"] < summary["training"]["augmented_examples"] <= 3 * summary["examples"]["train"]


def test_trials_overlap_and_a_failure_keeps_the_others_work(desk, tmp_path):
    meeting = threading.Barrier(2, timeout=60)

    class Meeting(InProcess):
        def call(self, function, concurrency, poll):
            meeting.wait()
            return super().call(function, concurrency, poll)

    tasks = {"headless": {"kind": "classification", "test": "reviews.tsv"}, "similar": TASKS["similar"]}
    config = config_for(desk, "./ours", tasks, store=tmp_path)
    with pytest.raises(InputError, match=r"scored.yaml.*evaluate.tasks.headless.*give the task a `train` file"):
        Evaluation(config, Meeting())
    assert [planned.step.name for planned in make_plan(config, "evaluate").missing] == [
        "evaluate.model.headless.0",
        "evaluate",
    ]


@pytest.mark.slow
def test_our_export_and_a_kept_checkpoint_are_evaluated(workshop, desk, tmp_path):
    task = {"kind": "perplexity", "test": str(desk / "story.txt")}
    keys = ["model.architecture=gpt2", "train.steps=4", "checkpoint.every_steps=2"]
    done = Evaluation(workshop.config(*keys, f"evaluate.tasks.story={json.dumps(task)}"))
    checkpoints = [
        f"{done.outcome.training.url}/checkpoints/{name}"
        for name in (done.outcome.training / "checkpoints").subfolders()
    ]
    early, last = (evaluate(tmp_path, url, {"story": task}).scores for url in checkpoints)
    assert early != last == done.scores
    assert predict(done, "The river", "--tokens", "3")["kind"] == "continuation"


def test_a_fault_in_a_file_stops_the_run_before_any_work(workshop, desk):
    (desk / "odd.tsv").write_text(REVIEWS + "so so\t2\n")
    task = on("classification", str(desk / "reviews.tsv"), test=str(desk / "odd.tsv"))
    config = workshop.config(f"evaluate.tasks.odd={json.dumps(task)}")
    with pytest.raises(InputError, match=r"evaluate.tasks.odd.test.*odd.tsv, line 32: the label '2'"):
        Evaluation(config)
    assert not Folder(config.run_url).names()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("evaluate.tasks.a.kind=taging", "evaluate.tasks.a.kind.*did you mean 'tagging'"),
        ("evaluate.tasks.a.epoch=2", "evaluate.tasks.a.epoch.*did you mean 'epochs'"),
        ("evaluate.tasks.a.test=null", "evaluate.tasks.a.test.*is required"),
        ("evaluate.tasks.a.test={de: {paht: x}}", "evaluate.tasks.a.test.de.paht.*did you mean 'path'"),
        ("evaluate.tasks.a.test={../up: x}", "names a file"),
        ("evaluate.tasks.a/b={kind: tagging, test: x}", "names a file"),
        ("evaluate.tasks.a.shots=2", "it is for 'prompt', not 'classification'"),
        ("evaluate.tasks.a.metrics=[pearson]", "has no rate 'pearson'"),
        ("evaluate.tasks.a.encoding=rot13", "is no known encoding"),
        ("evaluate.tasks.a=null", "needs at least one task"),
        ("model=null", "needs a model"),
    ],
)
def test_mistakes_in_the_config(desk, override, message):
    config_for(desk, "./ours", {"a": {"kind": "classification", "test": "reviews.tsv"}})
    with pytest.raises(InputError, match=f"(?s){message}"):
        orchestrator.load(Path(desk, "scored.yaml"), [override])


def predict(done, *arguments, as_json=True):
    command = ["predict", done.config.run_url, *arguments, *["--json"] * as_json]
    printed = CliRunner().invoke(app, command, catch_exceptions=False).stdout
    return json.loads(printed) if as_json else printed


class TestPredict:
    def test_a_task_answers_as_its_predictions_do(self, done):
        assert predict(done, "Ada met Rome", "--task", "tags", as_json=False) == "Ada/B-PER met/O Rome/B-LOC\n"
        assert predict(done, "Ada met Rome", "--task", "tags")["entities"][1]["start"] == 8
        for task, texts in {
            "relations": ["[[Ada]] met [[Bo]]"],
            "choices": ["Tea is", "hot", "blue"],
            "questions": ["Who 0?", "Ada 0."],
        }.items():
            answer, saved = predict(done, *texts, "--task", task), done.predictions(task)[0]
            assert all(answer[key] == pytest.approx(saved[key], abs=1e-4) for key in saved.keys() - {"line", "label"})
            assert predict(done, *texts, "--task", task, as_json=False).strip()

    def test_masks_are_filled(self, done):
        guesses = predict(done, "The [MASK] rises in [MASK].")["prediction"]
        assert [len(own) for own in guesses] == [5, 5]
        assert guesses[0][0]["probability"] >= guesses[0][1]["probability"] > 0

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (["fine"], r"choose a model with --task \(reviews, similar"),
            (["fine", "--task", "review"], "did you mean 'reviews'"),
            (["fine", "--pretrained"], r"put \[MASK\] where"),
            (["Who?", "--task", "questions"], "a question and then a passage"),
            ([" "], "TEXT is empty"),
        ],
    )
    def test_mistakes(self, done, arguments, message):
        with pytest.raises(InputError, match=message):
            predict(done, *arguments)


def test_a_task_kind_from_outside_trains_scores_predicts_and_enters_the_fingerprint(desk, tmp_path):
    (desk / "stars.tsv").write_text("text\tlabel\n" + "fine\t5\ndull\t1\n" * 4)
    task = on("tests.support.plugin.task:Rating", "stars.tsv", tolerance=9, dev_share=0)
    done = evaluate(desk, "./ours", {"stars": task}, store=tmp_path)
    assert done.scores == {"stars": {"close_enough": 1}} and done.details["model"]["average"] == 1
    assert predict(done, "fine")["prediction"] == pytest.approx(done.predictions("stars")[0]["prediction"], abs=1e-4)
    assert {"a.tolerance", "a.code"} <= done.config.evaluate.tasks["stars"].identity("a").keys()
    with pytest.raises(InputError, match="line 2: a rating is from 1 to 5"):
        evaluate(desk, "./ours", {"stars": on(task["kind"], "similar.tsv")}, store=tmp_path)


def test_no_task_kind_imports_an_engine_with_the_config():
    code = "import sys; from orchestrator import registry as r; [r.find('task', k) for k in r.names('task')]"
    printed = subprocess.check_output([sys.executable, "-c", f"{code}; print(*sys.modules)"], text=True)
    assert not {"torch", "transformers", "ray", "numba"} & set(printed.split())
