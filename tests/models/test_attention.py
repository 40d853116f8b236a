"""Packed documents see what they would alone, under every form of mask."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask, flex_attention

from orchestrator.models import attention
from orchestrator.models.forward import Predictor, layers_of
from tests.models.test_models import model_for
from tests.objectives.helpers import ARCHITECTURES, LearnerSetup
from tests.support.tensors import Shapes

CPU = torch.device("cpu")
NARROW = {"hidden_size": 32, "max_position_embeddings": 8200}
CASES = {
    "modernbert": {"local_attention": 40, **NARROW},
    "roberta": NARROW,
    "llama": {"num_key_value_heads": 1, **NARROW},
    "gpt2": NARROW,
}


def predictor_of(model, architecture):
    attention.use_own_attention(model, CPU)
    return Predictor(model.train(), ARCHITECTURES[architecture], all_positions=True)


@pytest.mark.parametrize("lengths", [[5, 70, 1, 30], [700, 1, 40, 600]], ids=["dense", "in blocks"])
@pytest.mark.parametrize("architecture", CASES)
def test_packed_documents_have_the_logits_and_gradients_of_each_alone(architecture, lengths):
    plain = model_for(architecture, dropout=0, **CASES[architecture])
    packed, ids = copy.deepcopy(plain), torch.randint(5, 300, (1, sum(lengths)))
    documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None]
    ours = predictor_of(packed, architecture)(ids, documents=documents)
    alone = torch.cat([plain(input_ids=one).logits[0] for one in ids.split(lengths, 1)])
    torch.testing.assert_close(ours, alone, atol=1e-5, rtol=1e-4)
    upstream = torch.randn_like(ours) / len(ours)
    gradients = (
        torch.autograd.grad(y, list(model.parameters()), upstream) for y, model in ((ours, packed), (alone, plain))
    )
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "objective", "recomputes"),
    [
        *((name, "{input_format: doc_sentences}", False) for name, one in ARCHITECTURES.items() if one.unpads),
        ("bert", "{input_format: sentence_pair, sentence_task: nsp}", True),
        ("modernbert", "{sentence_task: sop}", True),
    ],
)
def test_rows_of_sentences_have_no_padding_in_the_layers(workshop, architecture, objective, recomputes):
    what = (f"model.architecture={architecture}", f"objective={objective}", "train.sequence_length=128")
    setup, seen = LearnerSetup(workshop, *what), []
    learner, present = setup.learner, setup.batch["attention_mask"]
    weights = [weight for weight in learner.parameters() if weight.requires_grad]
    expected = [loss := setup.loss(), *torch.autograd.grad(loss, weights, allow_unused=True)]
    learner.prepare_for(CPU, recomputes, compiles=False)
    next(layers_of(learner.model)).register_forward_pre_hook(lambda layer, given: seen.append(given[0].shape[:2]))
    found = [loss := setup.loss(), *torch.autograd.grad(loss, weights, allow_unused=True)]
    assert seen[0] == (1, -(-present.sum() // 16) * 16) and seen[0][1] < present.numel()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "inputs", "dropout"),
    [
        ("modernbert", {"documents": torch.arange(8192)[None] // 3000}, 0),
        ("modernbert", {"attention_mask": torch.arange(8192)[None] < 5000}, 0),
        ("modernbert", {}, 0),
        ("llama", {"documents": torch.arange(8192)[None] // 3000}, 0),
        ("gpt2", {}, 0.1),
    ],
)
def test_at_8192_tokens_no_tensor_is_length_by_length(architecture, inputs, dropout):
    predictor = predictor_of(model_for(architecture, dropout=dropout, **CASES[architecture]), architecture)
    kept = {}

    def keep(tensor):
        kept[tensor.data_ptr()] = tensor.numel()
        return tensor

    with Shapes() as shapes:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            hidden, _ = predictor.encode(torch.randint(5, 300, (1, 8192)), **inputs)
        hidden.square().sum().backward()
    assert max(torch.Size(shape).numel() for shape in shapes.seen) <= 8192**2 / 8
    assert sum(kept.values()) < 8192**2 / 2  # Nor is it kept in pieces.


@given(st.lists(st.integers(1, 400), min_size=1, max_size=5), st.integers(0, 600), st.booleans())
def test_a_block_mask_skips_no_visible_key_and_leaves_no_hidden_one_unmasked(lengths, window, causal):
    documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    documents, places = torch.stack([documents, documents.flip(0)]), torch.arange(sum(lengths))
    back = places[:, None] - places
    visible = (documents[:, :, None] == documents[:, None]) & (back <= window) & (back >= (0 if causal else -window))
    spans = attention.narrowed(attention.document_spans(documents), window, 0 if causal else window)
    assert torch.equal(attention.as_bias(spans, torch.float32)[:, 0] == 0, visible)

    def tokens_of(counts, indices):
        listed = torch.arange(indices.shape[-1]) < counts[..., None]
        blocks = torch.zeros_like(listed).scatter(-1, indices.long(), listed)[:, 0]
        return blocks[:, places // 128][:, :, places // 128]

    mask = attention.as_block_mask(spans)
    masked = create_mask(mask.mask_mod, 2, 1, len(places), len(places), "cpu")[:, 0]
    partly, fully = (
        tokens_of(mask.kv_num_blocks, mask.kv_indices),
        tokens_of(mask.full_kv_num_blocks, mask.full_kv_indices),
    )
    assert torch.equal(partly & masked | fully, visible)
    assert not (partly & fully).any()
    # The backward pass goes by the lists of queries.
    assert torch.equal(tokens_of(mask.q_num_blocks, mask.q_indices), partly.mT)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("architecture", [*CASES, "bert", "albert", "distilbert", "electra"])
def test_a_model_hands_flex_attention_the_right_arguments(monkeypatch, architecture):
    """On a CPU, torch's reference for the kernel has only a forward pass."""
    calls = []
    monkeypatch.setattr(attention, "has_flex", lambda *kind: True)
    monkeypatch.setattr(attention, "_compiled_flex", lambda: calls.append(1) or flex_attention)
    predictor = predictor_of(
        model_for(architecture, dropout=0, **CASES.get(architecture, {})), architecture
    ).requires_grad_(False)
    ids, documents = torch.randint(5, 300, (2, 300)), torch.arange(300) // torch.tensor([[70], [290]])
    expected = predictor(ids, documents=documents)
    predictor._compiled = True
    torch.testing.assert_close(predictor(ids, documents=documents), expected, atol=1e-5, rtol=1e-4)
    assert len(calls) == 2


def test_the_check_of_a_kernel_notices_one_key_too_many():
    def loose(spans):
        return (spans + torch.tensor([0, 1], dtype=spans.dtype))[:, None]

    right, wrong = (attention.error_of(form, CPU, 64, torch.bfloat16) for form in (lambda spans: spans[:, None], loose))
    assert right < attention.MOST_ERROR / 2 < 2 * attention.MOST_ERROR < wrong
