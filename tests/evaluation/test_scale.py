"""Contrastive training, and any fine-tuning on several ranks, after a kill, and at several learning rates."""

import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.nn import functional

from orchestrator.cli.output import summarise
from orchestrator.config.evaluate import Task
from orchestrator.errors import InputError, StoppedError
from orchestrator.evaluation.contrastive import ContrastiveLoss, PairLoader
from orchestrator.evaluation.encoding import batch_of
from orchestrator.evaluation.models import open_device
from orchestrator.evaluation.queries import Query
from orchestrator.evaluation.resuming import TrialCheckpoints
from orchestrator.evaluation.stored import Models
from orchestrator.pipeline.planning import make_plan
from orchestrator.training import devices
from tests.evaluation.helpers import Evaluation, config_for, dataset, evaluate, tiny_model
from tests.evaluation.test_steps import REVIEWS, TAGGED, Counting, on
from tests.support.command import orchestrator
from tests.support.jobs import InProcess
from tests.support.ranks import run_on_ranks

pytestmark = pytest.mark.slow

DOCUMENTS = {f"d{n}": f"the value {n} " + "is a list " * (n % 5) for n in range(16)}
QUERIES = [
    Query(
        [f"which is {n}?"],
        {f"d{n // 2 * 2}": 1, f"d{15 - n % 3}": 0} | ({"d4": 1} if n == 1 else {}),
        documents=DOCUMENTS,
    )
    for n in range(11)
]


@pytest.fixture(scope="module")
def desk(tmp_path_factory, workshop):
    folder, tokenizer = tmp_path_factory.mktemp("desk"), workshop.prepared.stages["tokenizer"]["url"]
    tiny_model(folder / "noisy", "bert", tokenizer)
    tiny_model(folder / "steady", "bert", tokenizer, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    (folder / "reviews.tsv").write_text(REVIEWS)
    (folder / "tagged").write_text(TAGGED)
    (folder / "pairs.csv").write_text("query,document\n" + "".join(f"who is {n}?,Ada is {n}.\n" for n in range(21)))
    return folder


def encoder(folder, as_rank=False, **keys):
    task = Task.choose("retrieval", {"train": "x", "test": "x", "dimensions": [4], "query_prompt": "ask: "} | keys)
    model = task.model_class.open(str(folder), task, None, 0, open_device(as_rank=as_rank))
    torch.set_float32_matmul_precision("highest")
    model.group = devices.ProcessGroup(60) if as_rank else model.group
    return model


def gradients_of(model):
    return {name: weight.grad.cpu() for name, weight in model.network.named_parameters() if weight.grad is not None}


def our_step(folder, as_rank=False, **keys):
    """This rank's share of the loss and of the gradients, and the bytes that were kept for the backward pass."""
    model, kept = encoder(folder, as_rank, **keys), []
    (batch,) = PairLoader(model, QUERIES, 0).micro_batches(0, 64, 1)
    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one.nbytes) or one, lambda one: one):
        loss = ContrastiveLoss(model).train()(devices.moved(batch, model.device))["task"]
    loss.backward()
    return loss.item(), gradients_of(model), sum(kept)


def plain_step(folder):
    """One pass over all texts, and InfoNCE pair by pair."""
    model = encoder(folder)
    names = sorted({name for query in QUERIES for name in query.label})
    rows = model.rows([*(DOCUMENTS[name] for name in names), *(f"ask: {query.texts[0]}" for query in QUERIES)])
    vectors, loss = model.network(devices.moved(batch_of(rows, 0), model.device)), 0
    for size in (16, 4):
        for query, vector in zip(QUERIES, vectors[len(names) :], strict=True):
            scores = dict(zip(names, 20 * functional.cosine_similarity(vectors[:, :size], vector[:size]), strict=False))
            wrong = [scores[name] for name in names if name not in query.relevant]
            loss += sum(-torch.stack([scores[name], *wrong]).log_softmax(0)[0] for name in query.relevant) / 2
    loss.backward()
    return loss.item(), gradients_of(model)


def test_gradient_caching_on_two_ranks_gives_the_gradients_of_one_large_batch(desk):
    loss, expected = plain_step(desk / "steady")
    first, second = run_on_ranks(partial(our_step, desk / "steady", True, micro_batch_size=2), 2)
    assert first[0] + second[0] == pytest.approx(loss, rel=1e-3)
    for name, gradient in expected.items():
        assert (first[1][name] + second[1][name] - gradient).norm() <= 1e-3 * gradient.norm() + 1e-5, name
        assert not torch.equal(first[1][name], second[1][name]) or not gradient.any()


