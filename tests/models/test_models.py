from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from orchestrator.config.model import ModelConfig
from orchestrator.errors import InputError
from orchestrator.models.attention import dropout, use_own_attention
from orchestrator.models.building import InitialWeights, skeleton, transformers_config
from orchestrator.models.forward import Predictor
from orchestrator.models.loading import class_named
from orchestrator.models.losses import summed_cross_entropy
from orchestrator.tokenization.text import Vocabulary
from tests.objectives.helpers import ARCHITECTURES

# The others have a forward pass of their own, which the tests of their objectives cover.
PREDICTORS = sorted(set(ARCHITECTURES) - {"t5", "xlnet", "reformer", "elmo"})
each_architecture = pytest.mark.parametrize("architecture", PREDICTORS)


def config_for(architecture, size="tiny", vocabulary=300, dropout=None, **keys):
    settings = ModelConfig(architecture=architecture, size=size, dropout=dropout, config=keys)
    return transformers_config(settings, Vocabulary(vocabulary), 32)


def model_for(architecture, **keys):
    torch.manual_seed(0)
    config = config_for(architecture, **keys)
    return class_named(config.architectures[0])(config).eval()


@pytest.mark.parametrize(
    ("architecture", "size", "vocabulary", "millions"),
    [
        ("bert", "base", 30522, 110),
        ("bert", "large", 30522, 335),
        ("modernbert", "base", 50368, 149),
        ("modernbert", "large", 50368, 395),
        ("roberta", "large", 50265, 355),
        ("flaubert", "small", 68729, 54.4),
        ("flaubert", "large", 68729, 373),
        ("gpt2", "1.5b", 50257, 1558),
        ("gpt3", "175b", 50257, 175_000),
        ("llama", "7b", 32000, 6738),
        ("llama", "13b", 32000, 13_016),
        ("llama", "70b", 32000, 68_977),
        ("t5", "small", 32128, 60.5),
        ("t5", "3b", 32128, 2852),
        ("t5", "11b", 32128, 11_307),
        ("electra", "small", 30522, 13.5),
        ("gpt2", "base", 50257, 124),
        ("gpt2", "large", 50257, 774),
        ("gpt2", "6.7b", 50257, 6700),
        ("gpt2", "175b", 50257, 175_000),
    ],
)
def test_sizes_have_their_published_parameter_counts(architecture, size, vocabulary, millions):
    assert skeleton(config_for(architecture, size, vocabulary)).num_parameters() / 1e6 == pytest.approx(
        millions, rel=0.01
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_weights_made_one_at_a_time_are_distributed_as_transformers_makes_them(architecture):
    model = model_for(architecture, vocabulary=2000)
    learner = torch.nn.ModuleDict({"model": skeleton(model.config)})
    initial = InitialWeights(learner, seed=1)
    for name, theirs in model.named_parameters("model"):
        ours = initial(name)
        spread = theirs.std(correction=0).item()
        assert ours.std(correction=0).item() == pytest.approx(spread, rel=0.03 + 3 * ours.numel() ** -0.5), name
        assert ours.mean().item() == pytest.approx(theirs.mean().item(), abs=6 * spread * ours.numel() ** -0.5), name
        assert torch.equal(ours, initial(name))
        assert torch.equal(ours, InitialWeights(learner, seed=2)(name)) == (spread == 0 or "bias_ih" in name)


@each_architecture
def test_logits_at_predicted_positions_are_those_of_the_whole_model(architecture):
    model, ids, positions = model_for(architecture), torch.randint(5, 300, (3, 16)), torch.tensor([1, 17, 18, 47])
    expected = model(input_ids=ids).logits.flatten(0, 1)[positions]
    torch.testing.assert_close(Predictor(model, ARCHITECTURES[architecture])(ids, positions), expected)


@pytest.mark.parametrize(
    ("architecture", "attention"),
    [
        (architecture, attention)
        for architecture in sorted(set(PREDICTORS) - {"flaubert", "gpt1"})
        for attention in (["eager"] if architecture == "gpt3" else ["eager", "sdpa", "ours"])
    ],
)
def test_an_isolated_document_gets_the_logits_that_it_has_alone(architecture, attention):
    keys = {"local_attention": 6} if architecture == "modernbert" else {}
    model = model_for(
        architecture, attn_implementation="sdpa" if attention == "ours" else attention, dropout=1e-9, **keys
    )
    ids = torch.randint(5, 300, (1, 16))
    alone = model(input_ids=ids[:, 6:]).logits[0]
    if attention == "ours":
        use_own_attention(model.train(), torch.device("cpu"))
    predictor, second = Predictor(model, ARCHITECTURES[architecture]), torch.arange(6, 16)
    documents = (torch.arange(16) >= 6).long()[None]
    torch.testing.assert_close(predictor(ids, second, documents=documents), alone)
    assert not torch.allclose(predictor(ids, second), alone, atol=1e-4)


@each_architecture
@pytest.mark.parametrize("padded", [False, True])
def test_our_attention_with_dropout_is_transformers_attention(architecture, padded):
    model, ids = model_for(architecture, dropout=1e-9), torch.randint(5, 300, (2, 16))
    mask = torch.arange(16) < torch.tensor([[16], [9]]) if padded else None
    expected = model(input_ids=ids, attention_mask=mask).logits
    use_own_attention(model.train(), torch.device("cpu"))
    torch.testing.assert_close(model(input_ids=ids, attention_mask=mask).logits, expected)


def test_our_dropout_drops_its_rate_keeps_the_mean_and_follows_torchs_seed():
    torch.manual_seed(0)
    first, second = (dropout(torch.ones(1001, 999), 0.1) for _ in range(2))
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=0.001)
    assert first.mean().item() == pytest.approx(1, abs=0.002)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.01, abs=0.001)
    torch.manual_seed(0)
    assert torch.equal(dropout(torch.ones(1001, 999), 0.1), first)


@pytest.mark.parametrize("rows", [0, 1, 50])
def test_the_loss_in_place_is_torchs_loss(rows):
    logits, labels = (100 * torch.randn(rows, 30)).requires_grad_(), torch.randint(30, (rows,))
    ours, theirs = (
        summed_cross_entropy(logits * 1, labels),
        torch.nn.functional.cross_entropy(logits, labels, reduction="sum"),
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, logits) for loss in (ours, theirs)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_hiden_layers": 3}, "did you mean 'num_hidden_layers'"),
        ({"num_attention_heads": 7}, "cannot build"),
        ({"hidden_size": "wide"}, "cannot build"),
        ({"max_position_embeddings": 16}, "training needs 32"),
        ({"vocab_size": 100}, "training needs 300"),
    ],
)
def test_a_wrong_key_for_transformers_is_an_input_error(keys, message):
    with pytest.raises(InputError, match=message):
        config_for("bert", **keys)


def test_either_spelling_of_a_key_wins_over_the_size():
    assert config_for("gpt2", n_layer=5).num_hidden_layers == config_for("gpt2", num_hidden_layers=5).n_layer == 5


def test_building_in_several_threads_leaves_torchs_initialisers_as_they_were():
    before = torch.nn.init.normal_
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(skeleton, [config_for("bert", size) for size in ("tiny", "base") * 6]))
    assert torch.nn.init.normal_ is before
