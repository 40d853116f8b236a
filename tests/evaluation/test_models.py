"""Every family of models takes every head, and what is exported gives the same answers again."""

import math
import re
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.evaluate import Task
from orchestrator.errors import InputError
from orchestrator.evaluation import fine_tuning
from orchestrator.evaluation import models as task_models
from orchestrator.evaluation.dataset import Dataset
from orchestrator.evaluation.distillation import Augmenter
from orchestrator.evaluation.encoding import InputBuilder, windows
from orchestrator.evaluation.examples import Example, TaskFormat, labels_of
from orchestrator.evaluation.fine_tuning import Session, TaskLoader, TaskLoss, layer_shares
from orchestrator.evaluation.language_model import Generator, load_language_model
from orchestrator.evaluation.trial import check_saved
from tests.evaluation.helpers import tiny_model

CPU = torch.device("cpu")
PASSAGE = "The river Meuse rises in France and flows through Belgium to the North Sea. " * 3
EXAMPLES = {
    "classification": [Example(["A fine film", "good"], "yes"), Example(["Too long by far", "It was good"], "no")],
    "regression": [Example(["A cat sits", "A cat"], 4.0), Example(["Rain", "A dog is running"], 1.0)],
    "multiple_choice": [Example(["Tea is"], 1, ["a tree", "hot"]), Example(["Ice", "is"], 0, ["cold", "a", "b c"])],
    "question_answering": [Example(["Where?", PASSAGE], ["France"], spans=[(25, 31)]), Example(["Who?", "None."], [])],
    "tagging": [Example(["Ada", "\u200b", "ran"], ["B-PER", "O", "O"]), Example(PASSAGE.split(), ["O"] * 42)],
    "relation": [
        Example([PASSAGE], "in", spans=[(10, 15), (25, 31)]),
        Example(["Ada met Bo"], "met", spans=[(8, 10), (0, 3)]),
    ],
}
FAMILIES = {
    "bert": ("masked", {}),
    "roberta": ("masked", {}),
    "albert": ("masked", {"embedding_size": 8}),
    "camembert": ("masked", {}),
    "flaubert": ("masked", {}),
    "modernbert": ("masked", {"cls_token_id": 2, "sep_token_id": 3}),
    "electra": ("masked", {"embedding_size": 8}),
    "distilbert": ("masked", {"hidden_dim": 32}),
    "openai-gpt": ("causal", {}),
    "gpt2": ("causal", {}),
    "gpt_neo": ("causal", {"attention_types": [[["global", "local"], 1]]}),
    "llama": ("causal", {"num_key_value_heads": 1}),
    "xlnet": ("other", {"d_inner": 32, "d_head": 8}),
    "t5": ("seq2seq", {"d_ff": 32, "d_kv": 8, "dropout_rate": 0.0, "decoder_start_token_id": 0}),
}
AUTO = {
    "masked": "AutoModelForMaskedLM",
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "other": "AutoModel",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory, workshop):
    """Tiny models with the tokenizer that we train, by family."""
    made = {}

    def model(family):
        style, settings = FAMILIES[family]
        if family not in made:
            folder = tmp_path_factory.mktemp(family)
            tiny_model(folder, family, workshop.prepared.stages["tokenizer"]["url"], AUTO[style], **settings)
            if style == "causal":
                tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
                tokenizer.backend_tokenizer.post_processor = None
                tokenizer.save_pretrained(folder)
            made[family] = str(folder)
        return made[family]

    return model


def opened(folder, kind, examples=None, dev=(), **keys):
    examples = examples or EXAMPLES[kind]
    task = Task.choose(kind, {"train": "x", "test": "x", "max_length": 32, "epochs": 1} | keys)
    labels = labels_of(examples) if kind in ("classification", "tagging", "relation") else []
    data = Dataset(examples, list(dev), {"": examples}, labels, kind == "question_answering", TaskFormat(), {})
    torch.manual_seed(0)
    return task.model_class.open(folder, task, data, 0, CPU), data


