"""A user's objective and architecture, each one file, and how the config chooses an objective."""

import subprocess
import sys

import pytest
import torch
import transformers

import orchestrator
from orchestrator import plugins, registry
from orchestrator.errors import InputError
from orchestrator.models.loading import StoredModel
from orchestrator.objectives.base import objective_of
from orchestrator.tokenization.text import Vocabulary
from tests.objectives.helpers import LearnerSetup
from tests.support.resuming import resumes_as_unbroken

SMOOTHED = "objective.kind=tests.support.plugin.objective:SmoothedMaskedLM"
MISTRAL = "model.architecture=tests.support.plugin.architecture:Mistral"


@pytest.mark.parametrize(
    ("choice", "auto", "key"),
    [
        (SMOOTHED, "AutoModelForMaskedLM", "objective.code"),
        pytest.param(MISTRAL, "AutoModelForCausalLM", "model.code", marks=pytest.mark.slow),
    ],
)
def test_it_trains_on_two_ranks_resumes_and_is_exported(workshop, choice, auto, key):
    resumed = resumes_as_unbroken(workshop.config(choice, "train={steps: 4, workers: 2, zero_stage: 2}"))
    assert resumed.result("export").summary["logit_difference"] < 1e-5
    assert getattr(transformers, auto).from_pretrained(resumed.stages["export"]["url"])
    assert resumed.result("train").manifest["settings"][key]


def test_its_own_setting_is_checked_and_changes_the_loss(workshop):
    plain, none, some = (
        LearnerSetup(workshop, *overrides).loss()
        for overrides in ([], [SMOOTHED, "objective.smoothing=0"], [SMOOTHED, "objective.smoothing=0.5"])
    )
    torch.testing.assert_close(none, plain)
    assert some != none
    for wrong, message in {"objective.smoothing=2": "less than 1", "model.architecture=gpt2": "trains with"}.items():
        with pytest.raises(InputError, match=message):
            LearnerSetup(workshop, SMOOTHED, wrong)


def continuing(published, *overrides):
    config = orchestrator.load("quickstart", ["model=null", "model.pretrained=some/model", *overrides])
    models = {"pretrained": StoredModel("model.pretrained", published.to_dict())}
    return config.objective, objective_of(config, Vocabulary(1000, sentinels=100), models)


def test_a_pretrained_model_decides_the_kind_and_gets_its_settings():
    undecided, objective = continuing(transformers.T5Config(), "objective.mean_span=5")
    assert (undecided.kind, objective.kind, objective.mean_span) == (None, "span_corruption", 5)
    assert undecided.identity("objective")["objective.mean_span"] == 5
    with pytest.raises(InputError, match="greater than or equal to 1"):
        continuing(transformers.T5Config(), "objective.mean_span=0")
    with pytest.raises(InputError, match="with 'clm' it must be none"):
        continuing(transformers.GPT2Config(), "objective.sentence_task=nsp")


def test_no_component_imports_a_heavy_library_with_the_config():
    lookups = [(group, name) for group in ("architecture", "objective") for name in registry.BUILT_IN[group]]
    program = f"""
import sys
from orchestrator import registry
for lookup in {lookups}:
    registry.find(*lookup)
assert not sys.modules.keys() & {{"torch", "transformers", "ray", "numba"}}
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_public_name_exists():
    assert all(getattr(plugins, name) is not None for name in plugins.__all__)
