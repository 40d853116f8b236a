"""In 16 bits, a gradient that is added up over many micro-batches is as exact as that of one."""

from functools import cache
from itertools import product

import numpy as np
import pytest

from orchestrator.checkpoints.catalog import checkpoint_folder
from orchestrator.checkpoints.reader import Checkpoint
from tests.support.sampling import usually

pytestmark = pytest.mark.slow

ONE_STEP = (
    *("train.steps=1", "train.batch_size=128", "train.sequence_length=16", "train.max_grad_norm=0"),
    *("train.validation_sequences=0", "train.deepspeed.fp16.initial_scale_power=8"),
)


@cache
def gradient(workshop, *how):
    """After one step, Adam's first moment is a tenth of the gradient that the optimiser was given."""
    checkpoint = Checkpoint(checkpoint_folder(workshop.train(*ONE_STEP, *how).training, 1))
    return np.concatenate([checkpoint.read("exp_avg", name).ravel() for name in sorted(checkpoint.shapes("exp_avg"))])


def error(workshop, *how):
    exact = gradient(workshop, "train.micro_batch_size=128")
    return np.linalg.norm(gradient(workshop, *how) - exact) / np.linalg.norm(exact)


LAYOUTS = [*product(range(4), ["none"]), *product([1, 2, 3], ["optimizer"])]


@pytest.mark.parametrize(
    ("precision", "stage", "offload"),
    usually(
        [("bf16", stage, "none") for stage in range(4)] + [("bf16", 2, "optimizer"), ("fp16", 1, "none")],
        [(precision, *layout) for precision in ("bf16", "fp16") for layout in LAYOUTS],
    ),
)
def test_64_micro_batches_are_as_close_to_fp32_as_one(workshop, precision, stage, offload):
    one = error(workshop, f"train.precision={precision}", "train.micro_batch_size=128", "train.zero_stage=0")
    layout = ("train.workers=2", f"train.zero_stage={stage}", f"train.offload={offload}")
    many = error(workshop, f"train.precision={precision}", "train.micro_batch_size=1", *layout)
    assert 0 < many < 0.6 * one  # Less, since the rounding errors of single micro-batches cancel out.
