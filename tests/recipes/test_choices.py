"""What the recipes say, without running them."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import orchestrator
from orchestrator.config.loading import recipes, shipped_configs
from orchestrator.errors import InputError
from orchestrator.models.building import empty_model
from orchestrator.pipeline.forecast import forecast
from orchestrator.training.estimates import planned_objective
from orchestrator.training.schedule import Schedule
from orchestrator.training.sizing import size_up
from tests.recipes.helpers import SHRUNK
from tests.support import command
from tests.support.hub import hub_model
from tests.support.training import execute

MILLIONS = {
    "bert": 109.5,
    "roberta": 125,
    "albert": 12,
    "mbert": 178,
    "bertje": 109,
    "robbert": 117,
    "camembert": 110,
    "flaubert": 138,
    "finbert": 124,
    "arabert": 136,
    "chinese-bert-wwm": 102,
    "alberto": 184,
    "biobert": 108.3,
    "gpt1": 117,
    "gpt2": 124,
    "gpt3": 125,
    "modernbert": 149,
    "electra": 110,
    "distilbert": 66,
    "tinybert": 14.5,
    "t5": 220,
    "xlnet": 117,
    "elmo": 93.6,
    "ernie": 114,
}


@pytest.mark.parametrize("name", MILLIONS)
def test_plan_gives_the_published_number_of_parameters(name, tmp_path):
    config = orchestrator.load(name, {"store": tmp_path})
    if published := config.model.pretrained or config.objective.other_models().get("teacher"):
        hub_model(published)
    # With no network, `plan` itself would want the weights in the cache. Its figure comes from this function.
    planned = size_up(config, {}) if published else forecast(config)
    assert planned["parameters"] == pytest.approx(MILLIONS[name] * 1e6, rel=0.05)
    assert planned["parameters"] == pytest.approx(config.published.parameters, rel=0.05)


def test_a_recipe_with_no_text_does_not_run(tmp_path):
    assert "a recipe brings no text" in forecast(orchestrator.load("bertje", {"store": tmp_path}))["warnings"][-1]
    with pytest.raises(InputError, match=r"corpus\.sources.*a recipe brings no text"):
        execute(orchestrator.load("bertje", {"store": tmp_path}))


@pytest.mark.parametrize(
    ("name", "published", "shrunk"),
    [
        ("bert", [(1, 256, 128), (900_001, 256, 512)], [(1, 8, 16), (19, 8, 64)]),
        ("finbert", [(1, 1120, 128), (900_001, 160, 512)], [(1, 8, 16), (19, 1, 64)]),
        ("arabert", [(1, 512, 128), (900_001, 128, 512)], [(1, 8, 16), (16, 2, 64)]),
        ("chinese-bert-wwm", [(1, 2560, 128), (100_001, 384, 512)], [(1, 8, 16), (11, 1, 64)]),
    ],
)
def test_phases_are_the_published_ones_and_shrink_with_the_run(name, published, shrunk):
    for overrides, expected in (((), published), ([key for key in SHRUNK if key.startswith("train.")], shrunk)):
        train = orchestrator.load(name, overrides).train
        assert [segment[:3] for segment in Schedule(train, train.steps).segments] == expected


def test_gpt3_ramps_and_warms_up_over_the_published_numbers_of_tokens():
    train = orchestrator.load("gpt3").train
    schedule = Schedule.of(train, 0)
    assert schedule.at(1).tokens_per_step == 32_768
    assert schedule.tokens_after(round(train.warmup_share * schedule.steps)) == pytest.approx(375e6, rel=0.1)
    assert schedule.tokens_after(round(train.batch_ramp.share * schedule.steps)) == pytest.approx(4e9, rel=0.1)


@pytest.mark.parametrize("name", [name for name, path in shipped_configs().items() if path.parent.name == "examples"])
def test_the_examples_load(name):
    assert orchestrator.load(name).corpus.sources


@pytest.mark.slow
def test_the_command_lists_all_and_compares_two(tmp_path):
    listed = {row["name"]: row for row in json.loads(command.orchestrator("recipes", "--json", cwd=tmp_path).stdout)}
    assert listed.keys() == recipes().keys() >= MILLIONS.keys()
    assert (listed["bertje"]["masking"], listed["bertje"]["sentence_task"]) == ("static word", "sop")
    lines = [
        line.split() for line in command.orchestrator("recipes", "bert", "albert", cwd=tmp_path).stdout.splitlines()
    ]
    assert ["objective.sentence_task", "nsp", "sop"] in lines
    assert ["objective.copies", "10", "40"] in lines
    assert not any(line[0] == "objective.masking" for line in lines)


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2", "dslim/bert-base-NER"]
)
@pytest.mark.slow
def test_continued_training_starts_from_the_published_weights(name, tmp_path):
    """They are stored without a prefix, without a head, and with another task's head."""
    from huggingface_hub import try_to_load_from_cache

    from orchestrator.steps.step import Result
    from orchestrator.store.folder import StoredFile, checksum

    config = orchestrator.load("quickstart", {"store": tmp_path, "model": None, "model.pretrained": hub_model(name)})
    published = transformers.AutoModel.from_pretrained(name).eval()
    stored = Result("", {"summary": {"config": published.config.to_dict()}})
    weights = Path(try_to_load_from_cache(name, "model.safetensors"))
    file = StoredFile(str(weights), weights.stat().st_size, checksum(weights.read_bytes()))
    vars(stored)["files"] = {"model.safetensors": file}
    objective = planned_objective(config, {"pretrained": stored})
    model, initial = empty_model(objective.spec.model_config).eval(), objective.spec.initial_weights(print)
    for key, weight in model.named_parameters("model"):
        weight.data = initial(key)
    ids = torch.arange(1000, 1016)[None]
    torch.testing.assert_close(model.base_model(ids).last_hidden_state, published(ids).last_hidden_state)
