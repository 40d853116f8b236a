"""What a run will cost on a cluster, and whether it will work there, from the profile alone."""

import json
import re
import shutil

import pytest

import orchestrator
from orchestrator.checkpoints.catalog import checkpoint_folder
from orchestrator.checkpoints.reader import WEIGHTS, Checkpoint
from orchestrator.errors import InputError
from orchestrator.launch.kubernetes import KubernetesLauncher
from orchestrator.launch.ray import RayLauncher
from orchestrator.launch.review import review
from orchestrator.launch.slurm import SlurmLauncher
from orchestrator.launch.submit import RunSubmission, dry_run, load_work, submit
from orchestrator.pipeline.forecast import forecast
from orchestrator.steps.step import StoredRun
from orchestrator.training.devices import peak_flops
from orchestrator.training.hardware import CARDS, Hardware
from tests.support import command
from tests.support.network import attempts_to_leave
from tests.support.ranks import ROOT
from tests.support.training import Notes, execute

SEVEN_B = (
    "model={architecture: gpt2, size: 6.7b, config: null}",
    "tokenizer.vocab_size=50000",
    "train={tokens: 140e9, batch_size: 1024, sequence_length: 2048, workers: null, zero_stage: auto, optimizer: adamw}",
)


def slurm(nodes=2, gpus=4, allocation=None, **keys):
    return SlurmLauncher(kind="slurm", gpu={"nodes": nodes, "gpus": gpus} | (allocation or {}), **keys)


def kubernetes(**gpu):
    return KubernetesLauncher(kind="kubernetes", image="a", gpu={"workers": 2, "gpus": 4, "memory": "200G"} | gpu)


EIGHT_GPUS = [slurm(), kubernetes(), RayLauncher(kind="ray", gpus=8)]


@pytest.fixture
def quickstart(tmp_path):
    return lambda *overrides: orchestrator.load("quickstart", [f"store={tmp_path}/store", *overrides])


