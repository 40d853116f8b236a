import pytest

from orchestrator.checkpoints.catalog import remove_after
from orchestrator.config.training import CheckpointConfig
from orchestrator.steps.step import MANIFEST
from tests.support.training import execute


def resumes_as_unbroken(config, until=None, **how):
    """Trains to the end, takes the second half out of the store, and trains that again with the settings `how`."""
    half = config.train.steps // 2
    config = config.model_copy(update={"checkpoint": CheckpointConfig(every_steps=half)})
    unbroken = execute(config, until="train")
    expected = {key: unbroken.column(key) for key in ("loss", "grad_norm")}
    unbroken.training.remove(MANIFEST)
    remove_after(unbroken.training, half)

    resumed = execute(config.model_copy(update={"train": config.train.model_copy(update=how)}), until)
    assert resumed.stages["train"]["resumed_from"] == half
    for key, values in expected.items():
        assert len(values) == config.train.steps
        assert resumed.column(key) == pytest.approx(values, rel=1e-4)
    return resumed
