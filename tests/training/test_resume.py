"""A run that is killed goes on, on any layout, as if it had never stopped."""

from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from orchestrator.checkpoints.catalog import checkpoint_folder, list_steps
from orchestrator.checkpoints.reader import WEIGHTS, Checkpoint, faults_of
from orchestrator.errors import DamagedError, InputError, OrchestratorError
from orchestrator.steps.step import StoredRun
from orchestrator.store.folder import Folder
from orchestrator.training.metrics import read_metrics
from tests.support import faults
from tests.support.jobs import InProcess
from tests.support.sampling import usually

pytestmark = pytest.mark.slow

SAVING = ("checkpoint.every_steps=4", "train.micro_batch_size=3")


def layout(workers, stage):
    return (f"train.workers={workers}", f"train.zero_stage={stage}")


@cache
def unbroken(workshop, *overrides):
    return workshop.train(*SAVING, *overrides)


@cache
def killed(workshop, *overrides):
    """A store whose run died in step 11, with checkpoints at 4 and 8."""
    store = workshop.new_store()
    with pytest.raises(OrchestratorError, match="-9"):
        workshop.train(*SAVING, *overrides, store=store, compute=faults.at_step(11, faults.kill, rank=0))
    return store


def training_of(store):
    return StoredRun.open(f"{store}/runs/small").training


def weights(outcome, step=20):
    checkpoint = Checkpoint(checkpoint_folder(outcome.training, step))
    return {name: checkpoint.read(WEIGHTS, name).tobytes() for name in checkpoint.shapes(WEIGHTS)}


@pytest.mark.parametrize(
    ("before", "after"), usually([(0, 3), (1, 0), (2, 1), (3, 1), (2, 2)], product(range(4), range(4)))
)
def test_every_pair_of_stages_resumes_on_another_number_of_workers(workshop, before, after):
    store = workshop.new_store(like=killed(workshop, *layout(2, before)))
    earlier = read_metrics(training_of(store))
    resumed = workshop.train(*SAVING, *layout(1 if (before + after) % 2 else 3, after), store=store)

    assert resumed.stages["train"]["resumed_from"] == 8
    assert [line["step"] for line in earlier] == list(range(1, 11))
    assert resumed.column("step") == list(range(1, 21))
    # The clock shows that the first eight lines are the killed run's own, and that the next two were done again.
    assert resumed.column("time")[:8] == [line["time"] for line in earlier[:8]]
    assert resumed.column("time")[8] > earlier[9]["time"]
    for key in ("loss", "grad_norm"):
        assert resumed.column(key) == pytest.approx(unbroken(workshop).column(key), rel=1e-4)


@pytest.mark.parametrize(
    "how",
    [
        *(pytest.param(layout(2, stage), marks=() if stage == 2 else pytest.mark.exhaustive) for stage in range(4)),
        (*layout(1, 0), "train.precision=bf16"),
        (*layout(1, 2), "train.precision=fp16", "train.deepspeed.fp16.initial_scale_power=20"),
        (*layout(2, 3), "train.precision=bf16", "train.offload=all", "train.activation_checkpointing=true"),
        (*layout(1, 1), "train.offload=optimizer", "model.architecture=gpt2"),
        (*layout(2, 0), "train.optimizer=adafactor"),
        (*layout(1, 0), "train.optimizer=lamb"),
    ],
    ids=" ".join,
)
def test_the_same_layout_resumes_bit_for_bit_with_dropout(workshop, how):
    how = (*how, "model.dropout=0.1")
    resumed = workshop.train(*SAVING, *how, store=workshop.new_store(like=killed(workshop, *how)))
    assert resumed.stages["train"]["resumed_from"] == 8
    assert resumed.column("loss") == unbroken(workshop, *how).column("loss")
    assert weights(resumed) == weights(unbroken(workshop, *how))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("weights-*-0001-*", truncate),
        ("optimizer-*-0001-*", flip_a_bit),
        ("weights-*-0000-*", Path.unlink),
        ("manifest.json", flip_a_bit),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(workshop, pattern, damage):
    store = workshop.new_store(like=killed(workshop, *layout(2, 2)))
    (victim,) = Path(checkpoint_folder(training_of(store), 8).url).glob(pattern)
    damage(victim)
    resumed = workshop.train(*SAVING, *layout(2, 2), "checkpoint.keep=9", store=store)
    assert resumed.stages["train"]["resumed_from"] == 4
    assert any(str(victim) in note for note in resumed.notes)
    assert resumed.column("loss") == pytest.approx(unbroken(workshop).column("loss"), rel=1e-4)
    assert faults_of(checkpoint_folder(resumed.training, 8)) == []


def test_with_no_whole_checkpoint_the_run_stops_and_deletes_nothing(workshop):
    store = workshop.new_store(like=killed(workshop, *layout(2, 2)))
    for victim in store.glob("train/*/checkpoints/*/weights-*-0001-*"):
        truncate(victim)
    with pytest.raises(DamagedError, match="no checkpoint is whole"):
        workshop.train(*SAVING, store=store)
    assert list_steps(training_of(store)) == [4, 8]


