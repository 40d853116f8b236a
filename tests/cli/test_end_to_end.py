"""The real command, on real Ray, Ray Train and DeepSpeed."""

import os
import signal
import sys

import pytest
import transformers

from orchestrator.checkpoints.catalog import list_steps
from orchestrator.steps.step import Result, StoredRun
from orchestrator.store.folder import Folder
from orchestrator.training.metrics import read_metrics
from tests.support import network
from tests.support.command import COMMAND, Started, orchestrator
from tests.support.shared import shared_data

pytestmark = [pytest.mark.ray, pytest.mark.slow]


@pytest.mark.parametrize("share", [0.05, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_web_pages_and_text_become_a_model_in_s3_that_fills_masks(bucket, tmp_path, share):
    (tmp_path / "web.yaml").write_text(f"""
store: {bucket}/models
corpus:
  sources:
    - path: {shared_data("web")}/pages-*.warc.gz
      sample: {share}
    - path: {shared_data("corpus")}/en-*.jsonl.gz
      sample: {share}
  extractor: fast
  languages: [en]
  filters: [fineweb]
tokenizer: {{vocab_size: 2000, sample_bytes: 500000}}
model: {{architecture: modernbert, size: tiny}}
train: {{steps: 10, batch_size: 8, sequence_length: 64, workers: 2, zero_stage: 3}}
""")
    first = orchestrator("run", "web.yaml", "--json", cwd=tmp_path)
    stages = first.json["stages"]
    assert first.json["run"] == f"{bucket}/models/runs/web"
    assert list(stages) == ["corpus", "tokenizer", "tokens", "train", "export", "report"]
    assert first.left_behind == []
    assert all(line.split(":")[0] in [*stages, "starting Ray"] for line in first.stderr.splitlines()), first.stderr

    statistics = Folder(stages["corpus"]["url"]).read_json("stats.json")
    assert statistics["documents_in"] == statistics["documents_out"] + sum(statistics["dropped"].values())
    assert {part["source"] for part in Result.open(stages["tokens"]["url"]).summary["parts"]["train"]} == {0, 1}
    (tmp_path / "model").mkdir()
    for name, file in Result.open(stages["export"]["url"]).files.items():
        file.download(tmp_path / "model" / name)
    guesses = transformers.pipeline("fill-mask", str(tmp_path / "model"))("The city is in [MASK] north.")
    assert [guess["sequence"] for guess in guesses] == [
        f"The city is in{guess['token_str']} north." for guess in guesses
    ]

    run = Folder(first.json["run"])
    assert any(name.startswith("logs/") and b"Ray" in run.read(name) for name in run.names())
    assert not any(name.startswith("logs/") and b"` is deprecated" in run.read(name) for name in run.names())
    assert not any(os.environ["AWS_SECRET_ACCESS_KEY"].encode() in run.read(name) for name in run.names())

    second = orchestrator(
        "run", "web.yaml", cwd=tmp_path, command=(sys.executable, "-X", "importtime", "-m", "orchestrator")
    )
    assert second.stderr.count("already in the store") == 6
    assert "ray" not in {line.rpartition("|")[2].strip() for line in second.stderr.splitlines()}
    for expected in ("documents read", "unigram loss", "[MASK]", f"Model: {stages['export']['url']}"):
        assert expected in second.stdout


@pytest.mark.cluster
def test_ctrl_c_saves_leaves_no_process_and_the_same_command_resumes(workshop, private_network, tmp_path):
    store = workshop.new_store()
    arguments = (
        "run",
        workshop.file,
        f"store={store}",
        "train={steps: 400, zero_stage: 0}",
        "--until",
        "train",
        "--json",
    )
    alone = (sys.executable, network.__file__, *COMMAND)  # Other tests' servers live on in the session's network.
    with Started(*arguments, "train.workers=2", cwd=tmp_path, command=alone) as started:
        started.wait_until(lambda: "\ntrain\n" in started.stderr)
        with open(f"/proc/{started.process.pid}/net/snmp") as counters:
            os.killpg(started.process.pid, signal.SIGINT)  # A terminal signals the whole group.
            assert started.wait() == 75, started.stderr
            assert network.attempts_to_leave(counters) == 0, "the embedded cluster tried to reach another machine"
        assert started.processes() == []
    assert "Traceback" not in started.stderr
    saved = list_steps(StoredRun.open(f"{store}/runs/small").training)[-1]
    assert 0 < saved < 400
    assert orchestrator(*arguments, cwd=tmp_path).json["stages"]["train"]["resumed_from"] == saved
    assert [line["step"] for line in read_metrics(StoredRun.open(f"{store}/runs/small").training)] == list(
        range(1, 401)
    )


@pytest.mark.cluster
def test_ctrl_c_while_ray_starts_leaves_no_process(tmp_path):
    with Started("run", "quickstart", cwd=tmp_path) as started:
        started.wait_until(lambda: started.processes("gcs_server"))
        os.killpg(started.process.pid, signal.SIGINT)
        assert started.wait() == 75, started.stderr
        assert started.processes() == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("corpus.sources.0.text_field=body", "corpus.sources.0.text_field"),
        ("train.workers=4096", "train.workers: asks for 4096 workers"),
    ],
)
def test_bad_input_that_only_the_cluster_finds_reads_like_any_other(tmp_path, override, message):
    (tmp_path / "a.jsonl").write_text('{"text": "Some text."}\n')
    result = orchestrator("run", "quickstart", "corpus.sources=[{path: a.jsonl}]", override, cwd=tmp_path)
    assert (result.returncode, result.left_behind) == (2, [])
    assert message in result.stderr
    assert "Traceback" not in result.stderr
