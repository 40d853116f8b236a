"""One flipped bit in a finished model is an error that names the file, for whoever reads it."""

import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.cli.predict import predict
from orchestrator.cli.results import pull
from orchestrator.errors import DamagedError
from orchestrator.evaluation.models import local_folder
from orchestrator.models.loading import StoredModel
from orchestrator.steps.step import Result
from tests.evaluation.helpers import Evaluation, config_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def finished(workshop, tmp_path_factory):
    file = tmp_path_factory.mktemp("task") / "reviews.tsv"
    file.write_text("text\tlabel\nfine\tgood\ndull\tbad\n")
    task = {"kind": "classification", "train": str(file), "test": str(file), "epochs": 1}
    return Evaluation(workshop.config("train.steps=2", "train.workers=1", f"evaluate.tasks.mood={task}")), task


@pytest.fixture
def store(finished, tmp_path):
    return Path(shutil.copytree(finished[0].config.store, tmp_path / "copy"))


def flip(store, pattern):
    (path,) = store.glob(pattern)
    content = bytearray(path.read_bytes())
    content[-5] ^= 0x40
    path.write_bytes(content)
    return path, pytest.raises(DamagedError, match=f"{path} is damaged")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_readers_of_an_export(finished, store, name, tmp_path):
    (path, damaged), (run,) = flip(store, f"export/*/{name}"), (store / "runs").iterdir()
    with damaged:
        predict(str(run), ["a [MASK]"])
    with damaged:
        orchestrator.load_model(path.parent)
    with damaged, local_folder(Result.open(str(path.parent))):
        pass
    for source in (run, path.parent):
        with damaged:
            Evaluation(config_for(tmp_path, source, {"mood": finished[1]}))
    if name.endswith(".safetensors"):
        with damaged:
            StoredModel("model.pretrained", {}, Result.open(str(path.parent)).files).has("any")


def test_readers_of_a_trial(finished, store, tmp_path):
    (path, damaged), (run,) = flip(store, "trial/*/model/model.safetensors"), (store / "runs").iterdir()
    with damaged:
        predict(str(run), ["fine"])
    with damaged:
        orchestrator.load_model(path.parent)
    with damaged:
        Evaluation(config_for(tmp_path, path.parent, {"mood": finished[1]}))


def test_pulling_a_checkpoint(store, tmp_path):
    (_, damaged), (run,) = flip(store, "train/*/model/tokenizer.json"), (store / "runs").iterdir()
    with damaged:
        pull(str(run), tmp_path / "pulled")


def test_a_copy_of_an_export_may_have_another_card(store):
    (export,) = (store / "export").iterdir()
    (export / "README.md").write_text("My model")
    assert orchestrator.load_model(export)