@pytest.mark.parametrize(
    ("profile", "card", "gigabytes", "precision"),
    [
        (slurm(allocation={"gpu_type": "a100_40g"}), "A100", 40, "bf16"),
        (slurm(allocation={"gpu_type": "v100"}), "V100", 32, "fp32"),
        (slurm(allocation={"gpu_type": "a100_3g.20gb"}), "A100", 20, "bf16"),
        (slurm(options=["--constraint=h200&ib"]), "H200", 141, "bf16"),
        (slurm(options=["--constraint=mem_192gb&a100&eth-25g"]), "A100", 80, "bf16"),
        (slurm(allocation={"gpu_type": "big"}, gpu_model="L40S"), "L40S", 48, "bf16"),
        (slurm(gpu_memory="24G"), None, 25.77, "bf16"),
        (kubernetes(node_selector={"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}), "H100", 80, "bf16"),
        (kubernetes(node_selector={"cloud.google.com/gke-accelerator": "nvidia-l4"}), "L4", 24, "bf16"),
        (RayLauncher(kind="ray", gpus=8, gpu_model="NVIDIA A10G"), "A10", 24, "bf16"),
    ],
)
def test_devices_and_memory_are_the_clusters(quickstart, profile, card, gigabytes, precision):
    found = review(quickstart("train.workers=null"), profile)
    assert (found["workers"], found["device"], found["gpu_model"], found["precision"]) == (8, "GPU", card, precision)
    assert found["device_memory_bytes"] == pytest.approx(gigabytes * 1e9, rel=1e-3)


def test_every_card_is_known_by_its_name_and_has_a_peak():
    assert [name for name in CARDS if Hardware(True, gpu_name=name).card != name or not peak_flops(name)] == []


@pytest.mark.parametrize("profile", EIGHT_GPUS, ids=lambda profile: profile.kind)
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.workers=1000"], "train.workers: asks for 1,000 workers, but the profile has room for 8"),
        ([*SEVEN_B, "model.size=175b"], "will not fit in memory"),
        ([*SEVEN_B, "train.zero_stage=0"], "What would: train.workers=8 train.zero_stage="),
    ],
)
def test_submit_and_its_dry_run_refuse_what_cannot_work(quickstart, tmp_path, profile, overrides, message):
    with pytest.raises(InputError, match=message):
        dry_run(RunSubmission(quickstart(*overrides), None, False), profile)
    with pytest.raises(InputError, match=message):
        submit(RunSubmission(quickstart(*overrides), None, False), profile, Notes())
    assert not (tmp_path / "store/runs").exists()
    assert dry_run(RunSubmission(quickstart(*overrides), "tokens", False), profile)


@pytest.mark.parametrize(("workers", "warnings"), [("null", 1), ("{min: 1, max: 64}", 0)])
def test_a_cluster_of_unknown_size_is_not_taken_for_one_gpu(quickstart, workers, warnings):
    config = quickstart(*SEVEN_B, f"train.workers={workers}", "train.device_memory_gb=80")
    found = review(config, RayLauncher(kind="ray"))
    assert (found["problems"], str(found["warnings"]).count("will not fit")) == ([], warnings)


def test_what_the_ranks_can_fall_back_from_is_only_a_warning(quickstart):
    found = review(quickstart(*SEVEN_B, "train.micro_batch_size=128"), slurm())
    assert (found["problems"], "may run out of memory" in found["warnings"][0]) == ([], True)


def test_offloading_needs_the_hosts_memory(quickstart):
    config = quickstart(*SEVEN_B, "train.offload=optimizer")
    # Master weights and two moments are 80 GB, and so is the copy that is being saved. A node has half of each.
    (problem,) = review(config, slurm(allocation={"memory": "64G"}))["problems"]
    assert re.match(r"a node needs 8\d\.\d GB of host memory for train.offload", problem)
    assert review(config, slurm(allocation={"memory": "96G"}))["problems"] == []


def test_the_range_holds_a_published_run(quickstart):
    """Touvron et al. 2023: LLaMA 13B took 135,168 A100 hours for a trillion tokens."""
    settings = (
        "model={architecture: llama, size: 13b}",
        "tokenizer.vocab_size=32000",
        "train={tokens: 1e12, batch_size: 2048}",
    )
    found = review(quickstart(*SEVEN_B, *settings), slurm(32, 8, gpu_model="A100-80GB", network_gbps=1600))
    assert found["gpu_hours"]["low"] < 135_168 < found["gpu_hours"]["high"] < 3.5 * found["gpu_hours"]["low"]
    assert found["gpu_hours"]["low"] == pytest.approx(256 * found["seconds"]["low"] / 3600)
    assert found["assumed"] == []


def test_a_slow_network_costs_time_only_between_nodes(quickstart):
    def slowed(nodes):
        config = quickstart(*SEVEN_B, "train.batch_size=64")
        slow, fast = (review(config, slurm(nodes, 8, network_gbps=gbps))["seconds"]["low"] for gbps in (10, 1600))
        return slow / fast

    assert slowed(1) == 1 and slowed(8) > 10


def test_requeues_cover_the_time_and_too_many_are_said(quickstart):
    config = quickstart(*SEVEN_B)
    found = review(config, slurm(8, 8, {"time": "12:00:00"}))
    for end in ("low", "high"):
        assert found["requeues"][end] == found["seconds"][end] // (12 * 3600 - 300) > 5
    assert "time limit" not in str(found["warnings"])
    assert "will reach its time limit" in str(review(config, slurm(8, 8, max_requeues=2))["warnings"])
    assert "leaves no room" in str(review(config, slurm(1, 8, {"time": "7:00"}))["problems"])


def test_gpus_that_a_job_holds_idle_are_counted(quickstart):
    on_slurm, on_kubernetes, _ = (review(quickstart(), profile) for profile in EIGHT_GPUS)
    assert "leaves 6 of the job's 8 GPUs idle" in str(on_slurm["warnings"])
    assert on_slurm["gpu_hours"]["low"] == pytest.approx(2 * on_kubernetes["gpu_hours"]["low"])


def test_a_dry_run_reads_neither_a_bucket_nor_the_hub_and_says_so(private_network):
    attempts, notes = attempts_to_leave(), Notes()
    for overrides in (
        ["train.continue_from.run=earlier"],
        ["model={pretrained: org/model, size: null}", "tokenizer=null"],
    ):
        dry_run(
            load_work("quickstart", ["store=s3://bucket/a", "train.workers=8", *overrides], None, False), slurm(), notes
        )
    assert attempts_to_leave() == attempts
    assert [note.rpartition("since ")[2] for note in notes.notes] == [
        "s3://bucket/a/runs/earlier is not read",
        "org/model is not read",
    ]


def test_epochs_are_said_by_plan_and_by_submit(workshop):
    assert forecast(workshop.config())["warnings"] == []
    config, notes = workshop.config("train.tokens=50e9"), Notes()
    found = forecast(config)
    assert found["epochs"] == 50e9 / workshop.prepared.result("tokens").summary["tokens"]["train"]
    dry_run(RunSubmission(config, None, False), slurm(), notes)
    for lines in (found["warnings"], notes.notes):
        assert sum(f"train.tokens means {found['epochs']:,.0f} epochs" in line for line in lines) == 1
    assert forecast(workshop.config("train.epochs=1000"))["warnings"] == []


def test_run_says_too_many_epochs_once_the_corpus_is_counted_and_plan_before(workshop, tmp_path):
    (tmp_path / "a.txt").write_text("\n\n".join(f"Line {number} of a short text." for number in range(300)))
    source = f"corpus.sources=[{{path: {tmp_path}/a.txt, split: blank_line}}]"
    config = workshop.config(source, "train.steps=1e6", "tokenizer={kind: bpe, vocab_size: 320}")

    def said(lines):
        return [
            int(figure.replace(",", "")) for figure in re.findall(r"means (?:at least )?([\d,]+) epochs", str(lines))
        ]

    (bound,), (counted,) = said(forecast(config)["warnings"]), said(execute(config, "tokens").notes)
    assert 50 < bound < counted == round(forecast(config)["epochs"])
    assert said(execute(config, "tokens").notes) == [counted]


@pytest.fixture(scope="module")
def earlier(workshop):
    """A store with a finished run."""
    return workshop.train("name=earlier", "train.optimizer=muon", "checkpoint.every_steps=10")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.continue_from.step=7", r"continue_from.step: is no checkpoint of that run, which has kept \[10, 20\]"),
        ("train.steps=20", "is at step 20 and 5,120 tokens, so the budget, which counts from step 1, is spent"),
        ("train.optimizer=adamw", "was trained with another optimizer, muon"),
        ("model.config.hidden_size=64", "holds another model"),
    ],
)
def test_a_checkpoint_that_cannot_be_continued_is_refused_in_advance(workshop, earlier, override, message):
    settings = ("train={steps: 30, optimizer: muon, continue_from: {run: earlier}}", override)
    config = workshop.config(*settings, store=earlier.config.store)
    with pytest.raises(InputError, match=message):
        forecast(config)
    with pytest.raises(InputError, match=message):
        dry_run(RunSubmission(config, None, False), slurm())