def test_a_rank_that_cannot_see_the_store_condemns_no_checkpoint(workshop):
    store = workshop.new_store(like=killed(workshop, *layout(2, 2)))
    with pytest.raises(InputError, match="not every worker can read it"):
        workshop.train(*SAVING, *layout(2, 2), store=store, compute=InProcess(wrap=faults.SecondRankIsBlind))
    assert list_steps(training_of(store)) == [4, 8]


def test_a_milestone_stays_when_a_later_config_does_not_list_it(workshop):
    store = workshop.new_store(like=killed(workshop, "checkpoint.milestones=[3]"))
    assert list_steps(workshop.train("checkpoint.keep=1", store=store).training) == [3, 20]


def test_a_save_that_was_cut_off_is_ignored_and_cleared(workshop):
    store = workshop.new_store(like=killed(workshop, *layout(2, 2)))
    leftover = checkpoint_folder(training_of(store), 9)
    leftover.write("weights-dead-0000-0000.safetensors", b"half")
    assert workshop.train(*SAVING, store=store).stages["train"]["resumed_from"] == 8
    assert Folder(leftover.url).names() == []


def test_a_change_that_would_restart_training_is_refused_by_name(workshop):
    store = workshop.new_store(like=killed(workshop, *layout(2, 2)))
    with pytest.raises(InputError, match=r"step 8.*train\.learning_rate changed from 0\.002 to 0\.001.*--restart"):
        workshop.train("train.learning_rate=1e-3", store=store)
    with pytest.raises(InputError, match=r"tokenizer\.vocab_size changed"):
        workshop.train("tokenizer.vocab_size=500", store=store, until="corpus")
    restarted = workshop.train("train.learning_rate=1e-3", store=store, restart=True)
    assert restarted.stages["train"]["resumed_from"] is None


def test_retention_keeps_the_latest_and_the_milestones(workshop):
    outcome = workshop.train("checkpoint={every_steps: 4, keep: 2, milestones: [3, 8]}")
    assert list_steps(outcome.training) == [3, 8, 16, 20]


def test_checkpoints_by_the_clock(workshop):
    outcome = workshop.train("checkpoint={every_minutes: 1e-9, keep: 99}", "train.steps=4", "train.workers=2")
    assert list_steps(outcome.training) == [1, 2, 3, 4]


class TestContinuing:
    FLAT = ("train.schedule=wsd", "train.warmup_share=0", "train.decay_share=0", "checkpoint.every_steps=5")

    @pytest.fixture(scope="class")
    @classmethod
    def parent(cls, workshop):
        return workshop.train(*cls.FLAT, "train.steps=10")

    def test_an_extended_run_equals_one_that_was_planned_that_long(self, workshop, parent):
        origin = f"train.continue_from.run={parent.config.run_url}"
        extended = workshop.train(*self.FLAT, origin, *layout(2, 3))
        assert extended.column("step") == list(range(11, 21))
        assert extended.column("loss") == pytest.approx(unbroken(workshop, *self.FLAT).column("loss")[10:], rel=1e-4)

    def test_the_rate_warms_from_that_of_the_checkpoint(self, workshop):
        decayed = workshop.train("train.steps=10")
        branch = workshop.train(f"train.continue_from.run={decayed.config.run_url}", *self.FLAT, "train.steps=40")
        rates = [decayed.column("learning_rate")[-1], *branch.column("learning_rate")]
        assert rates[:11] == pytest.approx(np.linspace(2e-4, 2e-3, 11))

    def test_a_rewound_run_meets_the_same_data_and_can_pass_over_it(self, workshop, parent):
        changes = ("name=branch", "train.continue_from={run: small, step: 5}", "train.skip_steps=[7]", "train.steps=8")
        branch = workshop.train(*self.FLAT, *changes, store=parent.config.store)
        losses, before = branch.column("loss"), parent.column("loss")[5:8]
        assert losses[:2] == [before[0], None]
        assert losses[2] != before[2]
        assert losses[2] == pytest.approx(before[2], rel=0.02)
        assert branch.column("tokens") == parent.column("tokens")[5:8]

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ("train.continue_from.step=7", r"continue_from.step: is no checkpoint .* \[5, 10\]"),
            ("train.continue_from.run=nobody", "nobody is no run"),
            ("train.steps=10", "is at step 10"),
            ("model.config.hidden_size=64", "another model"),
            ("train.optimizer=lamb", "another optimizer"),
            ("data_seed=1 tokenizer.sample_bytes=50000", "another tokenizer"),
        ],
    )
    def test_what_cannot_be_continued_is_refused(self, workshop, parent, change, message):
        with pytest.raises(InputError, match=message):
            workshop.train(f"train.continue_from.run={parent.config.run_url}", *change.split())