def tuned(folder, kind, examples=None, score_of=lambda scores: 0, **keys):
    model, data = opened(folder, kind, examples, precision="fp32", **keys)
    return model, fine_tuning.fine_tune(model, data, Session(0, score_of))


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        (family, kind)
        for family in FAMILIES
        for kind in EXAMPLES
        if kind not in ("regression", "relation") or family in ("bert", "gpt2")  # They have classification's head.
    ],
)
def test_it_trains_ignores_padding_and_is_the_same_when_loaded_again(models, family, kind, tmp_path):
    model, record = tuned(models(family), kind)
    assert math.isfinite(record["epochs"][0]["loss"])
    together = model.predict(EXAMPLES[kind])
    model.save(tmp_path)
    has_no_class = family == "openai-gpt" and kind in ("tagging", "question_answering")
    assert check_saved(model, str(tmp_path), EXAMPLES[kind]) == ("ids" if has_no_class else "predictions")
    again = type(model).restore(str(tmp_path), model.task, model.setup, CPU)
    alone = [again.predict([example])[0] for example in EXAMPLES[kind]]
    for one, other in zip(together, alone, strict=True):
        assert one.keys() == other.keys()
        assert all(one[key] == pytest.approx(other[key], abs=1e-4) for key in one)


@pytest.mark.parametrize("family", ["bert", "roberta", "camembert", "electra", "gpt2"])
def test_plain_transformers_loads_the_export_and_agrees(models, family, tmp_path):
    model, _ = tuned(models(family), "classification")
    model.save(tmp_path)
    pipeline = transformers.pipeline("text-classification", str(tmp_path))
    for example, ours in zip(EXAMPLES["classification"], model.predict(EXAMPLES["classification"]), strict=True):
        theirs = pipeline({"text": example.texts[0], "text_pair": example.texts[1]})
        assert (theirs["label"], theirs["score"]) == (ours["prediction"], pytest.approx(ours["probability"], abs=1e-5))


def test_a_decoder_learns_gpt1s_inputs_in_both_orders(models):
    model, _ = opened(models("gpt2"), "regression")
    assert [model.tokenizer.decode(row.ids) for row in model.features(EXAMPLES["regression"])[0].rows] == [
        "<|start|>A cat sits<|delimiter|>A cat<|extract|>",
        "<|start|>A cat<|delimiter|>A cat sits<|extract|>",
    ]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_auxiliary_loss_is_half_the_language_models(models, family):
    model, data = opened(models(family), "classification", [Example(["A fine film"], "a"), Example(["No"], "b")])
    loader = TaskLoader(model, model.features(data.train), 0, with_language=True)
    (batch,) = loader.micro_batches(0, 32, 1)
    tensors = {name: torch.from_numpy(value) for name, value in batch.items()}
    ours = TaskLoss(model).eval()(tensors)["language"] / loader.label_counts(batch)["language"]
    whole = transformers.AutoModelForCausalLM.from_pretrained(models(family))
    if family == "gpt2":
        whole.lm_head.weight, whole.config.vocab_size = (
            model.network.model.get_input_embeddings().weight,
            len(model.tokenizer),
        )
    whole.set_input_embeddings(model.network.model.get_input_embeddings())
    is_text = (tensors["input_ids"] < len(model.tokenizer) - 3) & (tensors["attention_mask"] == 1)
    theirs = whole(tensors["input_ids"], labels=torch.where(is_text, tensors["input_ids"], -100)).loss
    assert ours.item() == pytest.approx(0.5 * theirs.item(), rel=1e-5)


@pytest.mark.parametrize(("family", "kind"), [("bert", "tagging"), ("gpt2", "relation"), ("t5", "classification")])
def test_a_frozen_model_stays_as_it_was_while_its_mix_learns(models, family, kind, tmp_path):
    before = opened(models(family), kind, frozen=True)[0].network.model.state_dict()
    model, record = tuned(models(family), kind, frozen=True, epochs=8)
    assert all(torch.equal(weight, before[name]) for name, weight in model.network.model.state_dict().items())
    assert model.network.own_head.mix.abs().min() > 0
    assert record["epochs"][-1]["loss"] < record["epochs"][0]["loss"]
    model.save(tmp_path)
    again = type(model).restore(str(tmp_path), model.task, model.setup, CPU)
    assert again.predict(EXAMPLES[kind]) == model.predict(EXAMPLES[kind])


