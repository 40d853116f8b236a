"""A training whose loss has blown up gives no model."""

import pytest

from orchestrator.errors import InputError
from orchestrator.steps.step import Result, StoredRun

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("how", "finding"),
    [
        ("{steps: 12}", "validation loss is .* at step 12"),
        ("{steps: 12, validation_sequences: 0, workers: 2}", "training loss is .* at step 12"),
        ("{steps: 10000, warmup_share: 0}", r"training loss is .* at step 1\d\d,"),
    ],
    ids=["at the end", "without validation", "long before the end"],
)
def test_a_diverged_run_fails(workshop, how, finding):
    store = workshop.new_store()
    with pytest.raises(InputError, match=rf"train\.learning_rate: training has diverged: the {finding}"):
        workshop.train("train.learning_rate=5", f"train={how}", store=store, until="export")
    assert Result.open(StoredRun.open(f"{store}/runs/small").training.url) is None
    assert not (store / "export").exists()
