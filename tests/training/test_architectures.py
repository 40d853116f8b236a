"""Every architecture trains under ZeRO 3, resumes, and is exported with the logits that it was trained to."""

import pytest

from tests.objectives.helpers import ARCHITECTURES
from tests.support.resuming import resumes_as_unbroken

pytestmark = pytest.mark.slow

WITH_A_TASK = {"bert": "nsp", "albert": "sop", "roberta": "sop", "flaubert": "nsp"}
FROM_SCRATCH = [name for name, one in ARCHITECTURES.items() if one.objective in ("mlm", "clm") and name != "reformer"]


@pytest.mark.parametrize("architecture", FROM_SCRATCH)
def test_zero_3(workshop, architecture):
    what = [f"model.architecture={architecture}", f"objective.sentence_task={WITH_A_TASK.get(architecture, 'none')}"]
    if architecture == "roberta":  # Its batch grows, so the number of passes changes from step to step.
        what.append("objective.input_format=sentence_pair")
    config = workshop.config(*what, "train={steps: 4, batch_size: 3, micro_batch_size: 2, workers: 2, zero_stage: 3}")
    resumed = resumes_as_unbroken(config, micro_batch_size=1, activation_checkpointing=True)
    assert resumed.result("train").summary["zero_stage"] == 3
    assert resumed.result("export").summary["logit_difference"] < 1e-5
