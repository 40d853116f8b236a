"""The losses of ELECTRA, DistilBERT, TinyBERT, T5, XLNet and Reformer, and what their targets can see."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import orchestrator
from orchestrator.data.packing import Rows
from orchestrator.data.sampling import mix
from orchestrator.errors import InputError
from orchestrator.objectives.base import objective_of
from orchestrator.objectives.permutation import blocked
from orchestrator.objectives.replaced_tokens import sample
from orchestrator.steps.step import Result
from orchestrator.store.folder import StoredFile, checksum
from orchestrator.tokenization.text import Vocabulary
from tests.objectives.helpers import LearnerSetup


def spread(batch, values, fill=-100):
    whole = torch.full((batch["input_ids"].numel(),), fill)
    whole[batch["positions"]] = values
    return whole.view_as(batch["input_ids"])


def test_electra_is_transformers_generator_and_50_times_its_discriminator(workshop):
    setup = LearnerSetup(workshop, "model.architecture=electra", "objective.input_format=segment_pair")
    batch, generator = setup.batch, transformers.ElectraForMaskedLM(setup.learner.generator.model.config)
    generator.load_state_dict(setup.learner.generator.model.state_dict())
    others = {name: batch[name] for name in ("attention_mask", "token_type_ids")}
    filled = generator(batch["input_ids"], labels=spread(batch, batch["labels"]), **others)
    samples = sample(filled.logits.flatten(0, 1)[batch["positions"]], batch["draws"])
    corrupted = torch.where(spread(batch, samples) >= 0, spread(batch, samples), batch["input_ids"])
    detected = setup.model(corrupted, labels=spread(batch, (samples != batch["labels"]).long(), 0), **others)

    terms = setup.terms()
    torch.testing.assert_close(terms, {"tokens": filled.loss, "replaced": 50 * detected.loss})
    embeddings = setup.learner.model.electra.embeddings.word_embeddings.weight
    assert all(torch.autograd.grad(term, embeddings, retain_graph=True)[0].any() for term in terms.values())
    own_layer = setup.learner.generator.model.generator_predictions.dense.weight
    assert torch.autograd.grad(terms["replaced"], own_layer, allow_unused=True) == (None,)


def test_electras_samples_follow_the_generators_distribution():
    chances = torch.tensor([0.5, 0.0, 0.2, 0.3])
    samples = sample(chances.log().expand(1000, 4), torch.arange(1000) / 1000 + 1e-4)
    assert samples.bincount().tolist() == [500, 0, 200, 300]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("teacher")
    shape = {"hidden_size": 32, "num_hidden_layers": 12, "num_attention_heads": 2, "intermediate_size": 128}
    config = transformers.BertConfig(vocab_size=600, initializer_range=0.2, attn_implementation="eager", **shape)
    model = transformers.BertForMaskedLM(config).eval()
    model.save_pretrained(folder)
    stored = Result("", {"summary": {"config": model.config.to_dict()}})
    files = {
        path.name: StoredFile(str(path), path.stat().st_size, checksum(path.read_bytes())) for path in folder.iterdir()
    }
    vars(stored)["files"] = files
    return model, f"objective.teacher={folder}", {"teacher": stored}


def test_distilbert_has_its_three_losses_and_starts_from_six_of_twelve_layers(workshop, teacher):
    model, override, finished = teacher
    settings = ("model.architecture=distilbert", "model.config.n_layers=6", "objective.input_format=doc_sentences")
    setup = LearnerSetup(
        workshop, "objective.kind=distillation", override, *settings, "train.micro_batch_size=99", finished=finished
    )
    for layer, taught in zip(setup.model.distilbert.transformer.layer, (0, 2, 4, 7, 9, 11), strict=True):
        assert torch.equal(layer.attention.k_lin.weight, model.bert.encoder.layer[taught].attention.self.key.weight)
        assert torch.equal(layer.ffn.lin2.weight, model.bert.encoder.layer[taught].output.dense.weight)
    assert torch.equal(setup.model.vocab_projector.weight, model.bert.embeddings.word_embeddings.weight)
    assert torch.equal(setup.model.vocab_transform.weight, model.cls.predictions.transform.dense.weight)

    batch, text = setup.batch, setup.batch["attention_mask"]
    inputs = {"input_ids": batch["input_ids"], "attention_mask": text, "output_hidden_states": True}
    ours, theirs = setup.model(**inputs, labels=spread(batch, batch["labels"])), model(**inputs)
    softened = (ours.logits[text] / 2).log_softmax(-1), (theirs.logits[text] / 2).softmax(-1)
    states = ours.hidden_states[-1][text], theirs.hidden_states[-1][text]
    expected = {
        "tokens": 2 * ours.loss,
        "predictions": 5 * 4 * functional.kl_div(*softened, reduction="batchmean"),
        "cosine": functional.cosine_embedding_loss(*states, torch.ones(len(states[0]))),
    }
    torch.testing.assert_close(setup.terms(), expected, rtol=1e-4, atol=1e-5)
    assert all(name.startswith("model.") for name in setup.learner.state_dict())


def test_tinybert_follows_every_third_layer_and_the_scores_before_the_softmax(workshop, teacher):
    model, override, finished = teacher
    settings = "model.config={hidden_size: 16, num_hidden_layers: 4, attn_implementation: eager}"
    setup = LearnerSetup(workshop, "objective.kind=layer_distillation", override, settings, finished=finished)
    ids = setup.batch["input_ids"]
    assert setup.batch["attention_mask"].all()

    def inside(backbone):
        output = backbone(ids, output_hidden_states=True, output_attentions=True)
        scores = []
        for layer, states, chances in zip(
            backbone.encoder.layer, output.hidden_states, output.attentions, strict=False
        ):
            queries, keys = (
                getattr(layer.attention.self, name)(states).view(8, 32, 2, -1) for name in ("query", "key")
            )
            scores.append(torch.einsum("bihd,bjhd->bhij", queries, keys) / queries.shape[-1] ** 0.5)
            torch.testing.assert_close(scores[-1].softmax(-1), chances)
        return output.hidden_states, scores

    (states, scores), (taught, taught_scores) = inside(setup.model), inside(model.bert)
    errors = [functional.mse_loss(setup.learner.projection(states[layer]), taught[3 * layer]) for layer in range(5)]
    attention = sum(functional.mse_loss(scores[layer], taught_scores[3 * layer + 2]) for layer in range(4))
    expected = {"embeddings": errors[0], "states": sum(errors[1:]), "attention": attention}
    torch.testing.assert_close(setup.terms(), expected, rtol=1e-4, atol=1e-5)


def test_a_student_with_other_heads_than_its_teacher_is_refused(workshop, teacher):
    with pytest.raises(InputError, match="has 2 heads and the student 4"):
        LearnerSetup(workshop, "objective.kind=layer_distillation", teacher[1], "model.size=mini", finished=teacher[2])


T5 = ("model.architecture=t5", "tokenizer.sentinels=20")


def test_t5_is_transformers_loss(workshop):
    setup = LearnerSetup(workshop, *T5)
    assert setup.batch["input_ids"].shape == (8, 32)
    theirs = setup.model(input_ids=setup.batch["input_ids"], labels=setup.batch["labels"].view(8, -1)).loss
    torch.testing.assert_close(setup.loss(), theirs)


def corruption(*overrides, **ids):
    config = orchestrator.load("t5", overrides)
    return objective_of(config, Vocabulary(1000, sentinels=100, **ids))


@given(st.integers(0, 2**32), st.sampled_from([0.15, 0.5]), st.sampled_from([1, 3, 10]))
def test_t5s_input_and_target_rebuild_the_text(seed, rate, span):
    objective = corruption(f"objective={{mask_rate: {rate}, mean_span: {span}}}", "train.sequence_length=48")
    generator, width, ids = np.random.default_rng(seed), objective.cut(48).width, objective.vocabulary
    tokens, lengths = generator.integers(5, 900, (8, width)), np.array([0, 1, width, *generator.integers(2, width, 5)])
    batch = objective.batch(Rows(tokens, tokens > 0, lengths, mix(seed, np.arange(8))))
    assert 46 <= batch["input_ids"].shape[1] <= 48
    rows = batch["positions"] // batch["decoder_input_ids"].shape[1]
    for row, length in enumerate(lengths):
        shown, target = (
            batch["input_ids"][row][batch["attention_mask"][row]].tolist(),
            batch["labels"][rows == row].tolist(),
        )
        assert (shown[0], shown[-1]) == (ids.cls, ids.sep)
        assert target[-1:] == [ids.sep] * int(length > 1)
        assert batch["decoder_input_ids"][row, : len(target)].tolist() == [ids.pad, *target][: len(target)]
        spans = {}
        for token in target[:-1]:
            spans.setdefault(token, []) if token >= 900 else spans[min(spans)].append(token)
        assert list(spans) == list(range(999, 999 - len(spans), -1))
        assert all(spans.values())
        assert [piece for token in shown[1:-1] for piece in spans.get(token, [token])] == tokens[row, :length].tolist()
        assert sum(map(len, spans.values())) == pytest.approx(rate * length, abs=1)


def test_t5_takes_the_published_568_tokens_for_512_and_114():
    objective = corruption(cls=3)  # As with T5's own tokenizer, which has no [CLS].
    assert objective.cut(512).width == 568
    tokens = np.full((1, 568), 7)
    batch = objective.batch(Rows(tokens, tokens > 0, np.array([568]), mix(0)))
    assert (batch["input_ids"].shape[1], len(batch["labels"])) == (512, 114)


def test_t5_without_sentinels_is_refused(workshop):
    with pytest.raises(InputError, match="is 0, and a sequence has 2 spans"):
        LearnerSetup(workshop, "model.architecture=t5")


XLNET = ("model.architecture=xlnet", "model.config.initializer_range=0.3")


def test_xlnet_is_transformers_loss_with_the_memory_of_the_text_before(workshop):
    setup = LearnerSetup(workshop, *XLNET)
    batch, ids = setup.batch, setup.batch["input_ids"]
    assert batch["memory_ids"].shape == (8, 24)
    memory = setup.model(batch["memory_ids"], token_type_ids=torch.zeros_like(batch["memory_ids"]), use_mems=True).mems
    labels = torch.full((batch["targets"].numel(),), -100)
    labels[batch["positions"]] = batch["labels"]
    mapping = functional.one_hot(batch["targets"], 32).float()
    inputs = {"perm_mask": blocked(batch["ranks"]).float(), "target_mapping": mapping, "token_type_ids": ids * 0}
    torch.testing.assert_close(setup.loss(), setup.model(ids, mems=memory, labels=labels, **inputs).loss)
    assert not torch.isclose(setup.loss(), setup.model(ids, labels=labels, **inputs).loss)


@pytest.mark.parametrize("memory", [0, 0.75])
@pytest.mark.slow
def test_an_xlnet_target_sees_the_context_and_earlier_targets_but_never_itself_or_later_ones(workshop, memory):
    setup = LearnerSetup(workshop, *XLNET, f"objective.memory_share={memory}")
    batch = {name: values[:1] for name, values in setup.batch.items()}
    targets, ranks = batch["targets"][0], batch["ranks"][0]
    batch["positions"] = torch.arange(len(targets))
    assert len(set(targets.tolist())) == 5
    before = setup.objective.logits(setup.learner, batch)
    for place in range(32):
        changed = batch["input_ids"].clone()
        changed[0, place] = (changed[0, place] + 1) % 600
        moved = (setup.objective.logits(setup.learner, batch | {"input_ids": changed}) != before).any(1)
        assert moved.tolist() == (ranks[place] < ranks[targets]).tolist()


def test_a_reformer_token_draws_nothing_from_later_ones_through_hashed_attention(workshop):
    setup = LearnerSetup(workshop, "model.architecture=reformer")
    config = setup.model.config
    assert (config.attn_layers, config.lsh_attn_chunk_length) == (["local", "lsh"], 8)
    for place in (0, 7, 8, 20, 30):
        embedded = setup.model.get_input_embeddings()(setup.batch["input_ids"]).detach().requires_grad_()
        setup.model.train()(inputs_embeds=embedded, use_cache=False).logits[:, place].square().sum().backward()
        assert embedded.grad[:, : place + 1].any()
        assert not embedded.grad[:, place + 1 :].any()


def test_the_reformer_is_transformers_loss_and_repeats_under_one_seed(workshop):
    setup = LearnerSetup(workshop, "model.architecture=reformer", "model.config.hash_seed=1")
    logits = setup.model.eval()(setup.batch["input_ids"]).logits
    torch.testing.assert_close(setup.loss(), functional.cross_entropy(logits.flatten(0, 1), setup.batch["labels"]))

    setup, losses = LearnerSetup(workshop, "model.architecture=reformer", "model.dropout=0.1"), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        losses.append(setup.loss().item())
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.architecture=reformer", "train.zero_stage=3"], "reformer takes ZeRO . at most, since its reversible"),
        (["model.architecture=reformer", "train.sequence_length=36"], "36 is no multiple of"),
        (["objective.kind=distillation"], "objective.teacher: is required"),
        (["objective.teacher=bert-base-cased"], "is for 'distillation' or 'layer_distillation'"),
        (["model.architecture=electra", "objective.loss_weights={replace: 1}"], "did you mean 'replaced'"),
        (["model.architecture=gpt2", "objective.sentence_task=nsp"], "with 'clm' it must be none"),
        (["model.architecture=flaubert", "train.isolate_documents=true"], "is not possible for flaubert"),
        (["objective={masked_share: 0.9, random_share: 0.2}"], "add up to more than 1"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(workshop, overrides, message):
    with pytest.raises(InputError, match=message):
        LearnerSetup(workshop, *overrides)


@pytest.mark.parametrize("kind", ["distillation", "layer_distillation"])
def test_a_student_learns_both_segments_of_a_pair(workshop, teacher, kind):
    setup = LearnerSetup(
        workshop, f"objective={{kind: {kind}, input_format: segment_pair}}", teacher[1], finished=teacher[2]
    )
    (gradient,) = torch.autograd.grad(setup.loss(), setup.model.base_model.embeddings.token_type_embeddings.weight)
    assert gradient.any(1).all()


@pytest.mark.parametrize("kind", ["distillation", "layer_distillation"])
def test_a_sequence_that_is_too_long_for_the_teacher_is_refused(workshop, teacher, kind):
    with pytest.raises(InputError, match="reads at most 512 tokens"):
        LearnerSetup(workshop, f"objective.kind={kind}", teacher[1], "train.sequence_length=513", finished=teacher[2])
