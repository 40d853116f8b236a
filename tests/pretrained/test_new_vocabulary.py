"""Moving a pretrained model to another vocabulary."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

import orchestrator
from orchestrator.data.shards import pack_shard
from orchestrator.errors import InputError
from orchestrator.models import loading, new_vocabulary
from orchestrator.pipeline import graph
from orchestrator.pipeline.forecast import forecast
from orchestrator.pipeline.planning import make_plan
from orchestrator.steps.step import Lock, Result, describe_files
from orchestrator.store.folder import Folder
from orchestrator.tokenization.pieces import Pieces
from orchestrator.tokenization.text import Vocabulary
from orchestrator.training.estimates import planned_objective
from tests.objectives.helpers import LearnerSetup
from tests.support.hub import hub_model
from tests.support.jobs import InProcess
from tests.support.resuming import resumes_as_unbroken
from tests.support.training import execute

WORDPIECE, BYTES, SENTENCEPIECE = (
    "google-bert/bert-base-cased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
)


def tokenizer_of(name):
    return transformers.AutoTokenizer.from_pretrained(hub_model(name))


@pytest.mark.parametrize("name", [WORDPIECE, BYTES, SENTENCEPIECE])
def test_old_pieces_spell_a_new_one_and_start_a_word_only_where_it_does(name):
    tokenizer = tokenizer_of(name)
    pieces = Pieces(tokenizer.backend_tokenizer)
    for text in (" house", "ing", " onwaarschijnlijk", "schijnlijk", ",", " één", "heid."):
        found = tokenizer.convert_ids_to_tokens(pieces.cut(text.encode()))
        assert b"".join(map(pieces.spelling, found)).decode() == text, found
    assert pieces.cut(b" onwaarschijnlijk") == tokenizer(" onwaarschijnlijk", add_special_tokens=False).input_ids
    assert len(pieces.cut("語".encode()[:1])) == (name == BYTES)


def saved(folder, model_type, tokenizer, auto_class="AutoModelForMaskedLM", **keys):
    """A model with random weights, and a published tokenizer."""
    tokenizer = tokenizer_of(tokenizer)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **shape, **keys)
    torch.manual_seed(0)
    model = getattr(transformers, auto_class).from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def moving(source):
    return ["model=null", f"model.pretrained={source}", "tokenizer.vocab_size=600"]


class NoTraining(InProcess):
    def run_ranks(self, function, workers, poll, timeout):
        raise KeyError("training starts")


def moved(workshop, source, *overrides):
    """The learner as training would find it, and the results that it starts from."""
    config = workshop.config(*moving(source), *overrides)
    with pytest.raises(KeyError, match="training starts"):
        execute(config, "train", compute=NoTraining())
    finished = {name: planned.result for name, planned in make_plan(config).steps.items()}
    return LearnerSetup(workshop, *moving(source), *overrides, finished=finished), finished


def test_shared_tokens_mean_what_they_did_though_the_padding_id_moves_the_positions(workshop, tmp_path):
    old, theirs = saved(tmp_path, "roberta", BYTES, max_position_embeddings=66)
    setup, finished = moved(workshop, tmp_path)
    ours, config = Tokenizer.from_buffer(finished["tokenizer"].files["tokenizer.json"].read()), setup.model.config
    assert (config.vocab_size, config.pad_token_id, config.bos_token_id, config.eos_token_id) == (600, 0, 2, 3)
    assert setup.objective.spec.architecture.longest_input(config) == 64
    text = " the[MASK] of a"
    before = torch.tensor([theirs(text.replace("[MASK]", "<mask>")).input_ids])
    after = torch.tensor([ours.encode(text).ids])
    torch.testing.assert_close(setup.model.eval().base_model(after)[0], old.base_model(before)[0])
    assert forecast(setup.config)["parameters"] == setup.model.num_parameters() < old.num_parameters()


def test_an_untied_head_moves_by_itself_and_a_model_too_large_to_load_still_moves(workshop, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "MOST_PARAMETERS_TO_LOAD", 0)
    monkeypatch.setattr(new_vocabulary, "_LEAST_COUNT", 10**9)  # No token has neighbours.
    old, theirs = saved(tmp_path, "llama", WORDPIECE, "AutoModelForCausalLM")
    setup, finished = moved(workshop, tmp_path)
    assert not finished["embeddings"].summary["calibrated"]
    ours = Tokenizer.from_buffer(finished["tokenizer"].files["tokenizer.json"].read()).get_vocab()
    piece = next(piece for piece in sorted(ours) if piece[0] == "▁" and len(theirs.tokenize(piece[1:])) == 2)
    parts = theirs.tokenize(piece[1:])
    lengths = torch.tensor([float(len(part.removeprefix("##"))) for part in parts])
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(model, layer)().weight for model in (old, setup.model))
        assert torch.equal(after[ours["▁the"]], before[theirs.vocab["the"]])
        assert torch.equal(after[ours["[SEP]"]], before[theirs.sep_token_id])
        expected = lengths / lengths.sum() @ before[theirs.convert_tokens_to_ids(parts)]
        torch.testing.assert_close(after[ours[piece]], expected)


def test_a_new_token_takes_after_the_shared_one_that_is_used_as_it_is(tmp_path):
    # Tokens 7 and 8 stand between 5 and 6, and token 9 between 6 and 5. Only 8 is new, and 11 is too rare.
    text = np.array([[5, middle, 6, 9] for middle in [7, 8] * 50 + [11]], np.uint16).ravel()
    folder = Folder(str(tmp_path))
    folder.write("shard", pack_shard(text, np.array([0]), text > 0, text > 0))
    part = {"name": "shard", "source": 0, "language": "nl", "start": 0, "stop": len(text)}
    summary = {"format": 1, "parts": {"train": [part]}}
    tokens = Result(folder.url, {"summary": summary, "files": describe_files(folder.written)})
    spelt = [{1: 0.5, 2: 0.5} if number in (8, 11) else {100 + number: 1.0} for number in range(300)]
    mixed = new_vocabulary._with_neighbours(spelt, tokens, Vocabulary(300))
    assert max(mixed[8], key=mixed[8].get) == 107
    assert sum(mixed[8].values()) == pytest.approx(1)
    assert mixed[:8] + mixed[9:] == spelt[:8] + spelt[9:]


def test_even_a_model_that_knows_nothing_starts_at_the_corpus_frequencies(workshop, tmp_path):
    saved(tmp_path, "bert", WORDPIECE)
    ours, _ = moved(workshop, tmp_path)
    tokens = {"tokens": workshop.prepared.result("tokens")}
    unigram = LearnerSetup(workshop, "model.output_bias=frequencies", finished=tokens).loss().item()
    assert ours.loss().item() == pytest.approx(unigram, abs=0.05)
    assert unigram < LearnerSetup(workshop).loss().item() - 0.5


@pytest.mark.parametrize(
    "model",
    [
        "architecture: gpt2",
        "architecture: qwen2, config: null",
        "architecture: modernbert, config: {decoder_bias: false}",
    ],
)
def test_a_head_without_a_bias_is_refused_before_any_work(workshop, model):
    with pytest.raises(InputError, match=r"model\.output_bias: .* has no bias in its output layer"):
        execute(workshop.config(f"model={{{model}, output_bias: frequencies}}"), compute=NoTraining())


@pytest.mark.slow
def test_a_named_tokenizer_with_the_same_pieces_moves_nothing_and_an_older_run_of_it_is_kept(
    workshop, tmp_path, monkeypatch
):
    saved(tmp_path, "bert", WORDPIECE)
    named = ["model=null", "tokenizer=null", f"model.pretrained={tmp_path}", f"tokenizer.pretrained={tmp_path}"]
    config = workshop.config(*named, "train.steps=1")
    assert config.model.new_vocabulary
    with monkeypatch.context() as earlier:
        earlier.setattr(graph, "train_step", lambda *given, now=graph.train_step: replace(now(*given), version=0))
        unmoved = config.model_copy(update={"model": config.model.model_copy(update={"new_vocabulary": False})})
        execute(unmoved, "train")
    assert not make_plan(config, "train").missing
    assert Lock.read(config.run_url).steps["train"]["version"] == 0

    with pytest.raises(KeyError, match="training starts"):
        execute(config, "train", restart=True, compute=NoTraining())
    finished = {name: planned.result for name, planned in make_plan(config).steps.items()}
    assert not finished["embeddings"].files
    assert planned_objective(config, finished).spec.model_config.vocab_size == 28996


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "tokenizer", "auto_class", "kind"),
    [
        ("bert", WORDPIECE, "AutoModelForMaskedLM", "byte_bpe"),
        ("qwen2", BYTES, "AutoModelForCausalLM", "wordpiece"),
    ],
)
def test_it_trains_at_zero_3_and_exports(workshop, tmp_path, model_type, tokenizer, auto_class, kind):
    keys = {"num_key_value_heads": 1} if model_type == "qwen2" else {}
    saved(tmp_path, model_type, tokenizer, auto_class, **keys)
    how = "train={steps: 4, workers: 2, zero_stage: 3, embeddings_first_share: 0.25}"
    config = workshop.config(*moving(tmp_path), f"tokenizer.kind={kind}", "model.dropout=0", how)
    export = resumes_as_unbroken(config, zero_stage=0).result("export")
    assert export.summary["logit_difference"] < 1e-5
    assert json.loads(export.files["config.json"].read())["vocab_size"] == 600
    assert "moved to a new vocabulary" in Path(export.url, "README.md").read_text()
    inputs = transformers.AutoTokenizer.from_pretrained(export.url)("a", "b")
    assert ("token_type_ids" in inputs) == (model_type == "bert")


@pytest.mark.slow
def test_a_decoder_with_no_output_bias_is_calibrated_too(workshop, monkeypatch):
    def loss():
        return moved(workshop, hub_model("distilbert/distilgpt2"), "model.dropout=0")[0].loss().item()

    monkeypatch.setattr(new_vocabulary, "_SEQUENCES", 16)
    calibrated = loss()
    monkeypatch.setattr(loading, "MOST_PARAMETERS_TO_LOAD", 0)
    assert calibrated < loss() - 0.3


def test_a_trimmed_vocabulary_comes_from_the_model_and_leaves_it_more_of_its_embeddings(workshop, tmp_path):
    def shared(kind, tokenizer):
        saved(folder := tmp_path / tokenizer, "bert", tokenizer)
        finished = moved(workshop, folder, f"tokenizer.kind={kind}")[1]
        return finished["embeddings"].summary["shared"], finished["tokenizer"].files["tokenizer.json"].read()

    (trimmed, pieces), (afresh, _) = shared("trimmed_wordpiece", WORDPIECE), shared("wordpiece", WORDPIECE)
    assert trimmed > 0.9 * 600 > afresh
    assert pieces != shared("trimmed_wordpiece", BYTES)[1]
    with pytest.raises(InputError, match=r"tokenizer\.kind: trimmed_wordpiece needs a model\.pretrained"):
        workshop.config("tokenizer.kind=trimmed_wordpiece")


def test_the_recipe_needs_only_text_and_takes_another_model():
    for overrides in ([], ["model.pretrained=FacebookAI/xlm-roberta-base"]):
        config = orchestrator.load("adapt", ["corpus.sources=[/text]", *overrides])
        assert "embeddings" in [step.name for step in graph.steps_of(config)]


@pytest.mark.parametrize(
    ("model_type", "tokenizer", "auto_class", "keys"),
    [
        ("t5", "google-t5/t5-small", "AutoModelForSeq2SeqLM", {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 1}),
        ("electra", WORDPIECE, "AutoModelForPreTraining", {}),
        ("albert", WORDPIECE, "AutoModel", {}),
    ],
)
def test_other_objectives_and_a_model_without_its_head_move_too(
    workshop, tmp_path, model_type, tokenizer, auto_class, keys
):
    old, theirs = saved(tmp_path, model_type, tokenizer, auto_class, **keys)
    setup, finished = moved(workshop, tmp_path, "tokenizer={kind: word_bpe, sentinels: 10}")
    ours = Tokenizer.from_buffer(finished["tokenizer"].files["tokenizer.json"].read()).get_vocab()
    before, after = (model.get_input_embeddings().weight for model in (old, setup.model))
    pairs = {"the</w>": "▁the", "<extra_id_3>": "<extra_id_3>"} if model_type == "t5" else {"the</w>": "the"}
    assert all(torch.equal(after[ours[new]], before[theirs.vocab[piece]]) for new, piece in pairs.items())
    assert setup.loss().isfinite()


def test_a_student_moves_to_its_teachers_vocabulary(workshop, tmp_path):
    saved(tmp_path / "student", "roberta", BYTES)
    saved(tmp_path / "teacher", "bert", WORDPIECE)
    taught = [f"objective={{kind: distillation, teacher: {tmp_path}/teacher}}"]
    with pytest.raises(InputError, match=r"objective\.teacher brings a tokenizer"):
        workshop.config(*moving(tmp_path / "student"), *taught)
    setup, _ = moved(workshop, tmp_path / "student", *taught, "tokenizer=null", "model.new_vocabulary=true")
    assert setup.model.config.vocab_size == 28996
