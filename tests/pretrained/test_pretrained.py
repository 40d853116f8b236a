import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants

import orchestrator
from orchestrator.errors import InputError
from orchestrator.pipeline.fingerprints import record_of
from orchestrator.pretrained import config_of, pretrained_step
from orchestrator.steps.step import Result
from orchestrator.store.folder import Folder
from tests.support.hub import hub_model
from tests.support.jobs import build
from tests.support.training import execute

OLD_STORE = Path(__file__).parents[1] / "formats/version-1/store"
CHECKPOINT = next(OLD_STORE.glob("train/*/checkpoints/step-*"))


def step_of(source, weights=True, store="/nowhere"):
    return pretrained_step("model", str(source), "model.pretrained", "train", weights, store=store)


def fingerprint(source):
    return record_of(step := step_of(source), [], step.find_inputs(), step.version)["fingerprint"]


def fetch(source, folder, weights=True):
    return build(step_of(source, weights), orchestrator.load("quickstart", {"store": folder}), folder)


@pytest.fixture
def folder(tmp_path):
    return Path(fetch(CHECKPOINT, tmp_path / "pulled").url)


def test_a_run_its_export_and_its_checkpoint_give_the_same_model(workshop, tmp_path):
    outcome = workshop.train("train.steps=1", until="export")
    export = outcome.stages["export"]["url"]
    sources = [outcome.config.run_url, export, outcome.training.url_of("checkpoints/step-00000001")]
    expected = transformers.AutoModelForMaskedLM.from_pretrained(export).state_dict()
    for number, source in enumerate(sources):
        url = fetch(source, tmp_path / str(number)).url
        torch.testing.assert_close(transformers.AutoModelForMaskedLM.from_pretrained(url).state_dict(), expected)
        assert config_of(source, "/nowhere")["hidden_size"] == 32
    assert fingerprint(sources[0]) == fingerprint(export)


def test_a_folder_is_identified_by_content_and_only_safe_files_are_taken(folder, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "moved")
    for name in ("pytorch_model.bin", "modeling.py", "README.md"):
        (moved / name).write_text("other")
    assert fingerprint(moved) == fingerprint(folder)
    assert set(fetch(moved, tmp_path / "all").files) == {path.name for path in folder.glob("*.*")}
    assert "model.safetensors" not in fetch(moved, tmp_path / "few", weights=False).files
    (moved / "config.json").write_text("\ufeff" + (moved / "config.json").read_text())
    assert fingerprint(moved) != fingerprint(folder)
    assert transformers.AutoConfig.from_pretrained(fetch(moved, tmp_path / "marked").url).model_type == "bert"


def test_a_sharded_model_comes_from_a_bucket(folder, bucket, tmp_path):
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="5KB")
    for path in (tmp_path / "sharded").iterdir():
        Folder(bucket).write(f"m/{path.name}", path.read_bytes())
    url = fetch(f"{bucket}/m", tmp_path / "whole").url
    torch.testing.assert_close(transformers.AutoModelForMaskedLM.from_pretrained(url).state_dict(), model.state_dict())
    Folder(bucket).remove(f"m/{min((tmp_path / 'sharded').glob('model-*')).name}")
    with pytest.raises(InputError, match="lacks model-00001"):
        fetch(f"{bucket}/m", tmp_path / "partial")


def test_pickles_and_remote_code_are_refused(folder, tmp_path):
    (folder / "config.json").write_text(json.dumps({"model_type": "novel", "auto_map": {"AutoModel": "a.B"}}))
    with pytest.raises(InputError, match="own code"):
        fetch(folder, tmp_path)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"only as pytorch_model\.bin"):
        fetch(folder, tmp_path)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (OLD_STORE / "runs/example", "has not finished training"),
        (CHECKPOINT.with_name("step-00000009"), "is no kept checkpoint"),
        (OLD_STORE, "is no model, export, run or checkpoint"),
        ("nobody/nothing", "is no folder, and the Hugging Face hub"),
    ],
)
def test_a_wrong_source_is_blamed_on_its_key(source, cause, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=cause) as caught:
        step_of(source).find_inputs()
    assert caught.value.key == "model.pretrained"


def test_a_folder_beside_the_config_wins_over_a_name(tmp_path):
    (tmp_path / "own.yaml").write_text("tokenizer: {pretrained: models/bert}")
    assert orchestrator.load(tmp_path / "own.yaml").tokenizer.pretrained == "models/bert"
    (tmp_path / "models/bert").mkdir(parents=True)
    assert orchestrator.load(tmp_path / "own.yaml").places()["tokenizer.pretrained"] == f"{tmp_path}/models/bert"


def test_a_name_resolves_from_the_store_with_no_hub_and_no_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    name = hub_model("google-bert/bert-base-cased")
    (tmp_path / "own.yaml").write_text(f"{{store: store, tokenizer: {{pretrained: {name}}}}}")
    first = execute(orchestrator.load(tmp_path / "own.yaml"))
    commit = Result.open(first.stages["tokenizer"]["url"]).summary["pretrained"]["commit"]

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    for source in (name, f"{name}@{commit}"):
        again = execute(orchestrator.load(tmp_path / "own.yaml", ["name=again", f"tokenizer.pretrained={source}"]))
        assert again.stages["tokenizer"] == first.stages["tokenizer"] | {"cached": True, "seconds": 0}
    assert config_of(name, first.config.store)["vocab_size"] == 28996
    with pytest.raises(InputError, match="neither the store nor the hub's cache"):
        step_of(name, store=first.config.store).find_inputs()  # Only its tokenizer was fetched.
