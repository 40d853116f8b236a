"""A last phase of longer sequences, with another base for rotary positions."""

import pytest

from orchestrator.checkpoints.catalog import checkpoint_folder
from orchestrator.checkpoints.reader import Checkpoint, write_model_folder
from orchestrator.errors import InputError
from orchestrator.store.folder import Folder
from tests.support.resuming import resumes_as_unbroken

# With large weights, attention depends on positions from the start.
MODEL = "model={architecture: %s, config: {initializer_range: 0.3}}"
PHASES = "train={steps: 8, phases: [{share: 0.75}, {share: 0.25, sequence_length: 1280, batch_size: 1%s}]}"


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "first_theta"), [("modernbert", 160_000), ("llama", 10_000)])
def test_each_checkpoint_is_exported_with_the_base_that_it_was_trained_with(
    workshop, tmp_path, architecture, first_theta
):
    def theta_in(folder):
        parameters = folder.read_json("config.json")["rope_parameters"]
        return parameters.get("full_attention", parameters)["rope_theta"]

    settings = (MODEL % architecture, "train.validation_sequences=1")
    outcome = resumes_as_unbroken(workshop.config(*settings, PHASES % ", rope_theta: 5e6"), zero_stage=3)
    assert outcome.result("export").summary["logit_difference"] < 1e-4
    write_model_folder(outcome.training, Checkpoint(checkpoint_folder(outcome.training, 4)), Folder(str(tmp_path)))
    assert (theta_in(Folder(str(tmp_path))), theta_in(Folder(outcome.stages["export"]["url"]))) == (first_theta, 5e6)

    rescaled, unchanged = outcome.column("grad_norm"), workshop.train(*settings, PHASES % "").column("grad_norm")
    assert rescaled[:6] == pytest.approx(unchanged[:6], rel=1e-4)
    assert rescaled[6] != pytest.approx(unchanged[6], rel=1e-3)

    with pytest.raises(InputError, match="was trained with other rotary positions"):
        workshop.train(*settings, f"train.continue_from.run={outcome.report['run']}")


def test_a_model_without_rotary_positions_is_refused(workshop):
    with pytest.raises(InputError, match=r"train\.phases: has a rope_theta, and bert has no rotary positions"):
        workshop.train(PHASES % ", rope_theta: 5e6")
