"""Optimisers that need whole tensors, however those are cut into shards and whatever layout saved their state."""

import random
from functools import partial

import pytest
import torch

from orchestrator.checkpoints.catalog import checkpoint_folder
from orchestrator.checkpoints.reader import WEIGHTS, Checkpoint
from orchestrator.config.training import TrainConfig
from orchestrator.errors import InputError
from orchestrator.training.optimizers import AdamW, orthogonalize
from orchestrator.training.sharding import Shard, ShardGroup
from tests.support.ranks import run_on_ranks

SHAPES = [(5, 7), (9, 4), (1, 6), (3, 4, 5), (11,), (6, 6), (8, 3)]
RANKS, STEPS = 3, 3


def weights_after(name, seed, cuts_of, ranks):
    """Takes a few steps on this rank's part of each tensor, all of which lie in one flat partition."""
    torch.manual_seed(seed)
    shapes = [shape for shape in SHAPES if name != "muon" or len(shape) == 2]
    spans = [cuts_of(torch.Size(shape).numel()) for shape in shapes]

    def draw():
        return torch.cat([torch.randn(shape).view(-1)[slice(*span)] for shape, span in zip(shapes, spans, strict=True)])

    master, train = draw(), TrainConfig(optimizer=name, learning_rate=0.05)
    optimizer = train.chosen_optimizer.build([{"params": [master], "weight_decay": 0.1, "hidden": True}], train)
    shards, offset = [], 0
    for shape, (start, stop) in zip(shapes, spans, strict=True):
        shards.append(Shard(str(shape), shape, start, stop - start, master, offset, optimizer.param_groups[0]))
        offset += stop - start
    optimizer.reset(shards, ShardGroup(master.device, size=ranks), updates=0)
    for _ in range(STEPS):
        master.grad = draw()
        optimizer.step()
    return [shard.weight.tolist() for shard in shards]


CASES = [(name, seed) for name in ("muon", "lamb", "adafactor") for seed in range(12)]


def on_random_shards():
    def cuts_of(chance, size):
        edges = [0, *sorted(chance.choice([0, size, chance.randint(0, size)]) for _ in range(RANKS - 1)), size]
        return edges[torch.distributed.get_rank() :][:2]

    return [weights_after(name, seed, partial(cuts_of, random.Random(seed)), RANKS) for name, seed in CASES]


def test_any_cuts_give_the_steps_of_whole_tensors():
    for (name, seed), *by_rank in zip(CASES, *run_on_ranks(on_random_shards, RANKS), strict=True):
        for whole, *pieces in zip(weights_after(name, seed, lambda size: (0, size), 1), *by_rank, strict=True):
            assert [value for piece in pieces for value in piece] == pytest.approx(whole, abs=1e-5), (name, seed)


def test_adafactor_is_torchs_in_any_number_of_dimensions():
    ours = weights_after("adafactor", 0, lambda size: (0, size), 1)
    torch.manual_seed(0)
    weights = [torch.randn(shape) for shape in SHAPES]
    optimizer = torch.optim.Adafactor(weights, lr=0.05, weight_decay=0.1)
    for _ in range(STEPS):
        for weight in weights:
            weight.grad = torch.randn(weight.shape)
        optimizer.step()
    for found, weight in zip(ours, weights, strict=True):
        assert found == pytest.approx(weight.view(-1).tolist(), abs=1e-5)


@pytest.mark.parametrize("shape", [(3, 16, 64), (1, 64, 16)])
def test_orthogonalizing_evens_the_singular_values_out_and_leaves_zeros(shape):
    values = torch.linalg.svdvals(orthogonalize(1e3 * torch.randn(shape, generator=torch.manual_seed(0))))
    assert 0.6 < values.min() < values.max() < 1.25
    assert not orthogonalize(torch.zeros(shape)).any()


@pytest.mark.parametrize("optimizer", ["muon", "adafactor"])
@pytest.mark.slow
def test_a_checkpoint_goes_on_in_another_layout(workshop, optimizer):
    what = (f"train.optimizer={optimizer}", "model.architecture=modernbert")
    first = workshop.train(*what, "train.workers=3", "train.zero_stage=3", "checkpoint.milestones=[8]")
    for workers, stage in (2, 1), (1, 0):
        how = (f"train.workers={workers}", f"train.zero_stage={stage}", "name=second")
        second = workshop.train(*what, *how, f"train.continue_from={{run: {first.config.run_url}, step: 8}}")
        assert second.column("loss") == pytest.approx(first.column("loss")[8:], rel=1e-4)


@pytest.mark.slow
def test_only_the_embeddings_learn_at_first_and_muon_keeps_one_moment_of_a_matrix(workshop):
    what = ("train.optimizer=muon", "train.embeddings_first_share=0.5", "checkpoint.milestones=[1, 10, 11]")
    outcome = workshop.train(*what, "train.workers=2", "train.zero_stage=2")
    first, frozen, thawed = (Checkpoint(checkpoint_folder(outcome.training, step)) for step in (1, 10, 11))

    def changed(later):
        names = first.shapes(WEIGHTS)
        return {name for name in names if (first.read(WEIGHTS, name) != later.read(WEIGHTS, name)).any()}

    assert changed(frozen) == {"model.bert.embeddings.word_embeddings.weight", "model.cls.predictions.bias"}
    matrix, positions = (
        "model.bert.encoder.layer.0.output.dense.weight",
        "model.bert.embeddings.position_embeddings.weight",
    )
    assert {matrix, positions} <= changed(thawed)
    assert matrix in first.shapes("exp_avg").keys() - first.shapes("exp_avg_sq").keys()
    assert positions in first.shapes("exp_avg_sq")


class Shampoo(AdamW):
    unshardable = "needs whole matrices"


@pytest.mark.parametrize("override", ["train.zero_stage=2", "train.offload=all"])
def test_a_users_optimizer_that_needs_whole_tensors_is_not_sharded(workshop, override):
    with pytest.raises(InputError, match=r"train\.zero_stage: .*Shampoo needs whole matrices"):
        workshop.config(f"train.optimizer={__name__}:Shampoo", override)
