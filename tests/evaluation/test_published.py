"""Published models score what they do in plain transformers. A benchmark has the whole files."""

import gzip
import json
import math

import pytest
import torch
import transformers

from orchestrator.evaluation.tasks.zero_shot import first_sentences
from tests.evaluation import plain
from tests.evaluation.helpers import evaluate, task_file
from tests.support.hub import hub_model

pytestmark = pytest.mark.slow


def test_sentiment_is_that_of_plain_transformers(tmp_path):
    model, path = hub_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english"), task_file("sst2/dev.tsv.gz")
    done = evaluate(tmp_path, model, {"sst": {"kind": "classification", "test": path, "limit": 16}})
    with gzip.open(path, "rt") as stream:
        texts, labels = zip(*(line.rstrip().split("\t") for line in list(stream)[1:17]), strict=True)
    theirs = transformers.pipeline("text-classification", model)(list(texts), batch_size=16)
    assert [line["probability"] for line in done.predictions("sst")] == pytest.approx(
        [one["score"] for one in theirs], abs=1e-4
    )
    right = sum((one["label"] == "POSITIVE") == (label == "1") for one, label in zip(theirs, labels, strict=True))
    assert done.scores["sst"]["accuracy"] == right / 16 > 0.8
    assert done.predictions("sst")[0] | {"probability": 1} == {
        "line": 2,
        "label": "POSITIVE",
        "prediction": "POSITIVE",
        "probability": 1,
    }


def test_entities_are_those_of_plain_transformers(tmp_path):
    model, path = hub_model("dslim/bert-base-NER"), task_file("conll2002-nl/ned.testa.gz")
    done = evaluate(tmp_path, model, {"ner": {"kind": "tagging", "test": path, "limit": 6}})
    f1, tags = plain.entity_f1(model, path, 6)
    assert [line["prediction"] for line in done.predictions("ner")] == tags
    assert 0 < f1 == pytest.approx(done.scores["ner"]["f1"])


def test_answers_in_sliding_windows_are_those_of_plain_transformers(tmp_path):
    model, path = (
        hub_model("distilbert/distilbert-base-cased-distilled-squad"),
        task_file("squad1/dev-xquad.en.json.gz"),
    )
    keys = {"limit": 2, "max_length": 128, "stride": 32}
    done = evaluate(tmp_path, model, {"squad": {"kind": "question_answering", "test": path, **keys}})
    scores, answers = plain.squad_scores(model, path, **keys)
    assert [line["prediction"] for line in done.predictions("squad")] == answers
    assert done.scores["squad"] == pytest.approx(scores)
    assert scores["f1"] > 0


REVIEWS = ("a wonderful , moving film", "dull", "the worst two hours of my whole life")


@pytest.fixture(scope="module")
def reference():
    name = hub_model("distilbert/distilgpt2")
    return transformers.AutoModelForCausalLM.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    (folder / "reviews.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t1\n" for text in REVIEWS))
    reviews = {"kind": "prompt", "test": folder / "reviews.tsv", "template": "Review: {text}\nIt was "}
    tasks = {
        "lambada": {"kind": "last_word", "test": task_file("lambada/lambada_test.jsonl.gz"), "limit": 6},
        "ranked": reviews | {"choices": {0: "really terrible", 1: "great"}, "normalize": "none"},
        "written": reviews | {"max_new_tokens": 8, "sentences": 1},
    }
    return evaluate(folder, hub_model("distilbert/distilgpt2"), tasks)


@torch.no_grad()
def weigh(reference, context, answer):
    model, tokenizer = reference
    before, after = tokenizer(context).input_ids, tokenizer(answer).input_ids
    scores = model(torch.tensor([before + after])).logits[0, len(before) - 1 : -1].log_softmax(-1)
    return scores[range(len(after)), after].sum().item(), scores.argmax(-1).tolist() == after


def test_last_words(done, reference):
    with gzip.open(task_file("lambada/lambada_test.jsonl.gz")) as stream:
        texts = [json.loads(next(stream))["text"].rpartition(" ") for _ in range(6)]
    weights, right = zip(*(weigh(reference, context, f" {word}") for context, _, word in texts), strict=True)
    assert [line["right"] for line in done.predictions("lambada")] == list(right)
    assert done.scores["lambada"]["word_perplexity"] == pytest.approx(math.exp(-sum(weights) / 6), rel=1e-3)


def test_options_are_ranked_by_likelihood(done, reference):
    for text, line in zip(REVIEWS, done.predictions("ranked"), strict=True):
        prompt = f"Review: {text}\nIt was"
        scores = [weigh(reference, prompt, answer)[0] for answer in (" really terrible", " great")]
        assert line["scores"] == pytest.approx(scores, abs=1e-3)
        assert line["prediction"] == str(scores.index(max(scores)))


def test_a_padded_batch_writes_what_each_prompt_does_alone(done, reference):
    model, tokenizer = reference
    for text, line in zip(REVIEWS, done.predictions("written"), strict=True):
        prompt = tokenizer(f"Review: {text}\nIt was", return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt.input_ids.shape[1] :]
        assert line["prediction"] == first_sentences(tokenizer.decode(written).strip().partition("\n")[0], 1) != ""
