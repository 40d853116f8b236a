import math

import numpy as np
import pytest
import torch
import transformers

from orchestrator.data.loader import DataLoader
from orchestrator.errors import InputError
from orchestrator.objectives.base import objective_of
from orchestrator.store.cache import FileCache, view_tensors
from orchestrator.tokenization.text import Vocabulary


@pytest.fixture(scope="module")
def outcome(workshop):
    settings = "train={steps: 11, log_every: 3, validate_every: 5, validation_sequences: 9, workers: 2}"
    return workshop.train(settings, "model={architecture: gpt2, dropout: 0.3}", until="export")


def test_logged_and_validated_steps_have_a_line(outcome):
    assert outcome.column("step") == [3, 5, 6, 9, 10, 11]
    assert [loss is not None for loss in outcome.column("validation_loss")] == [False, True, False, False, True, True]
    assert outcome.column("tokens")[-1] == 11 * 8 * 32


def test_the_rate_is_of_all_workers_and_by_the_wall_clock(outcome):
    seconds = np.diff(outcome.column("tokens")) / outcome.column("tokens_per_second")[1:]
    assert seconds.sum() == pytest.approx(np.ptp(outcome.column("time")), abs=0.05)
    assert all(0 <= share < 1 for share in outcome.column("data_wait_share"))
    assert set(outcome.column("mfu")) == {None}  # A CPU has no peak to go by.


def test_validation_figures_equal_those_of_the_export_in_plain_transformers(outcome, tmp_path):
    url, tokens = outcome.stages["export"]["url"], outcome.result("tokens")
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(url),
        transformers.AutoTokenizer.from_pretrained(url),
    )
    loader = DataLoader(
        outcome.config, objective_of(outcome.config, Vocabulary(600)), tokens, FileCache(tmp_path, 1 << 30)
    )
    (batch,) = loader.validation_micro_batches(32, 9)
    logits = model(torch.tensor(batch["input_ids"])).logits.flatten(0, 1)[batch.get("positions", slice(None))]
    nats = torch.nn.functional.cross_entropy(logits, torch.tensor(batch["labels"]), reduction="sum").item()
    size = len(tokenizer.decode(batch["labels"], skip_special_tokens=True).encode())
    counts = view_tensors(tokens.files["pieces.safetensors"].read())["counts"] + 1
    summary = outcome.result("train").summary
    assert summary["validation_loss"] == pytest.approx(nats / len(logits), rel=1e-5)
    assert summary["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)
    assert summary["unigram_loss"] == pytest.approx(-np.log(counts / counts.sum())[batch["labels"]].mean())


def test_tensorboard_reads_the_same_losses(outcome):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(outcome.training.url_of("tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == outcome.column("step")
    assert [event.value for event in events] == pytest.approx(outcome.column("loss"))


def test_weights_and_biases_gets_them_when_asked(workshop, tmp_path, monkeypatch):
    folders = {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    for name, value in (folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}).items():
        monkeypatch.setenv(name, value)
    logged = workshop.train("train.steps=2", "train.wandb.project=trial")
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(loss).encode() in record.read_bytes() for loss in logged.column("loss"))


def test_a_setting_that_deepspeed_refuses_is_an_input_error(workshop):
    with pytest.raises(InputError, match=r"train\.deepspeed: DeepSpeed refuses"):
        workshop.train("train.deepspeed.zero_optimization.reduce_bucket_size=big", "train.max_restarts=3")
