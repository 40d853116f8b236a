"""What only a GPU can show. These go through Ray Train, which is what picks NCCL and each rank's device."""

import pytest
import torch

from orchestrator.steps.step import Result
from orchestrator.store.folder import Folder
from orchestrator.training.metrics import read_metrics
from tests.support.command import orchestrator

pytestmark = [pytest.mark.gpu, pytest.mark.ray, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize(
    "settings",
    [
        "{zero_stage: 0, precision: fp32}",
        "{zero_stage: 1, precision: fp16, deepspeed: {fp16: {initial_scale_power: 8}}}",
        "{zero_stage: 2, precision: auto, compile: true}",
        "{zero_stage: 3, precision: auto, offload: all, activation_checkpointing: true}",
    ],
)
def test_all_gpus_together_follow_the_cpu(workshop, tmp_path, settings):
    arguments = ("run", workshop.file, f"store={workshop.new_store()}", f"train={settings}", "--json")
    url = orchestrator(*arguments, cwd=tmp_path).json["stages"]["train"]["url"]
    summary = Result.open(url).summary
    assert (summary["workers"], summary["device"]) == (torch.cuda.device_count(), torch.cuda.get_device_name())
    losses = [line["loss"] for line in read_metrics(Folder(url))]
    assert losses == pytest.approx(workshop.train().column("loss"), rel=0.02)