@pytest.mark.parametrize("kind", EXAMPLES)
@pytest.mark.slow
def test_a_decoder_can_learn_each_kind_by_heart(models, kind):
    model, _ = tuned(models("llama"), kind, epochs=40, learning_rate=1e-2, dev=EXAMPLES[kind], max_length=128)
    scores = model.measure(EXAMPLES[kind], model.predict(EXAMPLES[kind]))
    assert min(scores.values()) == pytest.approx(1)


def test_a_reformer_is_scored_and_used_frozen(workshop, tmp_path):
    shape = {"axial_pos_shape": [8, 8], "axial_pos_embds_dim": [8, 8], "max_position_embeddings": 64}
    layers = {"attn_layers": ["local", "lsh"], "local_attn_chunk_length": 8, "lsh_attn_chunk_length": 8, "hash_seed": 0}
    tokenizer = workshop.prepared.stages["tokenizer"]["url"]
    folder = tiny_model(tmp_path, "reformer", tokenizer, "AutoModelForCausalLM", is_decoder=True, **shape, **layers)
    language = load_language_model(folder, None, 4, CPU)
    (found,) = language.score(language.document(0, language.builder.pieces([PASSAGE])[0], 8), 1)
    assert math.exp(-found.log_probability / found.tokens) == pytest.approx(len(language.tokenizer), rel=0.2)
    assert len(Generator(language, 3).generate(language.builder.pieces(["The", PASSAGE]))) == 2
    assert len(tuned(folder, "tagging", frozen=True)[0].predict(EXAMPLES["tagging"])[1]["prediction"]) == 42
    with pytest.raises(InputError, match="frozen: true"):
        opened(folder, "tagging")


@pytest.mark.parametrize("kind", ["classification", "regression", "multiple_choice", "question_answering"])
@pytest.mark.slow
def test_an_encoder_decoder_learns_to_write_its_answers(models, kind, tmp_path):
    head, data = opened(
        models("t5"), kind, epochs=100, learning_rate=1e-2, precision="fp32", prefix="task", max_length=48
    )
    data.format = TaskFormat(text=("first", "second"))
    model = head.task.model_class_for(models("t5")).open(models("t5"), head.task, data, 0, CPU)
    assert f"first: {data.train[0].texts[0]}" in model.tokenizer.decode(model.inputs(data.train)[0])
    untaught = model.predict(data.train)
    assert kind == "question_answering" or [line["prediction"] for line in untaught] == [None, None]
    assert max(model.measure(data.train, untaught).values()) < 1
    fine_tuning.fine_tune(model, data, Session(0, None))
    model.save(tmp_path)
    check_saved(model, str(tmp_path), data.train)
    again = model.task.model_class_for(str(tmp_path)).restore(str(tmp_path), model.task, model.setup, CPU)
    assert min(again.measure(data.train, again.predict(data.train)).values()) == pytest.approx(1)
    assert kind != "regression" or again.task.to_text(Example([], 3.27)) == "3.2"


def test_augmented_copies_differ_only_in_words_that_the_masked_model_offers(models):
    language, text = load_language_model(models("bert"), 32, 8, CPU), "the value of the Meuse, in 2024"
    augmenter = Augmenter(language, [text, "the list"])
    parts = re.split(r"(\w+)", text)
    offered = augmenter.candidates(parts)
    assert [parts[at] for at in sorted(offered)] == ["value", "of", "Meuse", "in"]
    assert {len(set(words)) for words in offered.values()} == {15}
    variants = [re.split(r"(\w+)", variant) for variant in augmenter.variants(text, 100, 0)]
    changes = [(at, word) for variant in variants for at, word in enumerate(variant) if word != parts[at]]
    assert all(word in offered[at] for at, word in changes)
    assert len(changes) / 400 == pytest.approx(0.4, abs=0.08)


@pytest.mark.parametrize(("family", "frozen"), [("bert", False), ("gpt2", False), ("bert", True)])
def test_bf16_trains_as_fp32_does(models, family, frozen):
    def losses(precision):
        model, data = opened(models(family), "question_answering", epochs=2, precision=precision, frozen=frozen)
        return [line["loss"] for line in fine_tuning.fine_tune(model, data, Session(0, None))["epochs"]]

    assert losses("fp32") != losses("bf16") == pytest.approx(losses("fp32"), rel=0.02)