def test_continuing_needs_the_same_tokenizer_and_costs_only_the_further_steps(workshop, earlier):
    store = workshop.new_store(like=earlier.config.store)
    settings = ("train={steps: 30, optimizer: muon, continue_from: {run: earlier}}",)
    continued, anew = (
        forecast(workshop.config(*some, store=store), cluster=slurm(1, 1).hardware)
        for some in (settings, (*settings, "train.continue_from=null"))
    )
    assert continued["warnings"] == [] and continued["seconds"]["low"] < anew["seconds"]["low"]
    other = workshop.config(*settings, "tokenizer.vocab_size=500", store=store)
    assert "trains a new tokenizer" in str(forecast(other)["warnings"])
    execute(other, "tokenizer")
    with pytest.raises(InputError, match="was trained with another tokenizer"):
        forecast(other)


def test_a_branch_with_checkpoints_of_its_own_needs_its_parent_no_more(workshop, earlier):
    store = workshop.new_store(like=earlier.config.store)
    branch = workshop.train("train={steps: 12, optimizer: muon, continue_from: {run: earlier, step: 10}}", store=store)
    checkpoint_folder(StoredRun.open(f"{store}/runs/earlier").training, 10).remove("")
    assert review(branch.config, slurm())["problems"] == []


def test_a_checkpoint_with_muon_has_the_planned_size(earlier):
    checkpoint = Checkpoint(checkpoint_folder(earlier.training, 20))
    stored = sum(
        checkpoint.read(group, name).nbytes
        for group in (WEIGHTS, "exp_avg", "exp_avg_sq")
        for name in checkpoint.shapes(group)
    )
    found = forecast(earlier.config)
    assert found["checkpoint_bytes"] == stored < 12 * found["parameters"]


def test_storage_counts_the_checkpoints_that_stay(quickstart):
    settings = (
        "checkpoint={keep: 2, keep_best: false, milestones: [100, 200]}",
        "train={schedule: wsd, decay_share: 0.1}",
    )
    found = review(quickstart(*settings), slurm())
    assert found["storage"]["checkpoints"] == (2 + 2 + 1 + 1) * found["checkpoint_bytes"]
    assert found["parameters"] * 4 == found["storage"]["export"]


@pytest.mark.slow
def test_the_command_shows_the_plan_and_fails_if_it_cannot_work(tmp_path):
    shutil.copy(ROOT / "cluster/slurm.yaml", tmp_path)
    with (tmp_path / "slurm.yaml").open("a") as profile:
        profile.write("cluster_only: [/only/there]\n")
    settings = (*SEVEN_B, "corpus.sources=[/only/there]", "--cluster", "slurm.yaml")
    shown = command.orchestrator("plan", "quickstart", *settings, cwd=tmp_path)
    assert shown.returncode == 0, shown.stderr
    for line in (
        "8 × GPU with 80 GB on 2 nodes",
        r"GPU hours: [\d,]+ to",
        r"Requeues: \d+ to",
        "Assumed: the speed of",
    ):
        assert re.search(line, shown.stdout), shown.stdout
    refused = command.orchestrator("plan", "quickstart", *settings, "model.size=175b", "--json", cwd=tmp_path)
    (problem, *_) = json.loads(refused.stdout)["problems"]
    assert (refused.returncode, problem in refused.stderr) == (2, True)


@pytest.mark.slow
def test_a_cpu_run_is_timed_and_a_study_is_added_up(tmp_path):
    timed = command.orchestrator("plan", "quickstart", "--json", cwd=tmp_path).json
    assert 0 < timed["seconds"]["low"] < timed["seconds"]["high"]
    (tmp_path / "study.yaml").write_text(
        "base: quickstart\nvary: {train.learning_rate: [0.01, 0.02]}\nseeds: [0, 1, 2]"
    )
    cluster = ("--cluster", ROOT / "cluster/kubernetes.yaml", "--json")
    one, six = (
        command.orchestrator("plan", name, *cluster, cwd=tmp_path).json for name in ("quickstart", "study.yaml")
    )
    assert six["gpu_hours"]["low"] == pytest.approx(6 * one["gpu_hours"]["low"])
