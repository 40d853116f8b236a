"""Vectors and their scores beside sentence-transformers', and the files that queries come in."""

import gzip
import itertools
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

import orchestrator
from orchestrator.config.evaluate import Task
from orchestrator.errors import InputError
from orchestrator.evaluation import metrics
from orchestrator.evaluation.corpus_pairs import pairs_in
from orchestrator.evaluation.encoding import InputBuilder, batch_of
from orchestrator.evaluation.models import open_device
from orchestrator.evaluation.stored import Models
from orchestrator.evaluation.tasks.embedding import unit
from orchestrator.training import devices
from tests.evaluation import sentence_peer
from tests.evaluation.helpers import config_for, dataset, evaluate, task_file, tiny_model
from tests.support.hub import hub_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The River rises in France.", " Shares fell", "word " * 40]


@pytest.mark.slow
def test_a_published_model_scores_as_in_sentence_transformers(tmp_path):
    squad = json.loads(gzip.decompress(Path(task_file("squad1/dev-xquad.en.json.gz")).read_bytes()))
    (tmp_path / "squad.json").write_text(json.dumps({"data": squad["data"][:5]}))
    stsb = task_file("stsb/dev.tsv.gz")
    tasks = {
        "squad": {"kind": "retrieval", "test": "squad.json"},
        "stsb": {"kind": "similarity", "test": stsb, "limit": 150},
    }
    done, theirs = evaluate(tmp_path, hub_model(MINILM), tasks), sentence_peer.load(MINILM)
    expected = sentence_peer.retrieval_scores(theirs, tmp_path / "squad.json")
    assert {name: done.scores["squad"][name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert done.scores["stsb"] == pytest.approx(sentence_peer.similarity_scores(theirs, stsb, 150), abs=1e-3)
    low, high = done.details["model"]["tasks"]["squad"]["against_bm25"]["mrr"]
    assert low < done.scores["squad"]["mrr"] - done.scores["squad"]["bm25_mrr"] < high
    assert 0.7 < done.scores["squad"]["bm25_mrr"] < 1


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("base"), "bert", hub_model("google-bert/bert-base-cased"))


def saved_by_them(base, folder, mode="cls", more=(), **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    modules = [Transformer(base, max_seq_length=20), Pooling(16, mode), *more]
    model = SentenceTransformer(modules=modules, device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return model


def opened(folder, **keys):
    task = Task.choose("retrieval", {"test": "x"} | keys)
    return task.model_class.open(str(folder), task, None, 0, open_device())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["mean", "cls", "lasttoken", "max", "weightedmean"])
def test_a_model_keeps_its_own_pooling_prompts_and_length(base, tmp_path, mode):
    prompts = {"query": "query: ", "document": "passage: "}
    saved_by_them(base, tmp_path / "theirs", mode, prompts=prompts)
    if mode == "max":  # As their earlier releases wrote it.
        (tmp_path / "theirs/sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    ours = opened(tmp_path / "theirs")
    ours.save(str(tmp_path / "ours"))
    for model in map(sentence_peer.load, (tmp_path / "theirs", tmp_path / "ours")):
        for prompt, encode in (("query_prompt", model.encode_query), ("document_prompt", model.encode_document)):
            vectors, are_cut = ours.embed(TEXTS, getattr(ours.pooling, prompt))
            np.testing.assert_allclose(vectors, encode(TEXTS, normalize_embeddings=True), atol=2e-3)
            assert are_cut == [False, False, True]


@pytest.mark.slow
def test_a_model_for_dot_products_keeps_its_lengths_and_one_with_more_layers_is_refused(base, tmp_path):
    from sentence_transformers.sentence_transformer.modules import Dense

    theirs = saved_by_them(base, tmp_path / "dot", similarity_fn_name="dot", truncate_dim=8)
    np.testing.assert_allclose(opened(tmp_path / "dot").embed(TEXTS)[0], theirs.encode(TEXTS), atol=5e-3)
    saved_by_them(base, tmp_path / "dense", more=[Dense(16, 8)])
    with pytest.raises(InputError, match=r"the modules Transformer, Pooling, Dense.*Set the task's `pooling`"):
        opened(tmp_path / "dense")
    assert opened(tmp_path / "dense", pooling="max").pooling.mode == "max"


@pytest.mark.slow
def test_the_pooling_of_a_folder_reaches_its_trial_and_its_fingerprint(base, tmp_path, any_store):
    (tmp_path / "pairs.csv").write_text("query,document\na,b\nc,d\n")
    tasks = {"find": {"kind": "retrieval", "test": "pairs.csv"}}
    for mode in ("cls", "max"):
        saved_by_them(base, tmp_path / "model", mode)
        done = evaluate(tmp_path, "./model", tasks, store=any_store)
        assert Models(done.config.run_url).model("find").open(open_device()).pooling.mode == mode


@given(st.lists(st.integers(0, 3), min_size=2, max_size=15).filter(any))
def test_a_ranking_scores_as_scikit_learn_has_it(gains):
    names = list(map(str, range(len(gains))))
    found = metrics.of_each_ranking([dict(zip(names, gains, strict=True))], [names])
    relevant = np.flatnonzero(gains)
    assert {name: own for name, (own,) in found.items()} == pytest.approx(
        {
            "ndcg@10": ndcg_score([gains], [-np.arange(len(gains))], k=10),
            "recall@1": np.mean(relevant < 1),
            "recall@10": np.mean(relevant < 10),
            "mrr": (relevant[0] < 10) / (relevant[0] + 1),
        }
    )


def judged(queries):
    return {query.texts[0]: {query.documents[name]: gain for name, gain in query.label.items()} for query in queries}


JUDGED = {"who": {"Ada": 1, "Bo": 1, "rain": 0}, "where": {"Rome": 1}}
BEIR = {
    "corpus.jsonl": [{"_id": at, "title": "", "text": text} for at, text in enumerate(["Ada", "Bo", "rain", "Rome"])]
    + [{"_id": "x", "title": "Unjudged", "text": "text"}],
    "queries.jsonl": [{"_id": "q1", "text": "who"}, {"_id": "q2", "text": "where"}, {"_id": "q3", "text": "when"}],
    "qrels/test.tsv": "query-id\tcorpus-id\tscore\nq1\t0\t1\nq1\t1\t1\nq1\t2\t0\nq2\t3\t1\n",
    "qrels/train.tsv": "q3\t2\t2\nq3\t0\t0\n",
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
    return folder


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("a.csv", "query,document,negative\nwho,Ada,rain\nwhere,Rome,\nwho,Bo,\n", {}),
        ("a.csv", "Our pairs\n\nAnchor;Positive;hard_negative_1\nwho;Ada;rain\nwhere;Rome;\nwho;Bo;rain\n", {}),
        ("a.tsv", "query\tpassage\tlabel\nwho\tAda\t1\nwho\tBo\t1\nwho\train\t0\nwhere\tRome\t1\nwhy\tBo\t0\n", {}),
        ("a.jsonl", [{"query": "who", "pos": ["Ada", "Bo"], "neg": ["rain"]}, {"query": "where", "pos": "Rome"}], {}),
        ("a.csv", "q,d,x\nwho,Ada,rain\nwhere,Rome,\nwho,Bo,\n", {"text": ["q", "d"], "negatives": "x"}),
    ],
)
def test_tables_of_pairs(tmp_path, name, content, keys):
    assert judged(dataset("retrieval", test=write(tmp_path, {name: content}) / name, **keys).tests[""]) == JUDGED


@pytest.mark.parametrize("packed", [False, True])
def test_a_beir_folder_gives_each_split_its_judgements(tmp_path, packed):
    folder = write(tmp_path / "set", BEIR)
    place = shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set") if packed else folder
    data = dataset("retrieval", train=place, test=place, epochs=1, limit=2)
    assert (judged(data.tests[""]), judged(data.train)) == (JUDGED, {"when": {"rain": 2, "Ada": 0}})
    assert data.tests[""][0].documents["x"] == "Unjudged text"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (BEIR | {"qrels/test.tsv": "q1\t0\t1\nq1\t9\t1\n"}, r"test.tsv, line 2: '9' is no `_id` in .*corpus.jsonl"),
        (BEIR | {"queries.jsonl": BEIR["queries.jsonl"] * 2}, "queries.jsonl, line 4: the `_id` 'q1' is used twice"),
        ({name: BEIR[name] for name in BEIR if "test" not in name}, "has no qrels/test.tsv"),
        ({"a.csv": "query,document\nwho,Ada\nwhere, \n"}, "a.csv, line 3: 'document' is empty"),
        ({"a.csv": "query,document,label\nwho,Ada,yes\n"}, "line 2: the label 'yes' is no number"),
        ({"a.csv": "query,document,label\nwho,Ada,0\n"}, "no query has a relevant document"),
        ({"a.csv": "q,d\nwho,Ada\n"}, "line 2: this kind of task reads 2 column.*set `text`"),
    ],
)
def test_faults_in_the_files(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        dataset("retrieval", test=write(tmp_path, files))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({}, "a.test: is required, unless there is a `corpus`"),
        ({"test": "x", "corpus_pairs": 9}, "a.corpus_pairs: needs a `corpus` section"),
        ({"test": "x", "train": "y", "frozen": True}, "a.frozen.* it is for 'classification'"),
    ],
)
def test_mistakes_in_the_config(tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        config_for(tmp_path, "./model", {"a": {"kind": "retrieval"} | task})


WORDS = st.lists(st.sampled_from(["The", "river", "ends.", "北京。", "\n\n", "antidisestablishment", "น้ำ", "😀"]))
LONG_TEXT = st.builds(
    lambda words, times, space: space.join(words * times), WORDS, st.integers(1, 40), st.sampled_from([" ", ""])
)


@pytest.fixture(scope="module", params=["google-bert/bert-base-cased", "FacebookAI/roberta-base"])
def builder(request):
    return InputBuilder(transformers.AutoTokenizer.from_pretrained(hub_model(request.param)), 32)


@given(text=LONG_TEXT)
def test_passages_leave_no_character_out(builder, text):
    spans = builder.passages(text, 30)
    assert (spans[0][0], spans[-1][1]) == (0, len(text))
    assert all(before[0] < after[0] <= before[1] for before, after in itertools.pairwise(spans))
    assert max(map(len, builder.pieces([text[start:end] for start, end in spans]))) <= 32


@given(text=LONG_TEXT)
def test_a_pair_is_a_passage_and_a_part_that_was_taken_out_of_it(text):
    def letters(*texts):
        return sorted("".join("".join(texts).split()))

    for pair in pairs_in("d", text, None, random.Random(0)):
        assert letters(pair.query, pair.rest) == letters(pair.passage) and pair.rest
        assert "".join(pair.passage.split()) in "".join(text.split())


def test_a_title_asks_for_the_start_of_its_text():
    first, second, *_ = pairs_in(
        "d", "Meuse\nIt rises in France. " + "It flows north to the sea. " * 40, "Meuse", random.Random(0)
    )
    assert (first.query, first.rest[:8], second.query) == ("Meuse", "It rises", "It flows north to the sea.")


def test_a_model_that_the_hub_cannot_be_asked_about_is_not_taken_to_have_no_pooling(tmp_path):
    (tmp_path / "pairs.csv").write_text("query,document\na,b\n")
    config = config_for(tmp_path, hub_model("distilbert/distilgpt2"), {"a": {"kind": "retrieval", "test": "pairs.csv"}})
    with pytest.raises(InputError, match="with what says how it pools"):
        orchestrator.run(config)


def test_large_products_on_a_cpu_give_the_vectors_of_plain_torch(tmp_path):
    folder = tiny_model(tmp_path, "bert", hub_model("google-bert/bert-base-cased"), hidden_size=256)
    model, texts = opened(folder), ["a long text " * 40, "The river rises in France."] * 4
    plain = model.network.eval()(devices.moved(batch_of(model.rows(texts), 0), model.device)).detach().cpu()
    np.testing.assert_allclose(model.embed(texts)[0], unit(plain.numpy()), atol=1e-3)
