"""Layers compile whole and once. Only tracing is tested here: `doctor --gpu` runs the generated code."""

from functools import partial

import pytest
import torch

from orchestrator.models import losses
from tests.objectives.helpers import ARCHITECTURES, LearnerSetup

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
