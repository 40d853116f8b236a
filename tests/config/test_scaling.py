"""`auto`, in the recipes `encoder` and `decoder`."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orchestrator
from orchestrator.config import scaling
from orchestrator.errors import InputError
from orchestrator.launch.submit import resolved
from orchestrator.studies.design import derive
from orchestrator.training.schedule import Schedule
from orchestrator.training.sizing import size_up
from tests.support.cli import status_of


def values(config):
    return {key.rpartition(".")[2]: choice.value for key, choice in config.automatic.items()}


def test_plan_shows_what_was_chosen(tmp_path, capfd):
    command = ["plan", "encoder", f"store={tmp_path}", "train.tokens=5e9"]
    assert status_of([*command, "--json"]) == 0
    chosen = {key: choice["value"] for key, choice in json.loads(capfd.readouterr().out)["auto"].items()}
    # An unfinished run resumes only for as long as these stay.
    assert chosen == {
        "model.size": "base",
        "model.config.initializer_range": 0.025,
        "model.config.local_attention": 128,
        "tokenizer.vocab_size": 32_000,
        "train.sequence_length": 1024,
        "train.batch_size": 128,
        "train.learning_rate": 0.0012,
        "train.weight_decay": 0.037,
    }
    assert status_of(command) == 0
    lines = [line.split()[:2] for line in capfd.readouterr().out.splitlines()]
    assert all([key, str(value)] in lines for key, value in chosen.items())


@pytest.mark.parametrize("recipe", ["encoder", "decoder"])
@pytest.mark.parametrize("size", ["mini", "small", "base", "large"])
def test_a_size_is_chosen_once_the_budget_has_about_20_tokens_for_each_parameter(recipe, size):
    least = int(scaling._LEAST_TOKENS[size])
    config = orchestrator.load(recipe, {"train.tokens": least})
    assert config.model.size == size != orchestrator.load(recipe, {"train.tokens": least - 1}).model.size
    assert 15 < least / size_up(config, {})["parameters"] < 35


@given(st.integers(1, 1_000_000), st.sampled_from(["tiny", "small", "base"]))
@settings(max_examples=15, deadline=None, derandomize=True)
def test_a_budget_in_steps_and_the_same_in_tokens_get_one_batch_size(steps, size):
    by_steps = orchestrator.load("encoder", {"train.steps": steps, "model.size": size})
    tokens = Schedule(by_steps.train, steps).tokens_after(steps)
    assert values(orchestrator.load("encoder", {"train.tokens": tokens, "model.size": size})) == values(by_steps)


def test_what_is_given_stays_and_the_rest_follows_it():
    config = orchestrator.load("encoder", ["train={tokens: 1e8, sequence_length: 16}", "model.config.hidden_size=512"])
    assert config.train.batch_size * 16 == 16_384
    assert config.train.learning_rate == orchestrator.load("encoder", ["model.size=small"]).train.learning_rate
    assert "sequence_length" not in values(config)


@pytest.mark.parametrize("given", ["tokens: 1e7", "steps: 5000", "tokens: 1e9, batch_size: 8, learning_rate: 1e-4"])
def test_weights_decay_by_as_much_over_any_run(given):
    train = orchestrator.load("encoder", [f"train={{{given}}}"]).train
    steps = train.steps or train.tokens / (train.batch_size * train.sequence_length)
    assert train.weight_decay * train.learning_rate * steps == pytest.approx(1.7, rel=0.05)
    assert orchestrator.load("encoder", ["train.steps=3"]).train.weight_decay == 0.5


def test_another_model_gets_only_what_suits_it():
    assert "local_attention" not in orchestrator.load("encoder", ["model.architecture=bert"]).model.config
    continued = orchestrator.load("encoder", ["model.pretrained=some/model"])
    assert (continued.automatic, continued.model.config, continued.model.new_vocabulary) == ({}, {}, False)


def test_a_study_chooses_again_for_another_size_and_not_for_another_budget():
    base = derive(orchestrator.load("encoder", ["train.tokens=1e6"]), {"train.sequence_length": 32}, {})
    wider = derive(base, {"model.size": "mini"}, {})
    assert wider.train.learning_rate == pytest.approx(base.train.learning_rate / 2)
    assert (wider.model.size, wider.train.sequence_length) == ("mini", 32)
    longer = derive(base, {"train.tokens": 10**10}, {})
    assert (longer.model, longer.train.batch_size) == (base.model, base.train.batch_size)


def test_a_submitted_config_has_the_values(tmp_path):
    config = orchestrator.load("encoder", {"corpus.sources": ["a.txt"], "train.tokens": 10**9})
    (file := tmp_path / "job.yaml").write_text(json.dumps(resolved(config)))
    again = orchestrator.load(file)
    assert (again.model, again.tokenizer, again.train) == (config.model, config.tokenizer, config.train)


def test_a_mistake_beside_auto_is_the_only_one_reported():
    with pytest.raises(InputError, match=r"^override train\.steps=few: train\.steps: [^\n]*$"):
        orchestrator.load("encoder", ["train.steps=few"])
