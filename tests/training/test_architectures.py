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


DEBERTA_V3 = "relative_attention: true, position_biased_input: false, pos_att_type: [p2c, c2p], legacy: false"


@pytest.mark.parametrize(
    "what",
    [
        ["model={architecture: qwen2, config: {num_key_value_heads: 1}}", "train.isolate_documents=true"],
        [f"model={{architecture: deberta-v2, config: {{{DEBERTA_V3}}}}}", "objective.sentence_task=sop"],
        ["model.architecture=gemma4_text", "model.config.final_logit_softcapping=1.0"],
    ],
    ids=["qwen2", "deberta-v2", "gemma4"],
)
def test_an_untuned_type_trains_at_zero_3_and_resumes_at_zero_0(workshop, what):
    config = workshop.config(*what, "train={steps: 4, batch_size: 3, micro_batch_size: 2, workers: 2, zero_stage: 3}")
    resumed = resumes_as_unbroken(config, zero_stage=0, activation_checkpointing=True)
    assert resumed.result("train").summary["zero_stage"] == 0
    assert resumed.result("export").summary["logit_difference"] < 1e-5
