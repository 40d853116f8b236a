"""Layers compile whole and once. Only tracing is tested here: `doctor --gpu` runs the generated code."""

from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention

from orchestrator.models import attention, losses
from tests.objectives.helpers import ARCHITECTURES, LearnerSetup
from tests.support.jobs import InProcess

pytestmark = pytest.mark.slow


@pytest.fixture
def graphs(monkeypatch):
    def keep(graph, inputs):
        found.append(graph)
        return graph.forward

    found = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=keep, fullgraph=True))
    yield found
    losses._compiled_loss.cache_clear()
    torch._dynamo.reset()


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        *((name, "train={}") for name, one in ARCHITECTURES.items() if one.compiles),
        ("modernbert", "train.isolate_documents=true"),
        ("llama", "train.isolate_documents=true"),
    ],
)
def test_no_graph_break_and_no_recompilation_in_20_steps(workshop, graphs, architecture, settings):
    setup = LearnerSetup(workshop, f"model.architecture={architecture}", "tokenizer.sentinels=20", settings)
    expected = setup.loss().item()
    setup.learner.prepare_for(torch.device("cpu"), recomputes=False, compiles=True)
    assert setup.loss().item() == pytest.approx(expected, rel=1e-5)
    at_first, loader = len(graphs), setup.loader_of(setup.objective)
    for step in range(20):
        (batch,) = loader.micro_batches(step * 8 * 32, 8, 32)
        if step == 10 and "positions" in batch and architecture in ("bert", "modernbert") and "documents" not in batch:
            batch["attention_mask"] = batch["input_ids"] >= 0  # As the last sequence of a shard has.
        sum(setup.learner({name: torch.from_numpy(values) for name, values in batch.items()}).values()).backward()
    assert len(graphs) == at_first > 1


@pytest.mark.parametrize("architecture", ["bert", "modernbert"])
def test_rows_of_sentences_compile_for_any_number_of_tokens(workshop, graphs, architecture):
    setup = LearnerSetup(workshop, f"model.architecture={architecture}", "objective.input_format=sentence_pair")
    expected, loader, counts = setup.loss().item(), setup.loader_of(setup.objective), []
    setup.learner.prepare_for(torch.device("cpu"), recomputes=False, compiles=True)
    assert setup.loss().item() == pytest.approx(expected, rel=1e-5)
    for step in range(20):
        for batch in loader.micro_batches(step * 8 * 32, 8, 32):
            setup.learner({name: torch.from_numpy(values) for name, values in batch.items()})
        counts.append(len(graphs))
    assert counts[-1] == counts[9] > 1


@pytest.mark.parametrize("architecture", ["modernbert", "llama"])
def test_a_new_block_mask_compiles_nothing_again(workshop, graphs, monkeypatch, architecture):
    """torch's reference stands in for the kernel, and has a backward pass once it is let onto a CPU."""
    monkeypatch.setattr(attention, "has_flex", lambda *kind: True)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *inputs: None)
    setup = LearnerSetup(workshop, f"model.architecture={architecture}", "train.isolate_documents=true")
    weights, loader = list(setup.learner.parameters()), setup.loader_of(setup.objective)
    expected = torch.autograd.grad(setup.loss(), weights)
    setup.learner.prepare_for(torch.device("cpu"), recomputes=True, compiles=True)
    torch.testing.assert_close(torch.autograd.grad(setup.loss(), weights), expected, atol=1e-5, rtol=1e-3)
    at_first = len(graphs)
    for step in range(1, 4):
        (batch,) = loader.micro_batches(step * 8 * 32, 8, 32)
        setup.learner({name: torch.from_numpy(values) for name, values in batch.items()})
    assert len(graphs) == at_first
    assert "flex_attention" in graphs[0].code


def without_breaks(rank_task):
    torch.compile = partial(torch.compile, backend="aot_eager", fullgraph=True)
    rank_task()


@pytest.mark.parametrize("recomputes", ["false", "true"])
def test_zero_3_breaks_no_graph_and_changes_no_result(workshop, recomputes):
    how = f"train={{workers: 2, zero_stage: 3, compile: true, activation_checkpointing: {recomputes}}}"
    what = ("model.architecture=llama", "train.steps=4")
    outcome = workshop.train(*what, how, compute=InProcess(wrap=lambda task: partial(without_breaks, task)))
    assert outcome.result("train").summary["compiled"]
    assert outcome.column("grad_norm") == pytest.approx(workshop.train(*what).column("grad_norm"), rel=1e-4)


def test_zero_2_sums_the_right_gradients_when_one_rank_has_padding(workshop):
    what = ("model.architecture=modernbert", "train={steps: 3, batch_size: 3}")
    how = "train={workers: 2, zero_stage: 2, compile: true, micro_batch_size: 1}"  # So one pass has an empty row.
    outcome = workshop.train(*what, how, compute=InProcess(wrap=lambda task: partial(without_breaks, task)))
    assert outcome.column("grad_norm") == pytest.approx(workshop.train(*what).column("grad_norm"), rel=1e-4)


def without_tracing(rank_task):
    torch.compile = lambda function: function
    rank_task()


@pytest.mark.parametrize("architecture", [name for name, one in ARCHITECTURES.items() if one.compiles])
def test_zero_3_loses_no_gradient_of_a_layer_that_is_to_be_compiled(workshop, architecture):
    what = (f"model.architecture={architecture}", "train={steps: 1, zero_stage: 3}")
    what += ("tokenizer={vocab_size: 620, sentinels: 20}",) * (architecture == "t5")
    outcome = workshop.train(
        *what, "train.compile=true", compute=InProcess(wrap=lambda task: partial(without_tracing, task))
    )
    assert outcome.column("grad_norm") == pytest.approx(workshop.train(*what).column("grad_norm"), rel=1e-4)
