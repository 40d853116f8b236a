from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from orchestrator.checkpoints import reader
from orchestrator.checkpoints.reader import Checkpoint
from orchestrator.errors import OrchestratorError
from orchestrator.export import checks
from orchestrator.models import loading
from orchestrator.models.loading import load_export
from orchestrator.tokenization.encoder import SentencePieceEncoder


@pytest.mark.parametrize(
    ("architecture", "how"),
    [
        ("bert", "{workers: 2, zero_stage: 3}"),
        ("modernbert", "{workers: 2, zero_stage: 2, precision: bf16, isolate_documents: true}"),
        ("gpt2", "{isolate_documents: true}"),
    ],
)
def test_pipelines_use_the_export(workshop, architecture, how):
    outcome = workshop.train(f"model.architecture={architecture}", f"train={how}", "train.steps=3", until=None)
    export = outcome.result("export")
    assert export.summary["checked"] == "logits"
    assert export.summary["logit_difference"] < (0.02 if "bf16" in how else 1e-5)
    assert len(outcome.result("report").summary["examples"]) == 3
    assert {"config.json", "model.safetensors", "tokenizer.json", "tokenizer.model"} <= set(export.files)
    if architecture == "gpt2":
        (written,) = transformers.pipeline("text-generation", export.url)("Returns the", max_new_tokens=3)
        assert written["generated_text"].startswith("Returns the")
    else:
        guess = transformers.pipeline("fill-mask", export.url)("Returns the [MASK] of a list.")[0]
        assert guess["sequence"] == f"Returns the{guess['token_str']} of a list."


@pytest.fixture(scope="module")
def trained(workshop):
    return workshop.train("train.steps=2")


@pytest.fixture
def export(workshop, trained):
    return lambda: workshop.train("train.steps=2", store=workshop.new_store(like=trained.config.store), until="export")


def test_a_model_too_large_for_a_worker_is_sharded_and_checked_by_checksum_and_says_so(export, monkeypatch):
    whole = transformers.AutoModelForMaskedLM.from_pretrained(export().stages["export"]["url"]).state_dict()
    monkeypatch.setattr(loading, "MOST_PARAMETERS_TO_LOAD", 0)
    monkeypatch.setattr(reader, "SHARD_BYTES", 100_000)
    outcome = export()
    url = outcome.stages["export"]["url"]
    assert "checksums" in outcome.notes[0]
    assert "checksum" in Path(url, "README.md").read_text()
    assert len(list(Path(url).glob("model-*.safetensors"))) > 3
    torch.testing.assert_close(load_export(url).state_dict(), whole, rtol=0, atol=0)


def test_wrong_weights_fail_the_export(export, monkeypatch):
    read = Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda *arguments: np.roll(read(*arguments), 1))
    with pytest.raises(OrchestratorError, match="logits differ"):
        export()


def test_a_missing_tensor_fails_the_export(export, monkeypatch):
    shapes = reader.exported_shapes
    monkeypatch.setattr(reader, "exported_shapes", lambda checkpoint: dict(list(shapes(checkpoint).items())[1:]))
    with pytest.raises(OrchestratorError, match="does not load whole"):
        export()


def test_a_wrong_tensor_fails_the_checksums(export):
    outcome = export()
    files, checkpoint = outcome.result("export").files, Checkpoint(outcome.training / "checkpoints/step-00000002")
    tensors = safetensors.numpy.load_file(files["model.safetensors"].url)
    tensors["cls.predictions.bias"] = tensors["cls.predictions.bias"] + 1
    safetensors.numpy.save_file(tensors, files["model.safetensors"].url)
    with pytest.raises(OrchestratorError, match=r"cls\.predictions\.bias"):
        checks.check_checksums(checkpoint, files)


def test_other_token_ids_fail_the_export(workshop, monkeypatch):
    cut = SentencePieceEncoder.__call__
    monkeypatch.setattr(SentencePieceEncoder, "__call__", lambda encoder, text: cut(encoder, text.lstrip()))
    with pytest.raises(OrchestratorError, match="other ids"):
        workshop.train("train.steps=1", "tokens.validation_share=0.1", until="export")