def test_entity_types_are_sets(models):
    examples = [Example(["Ada ran"], ["person", "runner"], spans=[(0, 3)]), Example(["to Rome"], [], spans=[(3, 7)])]
    model, _ = tuned(models("llama"), "relation", examples, epochs=30, learning_rate=1e-2)
    assert [line["prediction"] for line in model.predict(examples)] == [["person", "runner"], []]


def test_each_layer_learns_more_slowly_than_the_one_above(models):
    before = opened(models("bert"), "classification")[0].network.model.state_dict()
    model, _ = tuned(models("bert"), "classification", layer_decay=0.5, learning_rate=1e-2, warmup_share=1)
    after = model.network.model.state_dict()
    names = ["bert.embeddings.LayerNorm", "bert.encoder.layer.0.output.dense", "bert.encoder.layer.1.output.dense"]
    # Adam's first step moves a weight by the rate itself.
    moved = [(after[f"{name}.bias"] - before[f"{name}.bias"]).abs().max().item() for name in [*names, "classifier"]]
    assert moved == pytest.approx([1e-2 / 16, 1e-2 / 8, 1e-2 / 4, 1e-2], rel=0.01)


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"albert"}))
def test_the_layers_of_every_family_are_found(models, family):
    model = opened(models(family), "classification")[0].network.model
    share = layer_shares(model, 0.5)
    assert share(model.get_input_embeddings().weight) == 1 / 16
    assert {share(weight) for weight in model.parameters()} == {1 / 16, 1 / 8, 1 / 4, 1}


def test_sparing_the_unseen_embeddings_changes_no_weight(models, monkeypatch):
    def learnt():
        return tuned(models("bert"), "tagging", epochs=3, weight_decay=0)[0].network.model.state_dict()

    before, spared = opened(models("bert"), "tagging")[0].network.model.state_dict(), learnt()
    monkeypatch.setattr(fine_tuning, "training_only_rows", lambda model, tokens: nullcontext())
    table = "bert.embeddings.word_embeddings.weight"
    assert (spared[table] - before[table]).abs().max() > 1e-3
    torch.testing.assert_close(spared, learnt(), atol=1e-5, rtol=0)


def test_the_best_epoch_is_kept_not_the_last(models):
    seen, scores = [], iter([0.2, 0.9, 0.5])
    model, data = opened(models("bert"), "regression", dev=EXAMPLES["regression"], epochs=3, learning_rate=1e-2)

    def score_of(_):
        seen.append(model.predict(data.dev))
        model.network.train()
        return next(scores)

    assert fine_tuning.fine_tune(model, data, Session(0, score_of))["best_epoch"] == 2
    assert seen[2] != model.predict(data.dev) == seen[1]


def test_the_size_of_a_pass_changes_nothing(models):
    first, second = (opened(models("llama"), "tagging", micro_batch_size=size) for size in (1, 32))
    losses = []
    for model, data in (first, second):
        loader = TaskLoader(model, model.features(data.train), 0, with_language=True)
        passes, criterion = loader.micro_batches(0, 32, 1), TaskLoss(model).eval()
        sums = [criterion({name: torch.from_numpy(value) for name, value in batch.items()}) for batch in passes]
        losses.append([sum(one[term].item() for one in sums) for term in sums[0]])
        losses[-1] += [sum(loader.label_counts(batch)[term] for batch in passes) for term in sums[0]]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_an_epoch_has_each_item_once(models):
    examples = [Example(["a " * (number % 7)], float(number)) for number in range(23)]
    model, data = opened(models("bert"), "regression", examples, batch_size=5, micro_batch_size=2)
    loader = TaskLoader(model, model.features(data.train), 0, with_language=False)
    order = [
        int(target)
        for step in range(10)
        for batch in loader.micro_batches(step * 5, 5, 1)
        for target in batch["targets"][:, 0]
    ]
    assert sorted(order[:23]) == sorted(order[23:]) == list(range(23))
    assert order[:23] != order[23:]


def test_a_batch_is_that_of_plain_shuffling_and_only_its_passes_go_by_length(models):
    examples = [Example(["a " * (number * 7 % 50)], float(number)) for number in range(96)]

    def steps(**keys):
        model, data = opened(models("bert"), "regression", examples, max_length=128, **keys)
        loader = TaskLoader(model, model.features(data.train), 0, with_language=False)
        passes = [loader.micro_batches(step * 32, 32, 1) for step in range(3)]
        members = [sorted(target for batch in own for target in batch["targets"][:, 0]) for own in passes]
        return members, sum(batch["input_ids"].size for own in passes for batch in own)

    (usual, tokens), (shuffled, padded_tokens) = steps(), steps(group_by_length=False)
    assert usual == shuffled
    assert tokens < 0.8 * padded_tokens