def test_the_second_pass_has_the_dropout_of_the_first_and_no_activations_are_kept(desk, monkeypatch):
    loss, cached, few_bytes = our_step(desk / "noisy", micro_batch_size=2)
    monkeypatch.setattr("orchestrator.evaluation.contrastive.checkpoint", lambda run, part, use_reentrant: run(part))
    same_loss, expected, many_bytes = our_step(desk / "noisy", micro_batch_size=2)
    assert loss == pytest.approx(same_loss)
    torch.testing.assert_close(cached, expected)
    assert few_bytes < many_bytes / 10


def weights_of(done, task):
    return safetensors.torch.load_file(f"{done.fine_tuned(task)}/model.safetensors")


def assert_same_model(done, again, task, tolerance):
    ours, theirs = weights_of(done, task), weights_of(again, task)
    # The gradient of a key's bias is rounding alone, which Adam scales up.
    assert all((ours[name] - theirs[name]).abs().max() <= tolerance for name in ours if "key.bias" not in name)
    losses = [[line["loss"] for line in one.trials(task)[0].summary["training"]["epochs"]] for one in (done, again)]
    assert losses[0] == pytest.approx(losses[1], rel=max(tolerance, 1e-6))


def test_two_workers_learn_and_score_what_one_does(desk, tmp_path):
    """Each last batch has one example, so that a rank is left with none."""
    keys = {"weight_decay": 0, "learning_rate": 3e-3, "micro_batch_size": 3}
    tasks = {
        "reviews": on("classification", "reviews.tsv", batch_size=13, **keys),
        "find": on("retrieval", "pairs.csv", batch_size=18, **keys),
    }
    one = evaluate(desk, "./steady", tasks, store=tmp_path / "one")
    two = evaluate(
        desk, "./steady", {name: task | {"workers": 2} for name, task in tasks.items()}, store=tmp_path / "two"
    )
    for task in tasks:
        assert two.trials(task)[0].summary["training"]["workers"] == 2
        assert two.trials(task)[0].manifest["fingerprint"] == one.trials(task)[0].manifest["fingerprint"]
        assert_same_model(one, two, task, 3e-3 if torch.cuda.is_available() else 1e-4)
        assert len(two.predictions(task)) == len(one.predictions(task))
    assert [line["probability"] for line in two.predictions("reviews")] == pytest.approx(
        [line["probability"] for line in one.predictions("reviews")], abs=1e-3
    )


EVERY_STEP = {"checkpoint_minutes": 1e-9, "epochs": 4, "batch_size": 8, "learning_rate": 1e-2}
RESUMED = {
    "reviews": on("classification", "reviews.tsv", **EVERY_STEP),
    "find": on("retrieval", "pairs.csv", **EVERY_STEP),
    "taught": on("classification", "reviews.tsv", **EVERY_STEP)
    | {"distillation": {"teacher": "./noisy", "teacher_epochs": 1, "layer_epochs": 1}},
}
SAVE = TrialCheckpoints.save


def stopping_at(step, stop):
    def save(self, state, good_step, before_commit):
        SAVE(self, state, good_step, before_commit)
        if state.step == step and not self._group.rank:
            stop()

    return save


def stop_the_run():
    raise StoppedError("stopped")


@pytest.mark.parametrize("task", RESUMED)
def test_a_trial_that_is_cut_off_ends_as_an_unbroken_one_does(desk, tmp_path, monkeypatch, task):
    unbroken = evaluate(desk, "./noisy", {task: RESUMED[task]}, store=tmp_path / "unbroken")
    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setattr(TrialCheckpoints, "save", stopping_at(10, stop_the_run))
        evaluate(desk, "./noisy", {task: RESUMED[task]}, store=tmp_path / "store")
    resumed = evaluate(desk, "./noisy", {task: RESUMED[task]}, store=tmp_path / "store")
    (trial,) = resumed.trials(task)
    assert trial.summary["training"]["resumed_from"] == 10 and not Path(trial.url, "work").exists()
    assert trial.summary["training"]["best_epoch"] == unbroken.trials(task)[0].summary["training"]["best_epoch"]
    assert_same_model(unbroken, resumed, task, 1e-2 * torch.cuda.is_available())


