"""The example of docs/extending.md. tests/cluster takes it through `ray job submit`."""

import os
import sys

import pytest

import orchestrator
from orchestrator import registry
from orchestrator.config.reference import reference
from orchestrator.errors import InputError
from orchestrator.pipeline.planning import make_plan
from tests.docs.pages import write_extending_example
from tests.support.resuming import resumes_as_unbroken


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    write_extending_example(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(registry, "_plugins", {})
    for name in [name for name in sys.modules if name.partition(".")[0] == "mylab"]:
        del sys.modules[name]
    return tmp_path


def training(*overrides):
    return make_plan(orchestrator.load("mine.yaml", overrides)).steps["train"].fingerprint


@pytest.mark.slow
def test_it_trains_resumes_in_another_layout_and_is_scored():
    overrides = ["train={steps: 4, learning_rate: 0.1, log_every: 1, precision: fp32}", "model.dropout=0"]
    resumed = resumes_as_unbroken(orchestrator.load("mine.yaml", overrides), zero_stage=3)
    assert "close_enough" in resumed.result("evaluate").summary["model"]["tasks"]["stars"]["metrics"]


def test_its_settings_are_checked_and_shown_in_the_reference():
    with pytest.raises(InputError, match=r"optimizer_settings\.momentun: unknown key; did you mean 'momentum'"):
        orchestrator.load("mine.yaml", ["train.optimizer_settings.momentun=0.5"])
    assert all(text in reference() for text in ("SGD with Nesterov momentum", "`smoothing`", "`tolerance`"))


def test_its_settings_and_its_code_are_in_the_fingerprint_unless_it_states_a_version(folder, monkeypatch):
    def after_an_edit():
        (file := folder / "mylab/optimizer.py").write_text(f"{file.read_text()}# An edit.\n")
        return training()

    assert len({training(), training("train.optimizer_settings.momentum=0.5"), after_an_edit()}) == 3
    monkeypatch.setattr(registry.find("optimizer", "mylab.optimizer:Momentum"), "version", 1)
    assert training() == after_an_edit()


def test_an_entry_point_gives_it_a_short_name(folder):
    (info := folder / "mylab-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mylab\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[orchestrator.optimizer]\nmomentum = mylab.optimizer:Momentum\n")
    sys.path.append(os.getcwd())
    registry._entry_points.cache_clear()
    try:
        assert orchestrator.load("mine.yaml", ["train.optimizer=momentum"]).train.chosen_optimizer.momentum == 0.8
    finally:
        registry._entry_points.cache_clear()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mylab.absent:Momentum", "cannot be imported: ModuleNotFoundError"),
        ("mylab.task:Rating", "is no optimizer"),
        ("adam", "did you mean 'adamw'"),
    ],
)
def test_a_wrong_name_is_refused(name, message):
    with pytest.raises(InputError, match=rf"train\.optimizer: .*{message}"):
        orchestrator.load("mine.yaml", [f"train.optimizer={name}"])
