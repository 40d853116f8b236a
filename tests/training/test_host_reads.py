"""A step that does not log never waits for the device, unless DeepSpeed does."""

import json
from functools import partial

import pytest

from tests.support.jobs import InProcess
from tests.support.tensors import HostReads


def watch_steps(file, rank_task):
    """Stores the reads from the start of each step to the start of the next."""
    from orchestrator.training.metrics import MetricsLogger

    reads, by_step = HostReads(), {}

    def began(logger, step):
        by_step[step] = reads.places = []

    MetricsLogger.began = began
    with reads:
        rank_task()
    file.write_text(json.dumps(by_step))


@pytest.mark.parametrize(
    ("architecture", "how"),
    [
        ("modernbert", "{zero_stage: 1, precision: bf16, optimizer: muon, isolate_documents: true}"),
        ("bert", "{zero_stage: 0}"),
        ("llama", "{zero_stage: 2, precision: bf16, optimizer: muon}"),
        ("electra", "{zero_stage: 3}"),
    ],
)
def test_only_a_step_that_logs_reads_the_device(workshop, tmp_path, architecture, how):
    # In a run this short, a spike could be confirmed at every third step.
    settings = "train={steps: 6, log_every: 3, micro_batch_size: 3}"
    compute = InProcess(wrap=lambda task: partial(watch_steps, tmp_path / "reads.json", task))
    workshop.train(f"model.architecture={architecture}", settings, f"train={how}", compute=compute)
    reads = json.loads((tmp_path / "reads.json").read_text())
    others = {step: [place for place in places if "/deepspeed/" not in place] for step, places in reads.items()}
    assert [others[step] for step in "1245"] == [[]] * 4
    assert len(others["3"]) == 1