def test_a_damaged_checkpoint_is_not_resumed_from(desk, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setattr(TrialCheckpoints, "save", stopping_at(3, stop_the_run))
        evaluate(desk, "./noisy", {"reviews": RESUMED["reviews"]}, store=tmp_path)
    (file,) = tmp_path.glob("trial/*/work/**/*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    (trial,) = evaluate(desk, "./noisy", {"reviews": RESUMED["reviews"]}, store=tmp_path).trials("reviews")
    assert trial.summary["training"]["resumed_from"] is None


def killed_at_step_5(function):
    TrialCheckpoints.save = stopping_at(5, lambda: os.kill(os.getpid(), signal.SIGKILL))
    function()


def test_a_rank_that_is_killed_is_started_again_from_the_checkpoint(desk, tmp_path):
    config = config_for(desk, "./noisy", {"reviews": RESUMED["reviews"] | {"workers": 2}}, store=tmp_path)
    done = Evaluation(config, InProcess(wrap=lambda function: partial(killed_at_step_5, function)))
    assert done.trials("reviews")[0].summary["training"]["resumed_from"] == 5
    assert any("a worker was lost" in note for note in done.outcome.notes)


def test_the_rate_that_is_best_on_dev_counts_and_one_that_diverges_is_left_out(desk, tmp_path):
    task = on("tagging", "tagged", epochs=12, dev_share=0.4, batch_size=2)
    (desk / "tagged").write_text("".join(f"Ada B-PER\nmet O\n{n} O\nRome B-LOC\n\n" for n in range(10)))
    alone = evaluate(desk, "./noisy", {"tags": task | {"learning_rate": 1e-2}}, store=tmp_path, seeds=2)
    compute, rates = Counting(), [1e-7, 1e-2, 1e4]
    done = Evaluation(
        config_for(desk, "./noisy", {"tags": task | {"learning_rate": rates}}, store=tmp_path, seeds=2), compute
    )
    assert sorted(compute.orders) == [f"tags seed {seed} at {rate}" for seed in (0, 1) for rate in ("10000", "1e-07")]
    slow, good, wild = (one["dev_score"] for one in done.details["model"]["tasks"]["tags"]["learning_rates"])
    assert slow < good and wild is None and "10000 diverged" in summarise(make_plan(done.config))
    assert done.scores == alone.scores and done.fine_tuned("tags") == alone.fine_tuned("tags")
    assert Models(done.config.run_url).trial("tags").url == done.fine_tuned("tags").removesuffix("/model")
    with pytest.raises(InputError, match=r"evaluate.tasks.tags.*Lower"):
        evaluate(desk, "./noisy", {"tags": task | {"learning_rate": 1e4}}, store=tmp_path)


def test_rates_are_compared_on_held_out_examples_even_in_one_epoch(desk, tmp_path):
    task = on("classification", "reviews.tsv", epochs=1, learning_rate=[1e-3, 1e-4])
    assert evaluate(desk, "./noisy", {"a": task}, store=tmp_path).trials("a")[0].summary["examples"]["dev"] == 3
    for keys, message in {
        "dev_share": "to choose from which takes",
        "learning_rate": "should be greater than 0",
    }.items():
        with pytest.raises(InputError, match=f"a.learning_rate.*{message}"):
            config_for(desk, "./noisy", {"a": task | {keys: 0}})


def test_pairs_from_the_corpus_alone_teach_a_model_to_search(workshop, desk):
    task = {"kind": "retrieval", "corpus_pairs": 2000, "epochs": 3, "learning_rate": 1e-2, "max_length": 96}
    settings = [f"model={{pretrained: {desk}/steady}}", "model.dropout=null", "model.size=null", "model.config=null"]
    settings += ["train=null", "tokenizer=null", "tokens=null", f"evaluate.tasks.learnt={json.dumps(task)}"]
    done = Evaluation(workshop.config(*settings))
    pairs = Path(make_plan(done.config).steps["evaluate.pairs.learnt"].url)
    data = dataset("retrieval", train=pairs / "train", test=pairs / "test", epochs=1)
    train, test = ({query.texts[0] for query in split} for split in (data.train, data.tests[""]))
    assert len(train) > 3 * len(test) > 60 and train.isdisjoint(test)
    assert any(f"gives {len(train):,} of the 2,000 pairs" in note for note in done.outcome.notes)
    untrained = evaluate(desk, "./steady", {"a": {"kind": "retrieval", "test": pairs / "test", "max_length": 96}})
    assert done.scores["learnt"]["ndcg@10"] > untrained.scores["a"]["ndcg@10"] + 0.05


@pytest.mark.cluster
@pytest.mark.ray
def test_a_trial_on_two_workers_of_a_real_cluster(desk, tmp_path):
    config_for(desk, "./noisy", {"find": on("retrieval", "pairs.csv", workers=8)}, store=tmp_path)
    assert orchestrator("run", "scored.yaml", "--json", cwd=desk).json
    assert Models(f"{tmp_path}/runs/scored").trial("find").summary["training"]["workers"] > 1
