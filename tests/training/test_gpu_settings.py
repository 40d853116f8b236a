"""What only matters on a GPU, and can be seen without one."""

import pytest
import torch
import transformers

from orchestrator.config.training import TrainConfig
from orchestrator.errors import InputError
from orchestrator.evaluation.models import open_device
from orchestrator.launch.trials import Trial
from orchestrator.objectives.distillation import Teacher
from orchestrator.training import devices
from orchestrator.training.deepspeed_engine import Layout, _deepspeed_config
from tests.support.ranks import run_on_ranks


@pytest.mark.parametrize("stage", range(4))
def test_gradients_travel_in_fp32_and_from_zero_2_on_during_the_backward_pass(stage):
    config = _deepspeed_config(TrainConfig(), Layout(torch.device("cuda"), stage, "bf16"))
    assert (config["communication_data_type"], config["zero_optimization"]["overlap_comm"]) == ("fp32", stage >= 2)


def minutes_of_deepspeeds_group():
    train = {"steps": 1, "batch_size": 1, "sequence_length": 16, "timeout_minutes": 77}
    Trial(devices.ProcessGroup(60), 300, {"model": {"size": "tiny"}, "train": train}).setup.build_engine()
    from deepspeed.utils import groups

    return groups._clone_world_group()._get_backend(torch.device("cpu")).options._timeout.total_seconds() / 60


@pytest.mark.slow
def test_the_timeout_reaches_the_groups_that_deepspeed_makes():
    assert run_on_ranks(minutes_of_deepspeeds_group, 1) == [77]


def test_a_teacher_in_bf16_keeps_its_rotary_frequencies():
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 32}
    teacher = Teacher.__new__(Teacher)
    teacher.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=10, **shape))
    expected = teacher.model.model.rotary_emb.inv_freq.clone()
    model = teacher.beside(torch.zeros(1, dtype=torch.bfloat16))
    assert model.dtype == torch.bfloat16 and torch.equal(model.model.rotary_emb.inv_freq, expected)


def test_scoring_takes_tf32_on_a_gpu_and_refuses_one_that_torch_cannot_use(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"was given a GPU, which torch .* cannot use"):
        open_device(gpu_is_assigned=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", (chosen := []).append)
    assert (open_device(gpu_is_assigned=True).type, chosen) == ("cuda", ["high"])
