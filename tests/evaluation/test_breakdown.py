"""Scores by class, confusion, errors, the bootstrap, and several labels for one text."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from seqeval.metrics import classification_report
from sklearn.metrics import confusion_matrix, f1_score, precision_recall_fscore_support

from orchestrator.config.evaluate import Task
from orchestrator.errors import InputError
from orchestrator.evaluation import bootstrap
from orchestrator.evaluation.breakdown import break_down, read_breakdown
from orchestrator.evaluation.examples import Example
from orchestrator.evaluation.tasks.base import Setup
from orchestrator.report import pages
from orchestrator.steps.job import Capacity
from tests.evaluation.helpers import Evaluation, config_for, dataset, evaluate, tiny_model
from tests.support.jobs import InProcess

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
LABEL, SHARE = st.sampled_from("abc"), st.floats(0, 1)
SETS, NUMBER = st.lists(LABEL, unique=True), st.integers(0, 5).map(float)
ANSWER = st.sampled_from(["the red hen", "red", "a fox", ""])


def task_of(kind, **keys):
    return Task.choose(kind, {"test": "x"} | keys)


def scored(gold, predicted, texts=("x",), options=(), **more):
    line = st.fixed_dictionaries({"prediction": predicted, "probability": SHARE} | more)
    return st.tuples(gold.map(lambda label: Example(list(texts), label, list(options))), line)


SENTENCE = st.lists(st.sampled_from(TAGS), min_size=4, max_size=4)
TAGGED = scored(SENTENCE, SENTENCE, "abcd", probabilities=st.lists(SHARE, min_size=4, max_size=4))
CASES = {
    "classes": (task_of("classification"), Setup(), scored(LABEL, LABEL)),
    "positive": (task_of("classification"), Setup(positive="a"), scored(LABEL, LABEL)),
    "negative": (task_of("relation", negative="a"), Setup(), scored(LABEL, LABEL)),
    "sets": (
        task_of("classification"),
        Setup(many_labels=True),
        scored(SETS, SETS, probabilities=st.fixed_dictionaries(dict.fromkeys("abc", SHARE))),
    ),
    "numbers": (task_of("regression"), Setup(), scored(NUMBER, NUMBER)),
    "choices": (task_of("multiple_choice"), Setup(), scored(st.integers(0, 2), st.integers(0, 2), options="xxy")),
    "entities": (task_of("tagging"), Setup(labels=TAGS), TAGGED),
    "answers": (task_of("question_answering"), Setup(), scored(st.lists(ANSWER, max_size=2), ANSWER)),
}


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=15)
@given(data=st.data())
def test_a_resample_scores_as_its_examples_do(case, data):
    task, setup, pair = CASES[case]
    pairs = data.draw(st.lists(pair, min_size=2, max_size=12))
    draw = data.draw(st.lists(st.integers(0, len(pairs) - 1), min_size=len(pairs), max_size=len(pairs)))
    resamplers = task.resamplers(*zip(*pairs, strict=True), setup)
    found = {name: own[0] for resampler in resamplers for name, own in resampler(np.array([draw])).items()}
    expected = task.measure(*zip(*(pairs[at] for at in draw), strict=True), setup)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_the_interval_is_that_of_scipys_paired_bootstrap():
    random = np.random.default_rng(0)
    theirs = random.random(400) < 0.7
    ours = theirs | (random.random(400) < 0.1)
    sides = [bootstrap.resampled([bootstrap.means({"a": side})], 400, {"a": side.mean()}) for side in (ours, theirs)]
    expected = stats.bootstrap((ours * 1.0 - theirs,), np.mean, method="percentile", random_state=0).confidence_interval
    low, high = bootstrap.interval(*([side["a"]] for side in sides))
    assert (low, high) == pytest.approx(expected, abs=0.003) and low > 0


def test_a_metric_that_a_subclass_has_redefined_gets_no_interval():
    assert not bootstrap.resampled([bootstrap.means({"accuracy": [1, 0]})], 2, {"accuracy": 0.9})


def broken_down(case, pairs):
    task, setup, _ = CASES[case]
    return break_down([example for example, _ in pairs], [task.decisions(*pair, setup) for pair in pairs], True)


@given(st.lists(CASES["classes"][2], min_size=1, max_size=30))
@settings(max_examples=20)
@pytest.mark.filterwarnings("ignore:A single label")
def test_classes_and_their_confusion_are_scikit_learns(pairs):
    found = broken_down("classes", pairs)
    gold, predicted = [example.label for example, _ in pairs], [line["prediction"] for _, line in pairs]
    names = [one["class"] for one in found["classes"]]
    expected = precision_recall_fscore_support(gold, predicted, labels=names, zero_division=0)
    for key, column in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [one[key] for one in found["classes"]] == pytest.approx(column)
    if gold != predicted:
        assert pages.confusion_matrix(found)["rows"] == confusion_matrix(gold, predicted, labels=names).tolist()
    wrong = sorted(
        (line["probability"] for example, line in pairs if example.label != line["prediction"]), reverse=True
    )
    assert [error["confidence"] for error in found["errors"]] == wrong[:10]


@given(st.lists(TAGGED, min_size=3, max_size=10))
@settings(max_examples=20)
def test_entity_types_are_seqevals(pairs):
    found = {one["class"]: one for one in broken_down("entities", pairs)["classes"]}
    gold, predicted = [example.label for example, _ in pairs], [line["prediction"] for _, line in pairs]
    expected = classification_report(gold, predicted, output_dict=True, zero_division=0) if found else {}
    assert found.keys() == {name for name in expected if "avg" not in name}
    for name, one in found.items():
        assert [one[key] for key in ("precision", "recall", "f1", "support")] == pytest.approx(
            [*expected[name].values()]
        )


TOPICS = [("rain", ["weather"]), ("goal", ["sport"]), ("rain goal", ["weather", "sport"]), ("the", [])]


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ('text,label\nrain,weather\ngoal,sport\nrain goal,"weather, sport"\nthe,\n', {"label_separator": ","}),
        ("text;labels\n" + "".join(f"{text};{names}\n" for text, names in TOPICS), {"label_separator": ","}),
        (
            "text,weather,sport\nrain,1,0\ngoal,0.0,TRUE\nrain goal,1,1\nthe,0,0\n",
            {"label_columns": ["weather", "sport"]},
        ),
    ],
)
def test_several_labels_in_a_table(tmp_path, content, keys):
    (tmp_path / "topics.csv").write_text(content)
    read = dataset("classification", test=tmp_path / "topics.csv", **keys).tests[""]
    assert [(*example.texts, example.label) for example in read] == TOPICS


def test_a_column_of_labels_holds_only_ones_and_zeros(tmp_path):
    (tmp_path / "topics.csv").write_text("text,sport\ngoal,1\nrain,-1\n")
    with pytest.raises(InputError, match="line 3: 'sport' should be 1 or 0, not '-1'"):
        dataset("classification", test=tmp_path / "topics.csv", label_columns="sport")


def test_the_keys_for_several_labels_enter_the_fingerprint_only_when_set():
    plain, parted = (task_of("classification", **keys).identity("") for keys in ({}, {"label_separator": ","}))
    assert parted.keys() - plain.keys() == {"label_separator"} and "label_columns" not in plain


@pytest.mark.slow
def test_several_labels_are_learnt_and_compared_with_a_baseline(workshop, tmp_path):
    tiny_model(tmp_path / "model", "bert", workshop.prepared.stages["tokenizer"]["url"], hidden_size=64)
    rows = [{"text": text, "labels": names} for text, names in TOPICS * 4]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"text": "rain", "labels": ["sport"]}])))
    task = {"kind": "classification", "train": "train.jsonl", "test": "test.jsonl", "dev_share": 0}
    tasks = {"topics": task | {"epochs": 80, "learning_rate": 4e-3, "precision": "fp32"}}
    done = evaluate(tmp_path, "./model", tasks, baseline="./model")
    lines = done.predictions("topics")
    assert [sorted(line["prediction"]) for line in lines[:4]] == [sorted(names) for _, names in TOPICS]
    sides = [
        [[name in line[key] for name in ("sport", "weather")] for line in lines] for key in ("label", "prediction")
    ]
    assert done.scores["topics"]["macro_f1"] == pytest.approx(f1_score(*sides, average="macro"))
    assert done.details["model"]["average"] == pytest.approx(f1_score(*sides, average="micro"))
    errors = read_breakdown(done.result)["topics"]["errors"]
    assert {(one["line"], one["gold"], one["predicted"]) for one in errors} == {
        (17, "sport", None),
        (17, None, "weather"),
    }
    # Two models with the same errors differ on no resample, which holds only if the resamples are paired.
    assert done.details["difference"]["tasks"]["topics"]["intervals"]["f1"] == [0, 0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that has no GPU")
def test_a_gpu_that_torch_cannot_use_is_an_error(workshop, tmp_path):
    class WithGpus(InProcess):
        def capacity(self):
            return Capacity(1, gpus=True)

    tiny_model(tmp_path / "model", "gpt2", workshop.prepared.stages["tokenizer"]["url"], "AutoModelForCausalLM")
    (tmp_path / "story.txt").write_text("The river rises.")
    with pytest.raises(InputError, match=r"was given a GPU, which torch .* cannot use"):
        Evaluation(config_for(tmp_path, "./model", {"story": {"kind": "perplexity", "test": "story.txt"}}), WithGpus())
