"""Which configs move a pretrained model to a new vocabulary, and that they still do once they are saved."""

import json

import pytest
import yaml

import orchestrator
from orchestrator.config import loading
from orchestrator.config.schema import Config
from orchestrator.config.validation import require_files
from orchestrator.errors import InputError
from orchestrator.export.run_facts import _reproducing
from orchestrator.launch.submit import resolved
from orchestrator.pipeline.graph import steps_of
from orchestrator.studies.design import derive

BESIDE = "{extends: bert, model: {pretrained: gpt2}, tokenizer: {vocab_size: 900}}"
INHERITED = "{extends: bert, model: {pretrained: gpt2}}"


def load(folder, text, *overrides):
    (folder / "mine.yaml").write_text(text)
    return orchestrator.load(folder / "mine.yaml", ["corpus.sources=[/text]", *overrides])


def learns_a_tokenizer(config):
    return next(step for step in steps_of(config) if step.name == "tokenizer").build.endswith("train_tokenizer")


@pytest.mark.parametrize(
    ("text", "overrides", "moves"),
    [
        (BESIDE, [], True),
        (BESIDE, ["model.pretrained=other"], True),
        (BESIDE, ["tokenizer=null"], False),
        (BESIDE, ["model.new_vocabulary=false"], False),
        (INHERITED, [], False),
        (INHERITED, ["tokenizer.vocab_size=900"], True),
        (INHERITED, ["model.new_vocabulary=true"], True),
        ("extends: bert", ["model.pretrained=gpt2"], False),
        ("{extends: biobert, tokenizer: {}}", [], False),
        ("{extends: biobert, tokenizer: {kind: unigram}}", [], True),
    ],
)
def test_only_a_tokenizer_that_is_written_for_the_model_is_new(tmp_path, text, overrides, moves):
    config = load(tmp_path, text, *overrides)
    locked = json.loads(config.model_dump_json())
    saved = [Config.model_validate(locked), Config.model_validate(resolved(config)), derive(config, {"seed": 1}, {})]
    saved.append(load(tmp_path, yaml.safe_dump(_reproducing(locked))))
    assert [learns_a_tokenizer(one) for one in (config, *saved)] == [moves] * 5


def test_a_lock_from_before_the_setting_keeps_the_models_tokenizer(tmp_path):
    locked = json.loads(load(tmp_path, INHERITED).model_dump_json())
    del locked["model"]["new_vocabulary"]
    assert not learns_a_tokenizer(Config.model_validate(locked))


def test_a_studys_variants_decide_anew(tmp_path):
    assert learns_a_tokenizer(derive(load(tmp_path, INHERITED), {"tokenizer.vocab_size": 900}, {}))
    assert learns_a_tokenizer(derive(load(tmp_path, BESIDE), {"model.pretrained": "other"}, {}))
    assert not learns_a_tokenizer(derive(load(tmp_path, BESIDE), {"tokenizer": None}, {}))
    assert not derive(load(tmp_path, BESIDE), {"model.architecture": "bert"}, {}).model.new_vocabulary


def test_without_training_nothing_moves(tmp_path):
    with pytest.raises(InputError, match=r"tokenizer\.vocab_size: has no effect, .* unless `train` moves it"):
        load(tmp_path, "{model: {pretrained: gpt2}, tokenizer: {vocab_size: 900}}")


def test_a_recipe_needs_no_published_model_to_load_without_text(tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    for name in ("recipes/ours.yaml", "no-recipe.yaml"):
        (tmp_path / name).write_text("{corpus: {filters: []}, train: {steps: 1}}")
    monkeypatch.setattr(loading, "shipped_folder", lambda: tmp_path)
    with pytest.raises(InputError, match="a recipe brings no text"):
        require_files(loading.recipes()["ours"])
    with pytest.raises(InputError, match=r"needs at least one source$"):
        orchestrator.load("no-recipe")
