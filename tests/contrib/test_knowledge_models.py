"""ERNIE's and KagNet's sums, against worked examples."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

import orchestrator
from orchestrator.contrib.knowledge.graph import KnowledgeGraph, Mentions, hash_of
from orchestrator.contrib.knowledge.kagnet import Questions
from orchestrator.data.packing import Rows
from orchestrator.data.sampling import mix
from orchestrator.objectives.base import objective_of
from orchestrator.tokenization.text import Vocabulary

IDS = Vocabulary(300)


def knowledge():
    """Entity n is named by the piece 10 + n, and 0, 1, 2, 3 form a chain."""
    generator, hashes = np.random.default_rng(0), np.array([hash_of([10 + number]) for number in range(6)], np.uint64)
    order = np.argsort(hashes)
    mentions = Mentions(hashes[order], order, np.zeros(300, bool), np.arange(300) < 5)
    vectors = (generator.normal(size=(count, 8)).astype(np.float32) for count in (6, 2))
    names = {"entities": list("abcdef"), "relations": ["r", "s"]}
    return KnowledgeGraph(np.array([[0, 0, 1], [1, 1, 2], [3, 0, 2]]), *vectors, mentions, names, IDS.sep)


def learning(recipe):
    shape = "model={architecture: bert, size: tiny, dropout: 0, config: {hidden_size: 16, initializer_range: 0.3}}"
    objective = objective_of(
        orchestrator.load(recipe, [shape, "knowledge.dimensions=8", "corpus.sources=[unread]"]), IDS
    )
    vars(objective)["knowledge"] = knowledge()
    learner, initial = objective.spec.learner(), objective.spec.initial_weights(print)
    for name, weight in learner.named_parameters():
        weight.data = initial(name)
    return objective, learner


def rows_of(tokens):
    return Rows(tokens, tokens > 0, np.full(len(tokens), tokens.shape[1]), mix(np.arange(len(tokens))))


def tensors(batch):
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def test_ernie_without_entities_is_bert_and_an_entity_changes_only_the_upper_layers():
    model = learning("ernie")[1].model
    plain = transformers.BertModel(transformers.BertConfig(**model.config.to_dict() | {"model_type": "bert"}))
    assert not plain.load_state_dict(model.bert.state_dict(), strict=False).missing_keys
    for word, same in ((20, [True, True, True]), (11, [True, True, False])):
        ids = torch.tensor([[2, 21, word, 22, 3]])
        ours, theirs = (backbone(ids, output_hidden_states=True).hidden_states for backbone in (model.bert, plain))
        assert [torch.allclose(*pair, atol=1e-5) for pair in zip(ours, theirs, strict=True)] == same


def test_ernies_entity_loss_chooses_among_the_entities_of_the_sequence():
    objective, learner = learning("ernie")
    arrays = objective.batch(rows_of(np.array([[11, 20, 13, 3, 11, 21], [20, 21, 22, 3, 23, 24]])))
    batch = tensors(arrays)
    assert batch["entity_labels"].tolist() == [[0, 2, 0, 4, 0, 2, 0, 0], [0] * 8]
    assert objective.label_counts(arrays)["entities"] == 3
    inputs = {name: batch[name] for name in ("token_type_ids", "entity_ids")}
    states = learner.model.bert(batch["input_ids"], **inputs).last_hidden_state[0, [1, 3, 5]]
    logits = learner.entity_head(states) @ torch.from_numpy(knowledge().entities[[1, 3]]).T
    terms = learner(batch)
    assert terms.keys() == {"tokens", "sentences", "entities"}
    torch.testing.assert_close(
        terms["entities"], functional.cross_entropy(logits, torch.tensor([0, 1, 0]), reduction="sum")
    )


def test_ernie_replaces_a_twentieth_of_the_entities_and_hides_three_twentieths():
    shown = learning("ernie")[0].batch(rows_of(np.full((300, 62), 11)))["entity_ids"][:, 1:-1]
    assert (shown == 0).mean() == pytest.approx(0.15, abs=0.01)
    assert ((shown != 0) & (shown != 2)).mean() == pytest.approx(0.05 * 5 / 6, abs=0.006)


def test_kagnet_scores_a_worked_example():
    model = learning("kagnet")[1].model
    graph, parts, ids = model.knowledge, model.reasoner, torch.tensor([[2, 10, 20, 3, 12, 3]])
    nodes = torch.from_numpy(graph.entities[:3])  # The one path is a -r-> b -s-> c.
    mean_of_neighbours = torch.tensor([[0, 1, 0], [0.5, 0, 0.5], [0, 1, 0]])
    for layer in parts.graph:
        nodes = (layer.own(nodes) + layer.neighbours(mean_of_neighbours @ nodes)).relu()
    path = parts.path(torch.cat([nodes[:2], torch.from_numpy(graph.relations), nodes[1:]], 1))[1][0].flatten()
    statement = model.bert(ids, token_type_ids=torch.tensor([[0, 0, 0, 0, 1, 1]])).last_hidden_state[0, 0]
    pair = parts.pair(torch.cat([statement, nodes[0], nodes[2]]))
    torch.testing.assert_close(model(ids[None]).logits[0], parts.output(torch.cat([path, pair, statement])))


def test_kagnet_takes_the_fp16_that_cudnn_gives_under_autocast():
    model, ids = learning("kagnet")[1].model, torch.tensor([[[2, 10, 20, 3, 12, 3]]])
    expected = model(ids).logits

    def as_cudnn(lstm, given):
        with torch.autocast("cpu", enabled=False):
            states, last = type(lstm).forward(lstm, given.float())
        return states, tuple(one.half() for one in last)

    model.reasoner.path.forward = partial(as_cudnn, model.reasoner.path)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(ids).logits.float(), expected, atol=0.02, rtol=0.05)


def test_kagnets_loss_ignores_padding_and_does_not_depend_on_the_other_questions():
    objective, learner = learning("kagnet")
    graph = objective.knowledge
    ids = np.zeros((3, 3, 7), np.int64)
    ids[0, :, :6] = [[2, 10, 11, 3, answer, 3] for answer in (12, 13, 20)]
    ids[1, :2] = [[2, 13, 20, 21, 3, answer, 3] for answer in (10, 14)]
    pairs, paths = graph.paths.of_statements(ids.reshape(9, 7), graph.mentions, IDS.sep)
    found = pairs.reshape(3, 3, *pairs.shape[1:]), paths.reshape(3, 3, *paths.shape[1:])
    batch = objective.batch(Questions(ids, *found, options=np.array([3, 2, 0]), labels=np.array([2, 1, 0])))
    assert objective.label_counts(batch) == {"answers": 2}
    alone = [learner.model(torch.from_numpy(own)).logits[0].log_softmax(0) for own in (ids[:1, :, :6], ids[1:2, :2])]
    torch.testing.assert_close(learner(tensors(batch))["answers"], -alone[0][2] - alone[1][1])
