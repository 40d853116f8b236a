import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.models import losses, products
from tests.objectives.helpers import LearnerSetup
from tests.support.tensors import Shapes


@given(
    rows=st.sampled_from([0, 1, 7, 8, 30]),
    size=st.integers(2, 70),
    has_bias=st.booleans(),
    as_on_gpu=st.booleans(),
    with_onednn=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_chunks_give_torchs_loss_and_gradients(rows, size, has_bias, as_on_gpu, with_onednn, dtype):
    torch.manual_seed(rows)
    layer, labels = torch.nn.Linear(8, size, has_bias, dtype=dtype), torch.randint(size, (rows,))
    hidden, seen = torch.randn(rows, 8, dtype=dtype, requires_grad=True), torch.zeros(rows, size, dtype=dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(losses, "chunk_rows", lambda *shape: 7)
        patch.setattr(products, "_prefers_onednn", lambda: with_onednn)
        patch.setattr(products, "_FEWEST_PRODUCTS", 0)
        patch.setattr(losses, "_PIECES_AT_ONCE", 16)
        patch.setitem(losses._VOCABULARY_MULTIPLE, "cpu", 64 if as_on_gpu else 1)
        patch.setattr(losses, "_compiled_loss", lambda: losses._fusable_loss_and_gradient)
        ours = losses.linear_cross_entropy(layer, hidden, labels, as_on_gpu, lambda logits, at: seen[at].copy_(logits))
    theirs = torch.nn.functional.cross_entropy(layer(hidden).float(), labels, reduction="sum")
    tolerance = {"atol": 1e-5, "rtol": 1e-5} if dtype == torch.float32 else {"atol": 0.03, "rtol": 0.02}
    found = [[loss, *torch.autograd.grad(loss / 3, [hidden, *layer.parameters()])] for loss in (ours, theirs)]
    torch.testing.assert_close([seen, *found[0]], [layer(hidden), *found[1]], **tolerance)


@pytest.mark.parametrize(
    "what",
    [["model.architecture=gpt2"], ["model.architecture=electra"], ["objective.sentence_task=nsp"], ["seed=0"]],
    ids=str,
)
def test_no_objective_with_plain_cross_entropy_makes_all_logits(workshop, monkeypatch, what):
    setup = LearnerSetup(workshop, *what)
    expected = setup.loss().item()
    monkeypatch.setattr(losses, "chunk_rows", lambda *shape: 5)
    with Shapes() as shapes:
        (loss := setup.loss()).backward()
    assert loss.item() == pytest.approx(expected, rel=1e-5)
    # Beside the chunks there is the weight, transposed.
    assert {shape[0] for shape in shapes.seen if shape[1:] == (600,)} <= {*range(6), 32}