@pytest.mark.parametrize("kind", ["classification", "regression", "tagging", "question_answering"])
def test_a_loss_that_blows_up_and_stays_finite_is_a_divergence(models, kind):
    with pytest.raises(InputError, match=r"diverged: in epoch \d its loss was .* the task's `learning_rate`"):
        tuned(models("bert"), kind, EXAMPLES[kind] * 8, epochs=3, batch_size=3, learning_rate=5)


def test_scores_that_are_not_finite_give_no_answer(models):
    model, language = opened(models("bert"), "classification")[0], load_language_model(models("gpt2"), 32, 4, CPU)
    for network in (model.network.model, language.model):
        network.get_input_embeddings().weight.data.fill_(math.nan)
    for use in (
        lambda: model.predict(EXAMPLES["classification"]),
        lambda: language.score(language.document(0, [9, 10], 0), 1),
        lambda: Generator(language, 2).generate([[9]]),
    ):
        with pytest.raises(InputError, match="not finite"):
            use()


def test_divergence_names_the_tasks_own_key(models):
    with pytest.raises(InputError, match=r"not finite.*the task's `learning_rate`"):
        tuned(models("bert"), "regression", epochs=12, learning_rate=1e30)


@pytest.fixture(scope="module")
def tagger(models):
    return opened(models("bert"), "tagging", max_length=16)[0]


class TestLongInputs:
    @given(st.lists(st.sampled_from(["a", "the", "Antidisestablishmentarianism" * 3, "\u200b", "[SEP]"]), min_size=1))
    def test_every_word_gets_one_tag_from_its_own_first_piece(self, tagger, words):
        (found,) = tagger.windows([Example(words)])
        firsts = [(word, window.row.ids[at[0]]) for window in found for word, at in window.positions.items()]
        assert firsts == [(at, tagger.builder.pieces([f" {word}"])[0][0]) for at, word in enumerate(words)]
        assert all(not window.row.is_cut and window.row.ids.count(3) == 1 for window in found)

    @given(st.integers(0, 60), st.integers(1, 20), st.integers(0, 30))
    def test_windows_cover_everything(self, length, room, overlap):
        found = list(windows(length, room, overlap))
        assert {index for window in found for index in window} == set(range(length))
        assert all(len(window) <= room for window in found)
        assert len({window.stop for window in found}) == len(found)

    @given(st.integers(0, 20), st.integers(1, 20))
    def test_a_pair_is_cut_as_transformers_cuts_it(self, tagger, first, second):
        texts = [" the" * first, " of" * second]
        expected = tagger.tokenizer(*texts, truncation=True, max_length=16).input_ids
        assert InputBuilder(tagger.tokenizer, 16).frame(*tagger.builder.pieces(texts)).ids == expected

    def test_an_answer_is_taught_only_in_the_windows_that_hold_it(self, models):
        model, data = opened(models("bert"), "question_answering")
        items = model.features(data.train[:1])
        taught = [model.tokenizer.decode(row.ids[start : end + 1]) for (row,), (start, end), _ in items]
        assert {text.strip() for text in taught} == {"France", "[CLS]"}

    def test_markers_survive_however_far_apart(self, models):
        model, _ = opened(models("bert"), "relation")
        ((row,),) = model.rows([replace(EXAMPLES["relation"][0], spans=[(4, 9), (len(PASSAGE) - 5, len(PASSAGE) - 2)])])
        text = model.tokenizer.decode(row.ids)
        assert row.is_cut and "[HD] river[HD]" in text and "[TL] Sea[TL]" in text


