"""The commands that start no cluster."""

import io
import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from rich.console import Console

import orchestrator as api
from orchestrator.cli import progress
from orchestrator.cli.output import printable
from orchestrator.pipeline.forecast import forecast
from tests.support.command import orchestrator
from tests.support.ranks import ROOT, free_port

HEAVY = {"ray", "torch", "deepspeed", "transformers", "numba", "pyarrow"}
TRACED = (sys.executable, "-X", "importtime", "-m", "orchestrator")


def imported(result):
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines() if line.startswith("import time")}


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), (["run", "quickstart", "train.stpes=1"], 2)])
def test_help_and_config_errors_import_nothing_heavy(tmp_path, arguments, status):
    result = orchestrator(*arguments, cwd=tmp_path, command=TRACED)
    assert result.returncode == status
    assert "typer" in imported(result)
    assert not imported(result) & HEAVY
    assert status or "numpy" not in imported(result)  # A config loads its objective, which is written in NumPy.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.yaml"], "absent.yaml: is neither a file nor a shipped config"),
        (["run", "c.yaml", "--until", "corups"], "did you mean 'corpus'"),
        (["run", "c.yaml", "corpus.sources=[a/*.warc, b]"], "corpus.sources.1.path: no file matches"),
        (["run", "c.yaml", "store=text.txt/store"], "text.txt/store cannot be written"),
        (["run", "c.yaml", "corpus.sources=['https://ann:hunter2@127.0.0.1:1/a']"], "https://***@127.0.0.1:1/a"),
        (["run", "bert"], "a recipe brings no text"),
        (["submit", "bert", "--cluster", str(ROOT / "cluster" / "slurm.yaml")], "a recipe brings no text"),
        (["checkpoints", "list", "nowhere"], "nowhere is no run"),
    ],
)
def test_bad_input_gets_a_message_status_2_and_no_traceback(tmp_path, arguments, message):
    (tmp_path / "text.txt").write_text("Some text.")
    (tmp_path / "c.yaml").write_text("corpus: {sources: [text.txt]}")
    result = orchestrator(*arguments, "--json", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize("fault", ["no bucket", "no server", "no credentials"])
@pytest.mark.slow
def test_an_s3_store_that_cannot_be_used(tmp_path, s3_server, fault):
    environment = {
        "no bucket": {},
        "no server": {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"},
        "no credentials": {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "HOME": str(tmp_path)},
    }[fault]
    result = orchestrator("run", "quickstart", "store=s3://absent/store", cwd=tmp_path, env=environment)
    assert result.returncode == (75 if fault == "no server" else 2)  # A launcher tries again after 75.
    assert "s3://absent/store cannot be" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_plan_names_the_field_and_changes_nothing(workshop, tmp_path):
    store = workshop.train("train.steps=1").config.store
    before = sorted(Path(store).rglob("*"))
    result = orchestrator(
        "plan", workshop.file, f"store={store}", "train.steps=1", "train.learning_rate=1e-3", cwd=tmp_path
    )
    assert "tokens     cached" in result.stdout
    assert "train      will run: train.learning_rate changed from 0.002 to 0.001" in result.stdout
    assert sorted(Path(store).rglob("*")) == before


def test_plan_sizes_175b_parameters_and_what_it_suggests_fits(tmp_path):
    large = ["model={architecture: gpt2, size: 175b, config: null}", "tokenizer.vocab_size=50257", f"store={tmp_path}"]
    large += ["train={tokens: 300e9, sequence_length: 2048, batch_size: 1536, workers: 8, device_memory_gb: 80}"]
    result = forecast(api.load("quickstart", large))
    assert result["parameters"] == pytest.approx(174.6e9, rel=0.002)
    assert result["flops"] == pytest.approx(3.14e23, rel=0.03)  # Brown et al. 2020, table D.1.
    assert result["checkpoint_bytes"] == pytest.approx(8 * result["parameters"], rel=0.01)  # Muon has one moment.
    sizes = [result["memory"][str(stage)]["bytes"] for stage in range(4)]
    assert sizes == sorted(sizes, reverse=True)
    assert "will not fit" in result["warnings"][0]
    remedy = result["warnings"][0].partition("What would: ")[2].split()
    assert "memory" not in str(forecast(api.load("quickstart", large + remedy))["warnings"])


def test_plan_counts_the_steps_of_an_epoch_as_training_does(workshop):
    settings = ("train.epochs=0.01", "corpus.sources.0.weight=1.5")
    assert forecast(workshop.config(*settings))["steps"] == workshop.train(*settings).column("step")[-1] > 1


@pytest.mark.parametrize(("gigabytes", "stage"), [(400, 1), (38, 2), (28, 3)])
def test_auto_takes_the_lowest_stage_that_fits(tmp_path, gigabytes, stage):
    settings = f"train={{workers: 8, zero_stage: auto, micro_batch_size: 1, device_memory_gb: {gigabytes}}}"
    config = api.load(
        "quickstart", ["model={architecture: gpt2, size: 6.7b, config: null}", settings, f"store={tmp_path}"]
    )
    assert forecast(config)["zero_stage"] == stage


@pytest.mark.slow
def test_checkpoints_are_listed_verified_and_pulled_with_only_the_url(workshop, bucket, tmp_path):
    outcome = workshop.train(
        "train={steps: 4, workers: 2, zero_stage: 3}", "checkpoint.every_steps=2", store=f"{bucket}/s"
    )
    run = outcome.config.run_url
    listed = orchestrator("checkpoints", "list", run, "--json", cwd=tmp_path).json
    assert [entry["step"] for entry in listed] == [2, 4]
    assert orchestrator("checkpoints", "verify", run, cwd=tmp_path).returncode == 0

    pulled = orchestrator("checkpoints", "pull", run, "two", "--step", "2", cwd=tmp_path, command=TRACED)
    assert pulled.returncode == 0
    assert not imported(pulled) & HEAVY
    orchestrator("checkpoints", "pull", run, "last", cwd=tmp_path)
    probe = transformers.AutoTokenizer.from_pretrained(tmp_path / "two")("A [MASK] text", return_tensors="pt")
    two, last = (
        transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / name)(**probe) for name in ("two", "last")
    )
    assert not torch.equal(two.logits, last.logits)
    assert "it has kept 2, 4" in orchestrator("checkpoints", "pull", run, "x", "--step", "3", cwd=tmp_path).stderr

    victim = next(name for name in outcome.training.names() if "step-00000002/optimizer" in name)
    outcome.training.write(victim, outcome.training.read(victim)[:-1] + b"?")
    verified = orchestrator("checkpoints", "verify", run, "--json", cwd=tmp_path)
    assert verified.returncode == 1
    assert [(entry["ok"], victim in "".join(entry["faults"])) for entry in json.loads(verified.stdout)] == [
        (False, True),
        (True, False),
    ]


def test_text_from_the_web_cannot_command_the_terminal():
    assert printable("é\x1b[2J\n中") == "é\\x1b[2J\\n中"


@pytest.mark.parametrize(
    ("total", "unit", "expected"), [(8, "steps", "work: 2 of 8 steps, "), (8, "", "work: 25%, "), (None, "", "work")]
)
def test_progress_is_a_count_a_share_or_only_a_title(monkeypatch, total, unit, expected):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    lines = progress.LineProgress(Console(file=io.StringIO(), width=200))
    lines.begin("work", total, unit)
    lines.update(2)
    last = lines.console.file.getvalue().splitlines()[-1]
    assert last.startswith(expected) if total else last == expected
