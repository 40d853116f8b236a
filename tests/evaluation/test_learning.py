"""Each kind that trains learns from real data: a small published model beats the trivial answer by 10 points.

The examples are cut down or drawn from larger sets, so that each takes seconds on one core.
"""

import json
import random
import re
from collections import Counter
from statistics import fmean

import pytest

from orchestrator.evaluation import metrics
from tests.evaluation.helpers import dataset, evaluate, task_file
from tests.support.hub import hub_model

pytestmark = pytest.mark.slow

MARGIN = 0.1
TEST_EXAMPLES = 150


def commonest(predictions):
    labels = [line["label"] for line in predictions]
    labels = [tag for tags in labels for tag in tags] if isinstance(labels[0], list) else labels
    return Counter(labels).most_common(1)[0][1] / len(labels)


def examples(kind, name, **keys):
    """In random order, since some files are sorted by label or by article."""
    read = dataset(kind, test=task_file(name), **keys).tests[""]
    return random.Random(0).sample(read, len(read))


def written(folder, rows):
    """The first rows to score on, and the others to train on."""
    files = {"test": rows[:TEST_EXAMPLES], "train": rows[TEST_EXAMPLES:1000]}
    for name, part in files.items():
        (folder / name).write_text("\n".join(map(json.dumps, part)))
    return {name: folder / name for name in files}


@pytest.fixture(scope="module")
def learn(tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("learning"), hub_model("sentence-transformers/all-MiniLM-L6-v2")

    def learn(kind, **keys):
        task = {"kind": kind, "epochs": 1, "batch_size": 8, "learning_rate": 2e-4, "limit": TEST_EXAMPLES}
        done = evaluate(folder, name, {"task": task | {"precision": "fp32", "export": False} | keys})
        return done.scores["task"], done.predictions("task")

    return learn


def test_sentiment(learn):
    files = {"train": task_file("sst2/train.tsv.gz"), "test": task_file("sst2/dev.tsv.gz")}
    scores, predictions = learn("classification", train_limit=480, batch_size=16, limit=200, **files)
    assert scores["accuracy"] >= commonest(predictions) + MARGIN


def test_similarity(learn):
    files = {"train": task_file("sick/SICK_train.txt.gz"), "test": task_file("sick/SICK_trial.txt.gz")}
    scores, _ = learn("regression", train_limit=192, batch_size=16, limit=200, **files)
    assert min(scores.values()) >= 0 + MARGIN  # A constant correlates with nothing.


def test_choosing_what_conceptnet_says(learn, tmp_path):
    facts = [fact.texts for fact in examples("classification", "conceptnet/valid.txt.gz", format="triples")]
    rows = []
    for number, (head, tail) in enumerate(facts):
        options = [facts[number - 1][1], facts[number - 2][1]]
        options.insert(number % 3, tail)
        rows.append({"text": head, "options": options, "label": number % 3})
    scores, predictions = learn("multiple_choice", train_limit=240, **written(tmp_path, rows))
    assert scores["accuracy"] >= commonest(predictions) + MARGIN


def test_finding_the_answer_in_its_sentence(learn, tmp_path):
    rows = []
    for example in examples("question_answering", "squad1/train-squadshifts-new-wiki.json.gz"):
        (question, passage), (start, end) = example.texts, example.spans[0]
        before, after = passage[:start].rpartition(". ")[2], re.split(r"(?<=\.) ", passage[end:])[0]
        if len(sentence := before + example.label[0] + after) < 140:
            rows.append({"question": question, "context": sentence, "answers": example.label[:1]})
    scores, predictions = learn("question_answering", train_limit=640, **written(tmp_path, rows))
    whole_sentence = fmean(metrics.match_answer(row["answers"], row["context"])[1] for row in rows[:TEST_EXAMPLES])
    assert len(predictions) == TEST_EXAMPLES
    assert scores["f1"] >= whole_sentence + MARGIN


@pytest.mark.parametrize("keys", [{"learning_rate": 5e-4}, {"frozen": True, "learning_rate": 5e-3}], ids=str)
def test_parts_of_speech(learn, keys):
    files = {
        part: task_file(f"ud-en-ewt/en_ewt-ud-{name}.conllu.gz")
        for part, name in {"train": "dev", "test": "test"}.items()
    }
    scores, predictions = learn("tagging", train_limit=160, limit=60, **files, **keys)
    assert scores["accuracy"] >= commonest(predictions) + MARGIN


def test_relations(learn, tmp_path):
    rows = [
        {"text": one.texts[0], "head": one.spans[0], "tail": one.spans[1], "relation": one.label}
        for one in examples("relation", "fewrel/dev.json.gz")
    ]
    scores, predictions = learn("relation", train_limit=240, learning_rate=3e-4, **written(tmp_path, rows))
    assert scores["accuracy"] >= commonest(predictions) + MARGIN