@pytest.mark.parametrize("family", [family for family, (style, _) in FAMILIES.items() if style in ("masked", "causal")])
@torch.no_grad()
def test_likelihoods_are_those_of_the_whole_forward_pass(models, family):
    language = load_language_model(models(family), 16, 4, CPU)
    pieces, expected = language.builder.pieces(["The river rises"])[0], 0
    for index, piece in enumerate(pieces):
        masked = [2, *pieces[:index], 4, *pieces[index + 1 :], 3]
        ids, at = (masked, index + 1) if language.style == "masked" else ([2, *pieces[:index]], -1)
        expected += language.model(torch.tensor([ids])).logits[0, at].log_softmax(-1)[piece].item()
    long = language.builder.pieces([PASSAGE])[0]
    short, whole = language.score([*language.document(0, pieces, 4), *language.document(1, long, 4)], 2)
    assert short.log_probability == pytest.approx(expected, rel=1e-5)
    assert whole.tokens == len(long) > 3 * 16


@torch.no_grad()
def test_an_encoder_decoder_weighs_an_answer_as_its_own_loss_does(models):
    language = load_language_model(models("t5"), 32, 4, CPU)
    context, answer = language.builder.pieces(["The river rises in", " France"])
    (found,) = language.score(language.continuation(0, context, answer, []), 1)
    loss = language.model(torch.tensor([[2, *context, 3]]), labels=torch.tensor([answer])).loss
    assert found.log_probability == pytest.approx(-loss.item() * len(answer), rel=1e-5)


@pytest.mark.parametrize("family", ["openai-gpt", "gpt_neo", "llama", "t5"])
def test_samples_follow_from_the_seed_and_not_from_the_batch(models, family):
    def written(most_rows, seed):
        language = load_language_model(models(family), 32, most_rows, CPU)
        return Generator(language, 4, top_k=50, seed=seed).generate(
            language.builder.pieces(["The", PASSAGE, "It was a"])
        )

    assert written(1, seed=0) == written(8, seed=0) != written(8, seed=1)


def test_a_model_without_the_head_is_not_scored_with_a_random_one(models, tmp_path):
    with pytest.raises(InputError, match="has no head for SequenceClassification: give the task a `train` file"):
        opened(models("bert"), "classification", train=None)
    tuned(models("bert"), "classification")[0].save(tmp_path)
    with pytest.raises(InputError, match="cannot serve as a BertForMaskedLM"):
        load_language_model(str(tmp_path), None, 1, CPU)


def test_a_model_saved_in_half_precision_is_scored_in_fp32(models, tmp_path):
    model, _ = tuned(models("bert"), "classification")
    model.network.to(torch.bfloat16)
    model.save(tmp_path)
    again, _ = opened(str(tmp_path), "classification", train=None)
    assert again.score_rows(again.rows(EXAMPLES["classification"])[0])[0].dtype == np.float32


def test_roberta_keeps_its_first_positions_for_itself(models):
    model, _ = opened(models("roberta"), "classification", max_length=10_000)
    assert model.setup.max_length == task_models.longest_input(model.network.model, model.tokenizer) < 512
    assert model.predict([Example([PASSAGE * 20])])[0]["cut"]


def test_t5_tags_with_its_positions_and_learns_its_embeddings(workshop, tmp_path):
    settings = FAMILIES["t5"][1] | {"dropout_rate": 1e-9}
    folder = tiny_model(tmp_path, "t5", workshop.prepared.stages["tokenizer"]["url"], AUTO["seq2seq"], **settings)
    before = opened(folder, "tagging")[0].network.model.state_dict()
    after = tuned(folder, "tagging", epochs=2, weight_decay=0)[0].network.model.state_dict()
    assert [name for name in before if torch.equal(before[name], after[name])] == []


def test_a_head_for_choices_is_kept(workshop, tmp_path):
    folder = tiny_model(tmp_path, "bert", workshop.prepared.stages["tokenizer"]["url"], "AutoModelForMultipleChoice")
    stored = transformers.AutoModelForMultipleChoice.from_pretrained(folder).classifier.weight
    assert torch.equal(opened(folder, "multiple_choice")[0].network.model.classifier.weight, stored)


def test_an_encoder_decoder_is_scored_on_the_inputs_that_it_learnt(models, tmp_path):
    def as_text(folder, column, **keys):
        head, data = opened(models("t5"), "classification")
        data.format = TaskFormat(text=(column, "other"))
        return head.task.model_class_for(folder).open(folder, head.task.model_copy(update=keys), data, 0, CPU)

    taught = as_text(models("t5"), "review", prefix="mood")
    taught.save(tmp_path)
    examples = EXAMPLES["classification"]
    assert as_text(str(tmp_path), "text", train=None).inputs(examples) == taught.inputs(examples)
