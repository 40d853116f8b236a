"""`train.micro_batch_size: auto`, and what happens when memory runs out."""

import re
from functools import partial

import pytest
import torch

import orchestrator
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.pipeline.forecast import forecast
from orchestrator.steps.job import RanksLostError, RanksOutOfMemoryError
from orchestrator.training.estimates import Estimates, planned_objective
from tests.support import faults
from tests.support.jobs import InProcess


def quickstart(tmp_path, train):
    model = "model={architecture: bert, size: base, config: null}"
    return orchestrator.load("quickstart", [model, f"train={train}", f"store={tmp_path}"])


def test_auto_is_the_largest_that_fits_and_gives_passes_of_one_size(tmp_path):
    def planned(gigabytes, size="auto"):
        fixed = "batch_size: 1024, sequence_length: 512, activation_checkpointing: false"
        train = f"{{{fixed}, device_memory_gb: {gigabytes}, micro_batch_size: {size}}}"
        found = forecast(quickstart(tmp_path, train))
        return found["micro_batch_size"], found["memory"][str(found["zero_stage"])]["fits"]

    size, fits = planned(16)
    assert fits and 16 < size < 512
    assert (512 % size, planned(16, size), planned(16, 2 * size)) == (0, (size, True), (2 * size, False))
    assert (planned(1000), planned(1)) == ((512, True), (1, False))


def test_a_cpu_takes_no_more_than_is_fast_and_the_retries_take_ever_less(tmp_path):
    config = quickstart(tmp_path, "{batch_size: 1024, sequence_length: 512, zero_stage: auto}")
    plans = Estimates(planned_objective(config, {}), config.train).memory_plans(2, "fp32", "cpu", 1e12)
    halved = [(1, size * 512, False) for size in (8, 4, 2, 1)]
    assert list(plans) == [*halved, (1, 512, True), (2, 512, True), (3, 512, True)]


def estimates_of(tmp_path, model, train):
    config = orchestrator.load(
        "quickstart", ["model.config=null", f"model={model}", f"train={train}", f"store={tmp_path}"]
    )
    return Estimates(planned_objective(config, {}), config.train)


@pytest.mark.parametrize(
    ("size", "batch_size", "ranks", "stage", "recomputes", "per_copy"),
    [
        ("base", 64, 8, 2, False, 0),  # One pass, during which ZeRO 2 sends the gradient.
        ("base", 8192, 8, 1, False, 0),
        ("70b", 1024, 256, 3, True, 8),
        ("70b", 1024, 32, 3, True, 0),
    ],
)
def test_the_layout_follows_from_the_memory_of_the_gpus(tmp_path, size, batch_size, ranks, stage, recomputes, per_copy):
    train = f"{{batch_size: {batch_size}, sequence_length: 4096, zero_stage: auto, micro_batch_size: auto}}"
    estimates = estimates_of(tmp_path, f"{{architecture: llama, size: {size}}}", train)
    plan = next(estimates.memory_plans(ranks, "bf16", "cuda", 80e9))
    assert (plan.zero_stage, plan.activation_checkpointing) == (stage, recomputes)
    assert estimates.ranks_per_copy(plan, 8, ranks, "bf16", 80e9) == per_copy


def test_attention_that_is_not_fused_counts_in_the_plan(tmp_path):
    def gigabytes(architecture):
        estimates = estimates_of(tmp_path, f"{{architecture: {architecture}, size: 1.3b}}", "{sequence_length: 2048}")
        return estimates.memory(1, 8, "bf16", "cuda", 4 * 2048) / 1e9

    weights_in_fp32 = 4 * 24 * 16 * 2048**2 * 4 / 1e9  # Sequences, layers, heads, pairs and bytes.
    assert gigabytes("gpt3") - gigabytes("gpt2") > 2 * weights_in_fp32


def test_flops_count_only_the_keys_in_a_window(tmp_path):
    estimates = estimates_of(tmp_path, "{architecture: modernbert, size: base}", "{}")
    assert estimates.flops_per_token(8192) - estimates.flops_per_token(1024) == pytest.approx(12 * 8 * 768 * 7168)


@pytest.mark.parametrize("value", ["0", "big", "true", "1.5"])
def test_a_wrong_size_is_refused(tmp_path, value):
    with pytest.raises(InputError, match=r"train\.micro_batch_size: should be (auto or )?a"):
        quickstart(tmp_path, f"{{micro_batch_size: {value}}}")


def allocate_tensor():
    torch.empty(1 << 60, dtype=torch.uint8)


def allocate_bytes():
    bytearray(1 << 60)


def fail_as_cuda():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def hold_at_most(tokens, fail, loop, step):
    def check(module, inputs):
        if inputs[0]["input_ids"].numel() > tokens:
            fail()

    loop.engine.learner.register_forward_pre_hook(check)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fail", "how", "sizes"),
    [
        (allocate_tensor, "{workers: 1}", ["4", "2"]),
        (allocate_bytes, "{workers: 2, zero_stage: 3}", ["2"]),
        (fail_as_cuda, "{micro_batch_size: 5}", ["3", "2"]),
    ],
)
def test_out_of_memory_leads_to_a_retry_with_less(workshop, fail, how, sizes):
    compute = faults.at_step(7, partial(hold_at_most, 2 * 32, fail), rank=0)
    outcome = workshop.train(f"train={how}", "checkpoint.every_steps=5", compute=compute)
    assert re.findall(r"going on with a micro-batch of (\d+)", str(outcome.notes)) == sizes
    assert (outcome.result("train").summary["micro_batch_size"], outcome.stages["train"]["resumed_from"]) == (2, 5)
    assert outcome.column("loss") == pytest.approx(workshop.train().column("loss"), rel=1e-4)


@pytest.mark.slow
def test_when_nothing_fits_the_run_stops_and_resumes_on_a_larger_machine(workshop):
    store, compute = workshop.new_store(), faults.at_step(7, partial(hold_at_most, 0, fail_as_cuda))
    settings = ("train.micro_batch_size=2", "checkpoint.every_steps=5")
    with pytest.raises(
        InputError, match=r"even with a micro-batch of 1 at ZeRO 0, with activation .*CUDA out of memory"
    ):
        workshop.train(*settings, store=store, compute=compute)
    assert workshop.train(*settings, store=store).stages["train"]["resumed_from"] == 5


def test_ranks_that_are_always_killed_as_they_start_are_given_up(workshop):
    def killed(*arguments):
        raise RanksOutOfMemoryError("the kernel killed it")

    compute = InProcess()
    compute.run_ranks = killed
    with pytest.raises(OrchestratorError, match=r"the workers failed .* the kernel killed it"):
        workshop.train(compute=compute)


@pytest.mark.slow
@pytest.mark.parametrize(("kills", "kind"), [([3, 4], RanksOutOfMemoryError), ([3, 3], RanksLostError)])
def test_the_kernels_count_tells_its_kill_from_another(monkeypatch, kills, kind):
    from orchestrator.compute import nodes, ray_compute, ray_train

    def lost(*arguments):
        raise RanksLostError("a worker died")

    assert nodes.oom_kills() >= 0
    monkeypatch.setattr(nodes, "oom_kills", iter(kills).__next__)
    monkeypatch.setattr(nodes, "capacity", lambda shared: InProcess().capacity())
    monkeypatch.setattr(nodes, "room", lambda shared: [])
    monkeypatch.setattr(ray_train, "run_ranks", lost)
    with pytest.raises(RanksLostError) as caught:
        ray_compute.RayCompute(shared=False).run_ranks(print, 1, print, 60)
    assert caught.type is kind
