"""`predict --input`, `search` and `checkpoints pull --task`, for every kind of task."""

import io
import itertools
import json
import re
import signal
import sys
from contextlib import chdir, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import InputError, StoppedError
from orchestrator.evaluation import search
from orchestrator.evaluation.examples import Example
from orchestrator.evaluation.models import open_device
from orchestrator.evaluation.stored import Models
from orchestrator.pipeline.predicting import Predicting
from orchestrator.steps.job import Progress
from tests.evaluation import sentence_peer
from tests.evaluation.helpers import evaluate, tiny_model
from tests.evaluation.test_steps import TASKS, desk, on  # noqa: F401
from tests.support.cli import status_of
from tests.support.command import Started, orchestrator
from tests.support.jobs import InProcess

pytestmark = pytest.mark.slow

SHORT = {"max_length": 24}
OWN_TASKS = TASKS | {
    "reviews": on("classification", "reviews.tsv", **SHORT),
    "tags": TASKS["tags"] | SHORT,
    "questions": TASKS["questions"] | SHORT,
    "last": {"kind": "last_word", "test": "story.txt"},
    "find": on("retrieval", "pairs.csv", dimensions=[8], query_prompt="ask: ", **SHORT),
    "alike": on("similarity", "similar.tsv"),
}


@pytest.fixture(scope="module")
def done(desk, tmp_path_factory):  # noqa: F811
    (desk / "pairs.csv").write_text("query,document\n" + "".join(f"who is {n}?,Ada is {n}.\n" for n in range(20)))
    return evaluate(desk, "./ours", OWN_TASKS, store=tmp_path_factory.mktemp("store"))


@pytest.fixture
def command(done, tmp_path, capfd):
    def printed(name, *words):
        capfd.readouterr()
        with chdir(tmp_path):
            assert status_of([*name.split(), done.config.run_url, *words]) == 0
        return capfd.readouterr().out

    return printed


def write_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def lines_in(text):
    return [json.loads(line) for line in text.split("\n") if line]


@pytest.mark.parametrize(
    ("task", "file"),
    [
        ("reviews", "reviews.tsv"),
        ("similar", "similar.tsv"),
        ("alike", "similar.tsv"),
        ("questions", "questions.jsonl"),
        ("choices", "choices.jsonl"),
        ("relations", "relations.tsv"),
        ("story", "story.txt"),
        ("last", "story.txt"),
        ("shots", "dutch.tsv"),
    ],
)
def test_a_test_set_as_input_gets_the_predictions_that_were_scored(done, desk, command, task, file):  # noqa: F811
    found, scored = lines_in(command("predict", "--input", desk / file, "--task", task)), done.predictions(task)
    assert len(found) >= len(scored)
    for line, expected in zip(found, scored, strict=False):
        assert all(line[key] == pytest.approx(expected[key], abs=5e-3) for key in expected.keys() - {"line", "label"})


def test_ids_fields_and_order_are_kept_and_nothing_goes_missing_unsaid(done, command, tmp_path):
    rows = [{"key": n, "body": f"Ada met Rome {n}" if n else "", "source": f"s{n}"} for n in range(6000)]
    write_lines(tmp_path / "notes.jsonl", [*rows[:-1], rows[-1] | {"body": "\u200b"}])
    source = ["--input", "{path: notes.jsonl, id_field: key}", "--field", "body", "--keep", "source", "--task", "tags"]
    summary = json.loads(command("predict", *source, "--output", "out/tags.parquet", "--json"))
    assert (summary["documents"], summary["skipped"]) == (5999, {"empty": 1})
    file = pq.ParquetFile(tmp_path / "out/tags.parquet")
    lines = file.read().to_pylist()
    assert file.num_row_groups > 2
    assert [(line["id"], line["source"]) for line in lines] == [(str(row["key"]), row["source"]) for row in rows[1:]]
    first = lines[0]["entities"][0]
    assert first.pop("probability") > 0.5 and first == {"text": "Ada", "type": "PER", "start": 0, "end": 3}
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["tags.parquet"]
    assert not list(Path(done.config.run_url).glob("predicting/*"))


def test_standard_input_has_a_document_on_each_line_and_one_question_serves_all(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Ada 0.\r\nAda 2.\r\n")))
    found = lines_in(command("predict", "Who 0?", "--input", "-", "--task", "questions"))
    assert [line["text"] for line in found] == ["Ada 0.", "Ada 2."]
    assert found[0]["no_answer_odds"] == pytest.approx(
        json.loads(command("predict", "Who 0?", "Ada 0.", "--task", "questions", "--json"))["no_answer_odds"], abs=5e-3
    )


def test_a_document_that_lacks_something_gets_an_error_and_the_others_their_predictions(command, tmp_path):
    rows = [{"text": "Ada met Bo", "head": "Ada", "tail": "Bo"}] * 4000 + [{"text": "Ada", "head": "Cy", "tail": "Ada"}]
    write_lines(tmp_path / "rows.jsonl", rows)
    printed = command("predict", "--input", "rows.jsonl", "--output", "out.parquet", "--task", "relations")
    *good, bad = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert "1 with an `error`" in printed and all(line["prediction"] and not line["error"] for line in good)
    assert bad["prediction"] is None and bad["error"].startswith("'Cy' is in the text 0 times")


@pytest.fixture(scope="module")
def opened(done):
    return {
        task: Models(done.config.run_url).model(task).open(open_device()) for task in ("tags", "questions", "reviews")
    }


PIECES = st.sampled_from(
    ["Ada", "Rome", "met", " ", " ", "\r\n", "😀", "é", "e\u0301", "北京", "\u200b", "[SEP]", "-", "ﬁ"]
)


@given(text=st.lists(PIECES, max_size=120).map("".join))
def test_every_offset_cuts_out_its_text(opened, text):
    tagger, reader = opened["tags"], opened["questions"]
    example = tagger.task.typed_example([text])
    (prediction,) = tagger.predict_whole([example])
    entities = tagger.task.output(example, prediction, tagger.setup)["entities"]
    assert all(text[one["start"] : one["end"]] == one["text"] == one["text"].strip() != "" for one in entities)
    assert all(before["end"] <= after["start"] for before, after in itertools.pairwise(entities))
    reader.setup.threshold = None
    (answer,) = reader.predict_whole([Example(["Who?", text])])
    assert text[answer["start"] : answer["end"]] == answer["prediction"] and 0 <= answer["probability"] <= 1


def test_the_end_of_a_long_document_counts(opened):
    tagger, judge = opened["tags"], opened["reviews"]
    example = tagger.task.typed_example(["It ran " * 500 + "Ada"])
    (prediction,) = tagger.predict_whole([example])
    assert len(prediction["prediction"]) == 1001
    long = [Example(["a film " * 20 + ending * 20]) for ending in ("fine ", "dull ")]
    (one, other), (first, second) = judge.predict(long), judge.predict_whole(long)
    assert one == other and one["cut"] and first != second and "cut" not in first


def test_a_stopped_job_goes_on_where_it_was(done, tmp_path):
    class Dying(InProcess):
        def map_on_devices(self, function, tasks, workers=None):
            for found in self.map(function, tasks):
                yield found
                raise StoppedError("stopped")

    source = {
        "path": str(write_lines(tmp_path / "in.jsonl", [{"id": n, "text": "a fine film " * 20} for n in range(400)]))
    }
    work = Predicting(
        Models(done.config.run_url).model("tags"), done.config.run_url, source, str(tmp_path / "out.jsonl")
    )
    with pytest.raises(StoppedError):
        work.execute(Progress(), lambda: nullcontext(Dying()))
    (part,) = Path(done.config.run_url).glob("predicting/*/predictions/*/parts/*")
    assert not (tmp_path / "out.jsonl").exists()
    (tmp_path / "kept").hardlink_to(part)
    with pytest.raises(InputError, match="no file matches"):
        replace(work, source={"path": str(tmp_path / "mistyped.jsonl")}).execute(Progress(), nullcontext)

    class Watching(Progress):
        def update(self, done, detail=""):
            assert part.samefile(tmp_path / "kept")

    work.execute(Watching(), lambda: nullcontext(InProcess()))
    assert [line["id"] for line in lines_in((tmp_path / "out.jsonl").read_text())] == list(map(str, range(400)))


def test_two_jobs_in_pipes_keep_to_their_own_documents(done, monkeypatch, capfd):
    def predict(text, cluster):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        run = done.config.run_url
        Predicting(Models(run).model("tags"), run, {"path": "-"}, "-").execute(Progress(), cluster)

    def start_slowly():
        predict("the second text", lambda: nullcontext(InProcess()))
        return nullcontext(InProcess())

    predict("the first text", start_slowly)
    assert [line["text"] for line in lines_in(capfd.readouterr().out)] == ["the second text", "the first text"]


@pytest.mark.cluster
@pytest.mark.ray
def test_a_kill_loses_and_doubles_no_row(done, tmp_path):
    write_lines(tmp_path / "in.jsonl", [{"id": n, "text": f"Ada met Rome {n}. " * 3} for n in range(8000)])
    words = ["predict", done.config.run_url, "--input", "in.jsonl", "--task", "tags"]
    with Started(*words, cwd=tmp_path) as started:
        started.wait_until(lambda: len(list(Path(done.config.run_url).glob("predicting/*/predictions/*/parts/0*"))) > 2)
        started.process.send_signal(signal.SIGKILL)
    assert not started.stdout
    resumed = orchestrator(*words, cwd=tmp_path)
    assert [line["id"] for line in lines_in(resumed.stdout)] == list(map(str, range(8000))), resumed.stderr
    assert not resumed.left_behind


@pytest.mark.parametrize("file", ["vectors.jsonl", "vectors.parquet"])
def test_a_search_finds_the_passages_that_sentence_transformers_would(command, tmp_path, file):
    texts = {"short": "Ada is 3.", "long": " ".join(f"Number {n} is a value." for n in range(30)), "other": "Rome"}
    write_lines(tmp_path / "documents.jsonl", [{"id": name, "text": text} for name, text in texts.items()])
    command("predict", "--input", "documents.jsonl", "--output", file, "--task", "find", "--dimensions", "8")
    hits = json.loads(command("search", file, "who is 3?", "--json"))
    assert sorted(hit["id"] for hit in hits) == sorted(texts)
    assert all(texts[hit["id"]][hit["start"] : hit["end"]] == hit["text"] and len(hit["text"]) < 120 for hit in hits)

    command("checkpoints pull", "model", "--task", "find")
    theirs, options = sentence_peer.load(tmp_path / "model"), {"truncate_dim": 8, "normalize_embeddings": True}
    documents = theirs.encode_document([hit["text"] for hit in hits], **options)
    expected = documents @ theirs.encode_query("who is 3?", **options)
    assert [hit["score"] for hit in hits] == pytest.approx(sorted(expected, reverse=True), abs=2e-3)
    typed = json.loads(command("predict", "who is 3?", "--task", "find", "--queries", "--json"))
    np.testing.assert_allclose(typed["embedding"], theirs.encode_query("who is 3?"), atol=2e-3)


@pytest.mark.parametrize("vector", [[1, float("nan")], [1, None], [1, 2, 3]])
def test_a_search_refuses_a_vector_that_it_cannot_rank(tmp_path, vector):
    rows = [{"text": "a", "embedding": values, "passages": []} for values in ([0, 1], vector)]
    with pytest.raises(InputError, match="document 2: its vector should be 2 finite numbers"):
        list(search._documents(str(write_lines(tmp_path / "vectors.jsonl", rows))))


def run_the_card(folder):
    card = ModelCard.load(folder / "README.md")
    (code,) = re.findall(r"```python\n(.*?)```", card.text, re.DOTALL)
    exec(code.replace("path/to/this/folder", str(folder)), names := {})
    return card, names["result"]


@pytest.mark.parametrize("task", [name for name, task in OWN_TASKS.items() if "epochs" in task])
def test_a_pulled_model_has_its_scores_and_an_example_that_runs(done, command, tmp_path, task):
    command("checkpoints pull", "model", "--task", task)
    card, result = run_the_card(tmp_path / "model")
    assert {one.metric_type: one.metric_value for one in card.data.eval_results} == done.scores[task]
    assert result is not None and f"fine-tuned for {task}" in card.text
    assert str(tmp_path.parents[1]) not in str(card)


def test_the_cards_of_decoders_and_encoder_decoders_run_too(desk, workshop, tmp_path):  # noqa: F811
    sizes = {"d_kv": 8, "d_ff": 16, "decoder_start_token_id": 0}
    tiny_model(desk / "writer", "t5", workshop.prepared.stages["tokenizer"]["url"], "AutoModelForSeq2SeqLM", **sizes)
    for model, expected in {"theirs": ("in France.", "on Monday."), "writer": None}.items():
        scored = evaluate(desk, f"./{model}", {"choices": TASKS["choices"]}, store=tmp_path)
        result = run_the_card(Path(scored.fine_tuned("choices")))[1]
        assert result in expected if expected else isinstance(result, str)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("predict notes.jsonl --task tags", "notes.jsonl is the name of a file.*--input notes.jsonl"),
        ("predict --task tags", "--input is missing"),
        ("predict --input in.jsonl", r"choose a model with --task \(reviews,"),
        ("predict --input none.jsonl --task tags", "no file matches .*none.jsonl"),
        ("predict --input in.jsonl --output in.jsonl --task tags", "is one of the input's files"),
        ("predict --input in.jsonl --output out.csv --task tags", "should end in .jsonl or .parquet"),
        ("predict --input in.jsonl --output in.jsonl/out.jsonl --task tags", "--output: .* cannot be written"),
        ("predict --input in.jsonl --task reviews", "line 1: there is no field 'text'; the fields are: body. --field"),
        ("predict --input in.jsonl --task similar --field body", "reads sentence1, sentence2"),
        ("predict --input in.jsonl --task similar --field body --field other", "has the field 'other'"),
        ("predict --input {path:_in.jsonl,_splitt:_line} --task tags", "--input: splitt: .*did you mean 'split'"),
        ("predict --input in.jsonl --task tags --dimensions 4", "for a model that makes vectors"),
        ("predict --input in.jsonl --task find --field body --dimensions 99", "16 dimensions, so they cannot be cut"),
        ("search in.jsonl who", "holds no vectors"),
        ("search foreign.jsonl who", "was made with another model"),
        ("search in.jsonl who --task tags", "no task of kind `retrieval`"),
        ("checkpoints_pull model --task story", "nothing was fine-tuned"),
        ("checkpoints_pull . --task tags", "already holds foreign.jsonl"),
    ],
)
def test_mistakes(done, command, tmp_path, words, message):
    write_lines(tmp_path / "in.jsonl", [{"body": "Ada"}])
    write_lines(tmp_path / "foreign.jsonl", [{"id": "a", "text": "Ada", "embedding": [0.25] * 16, "passages": []}])
    with pytest.raises(InputError, match=message):
        command(*(word.replace("_", " ") for word in words.split()))
    assert not list(Path(done.config.run_url).glob("predicting/*"))
