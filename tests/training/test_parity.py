"""However a step is split over ranks, passes and ZeRO stages, it is the step that plain PyTorch takes."""

from functools import cache
from itertools import product

import pytest
import torch
import transformers

from orchestrator.data.loader import DataLoader
from orchestrator.launch.trials import for_transformers
from orchestrator.objectives.base import objective_of
from orchestrator.store.cache import FileCache
from orchestrator.tokenization.text import Vocabulary
from orchestrator.training.optimizers import Lamb
from orchestrator.training.schedule import Schedule
from tests.support.sampling import usually

# Whole words give the ranks unequal numbers of labels, and 7 rows do not divide by 2.
UNEVEN = ("objective.unit=word", "train.batch_size=7")


class TorchMuon:
    """torch's own Muon and AdamW, as one optimiser."""

    def __init__(self, model):
        output = model.get_output_embeddings()
        hidden = [
            layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Linear) and layer is not output
        ]
        others = [weight for weight in model.parameters() if all(weight is not matrix for matrix in hidden)]
        groups = [{"params": [weight], "weight_decay": 0.01 * (weight.dim() > 1)} for weight in others]
        self.parts = [
            torch.optim.Muon(hidden, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-6),
        ]
        self.param_groups = [group for part in self.parts for group in part.param_groups]

    def step(self):
        with pytest.MonkeyPatch.context() as patch:  # It would round to bf16, whatever the precision.
            patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
            for part in self.parts:
                part.step()

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()


@cache
def plain_pytorch(workshop, *overrides):
    """transformers' own model, its full logits and its own mean loss, on whole batches."""
    config = workshop.config(*overrides, "train.micro_batch_size=1000")
    train, vocabulary = config.train, Vocabulary(config.tokenizer.vocab_size)
    objective = objective_of(config, vocabulary)
    model_config = objective.spec.model_config
    model = getattr(transformers, model_config.architectures[0])(model_config)
    initial = objective.spec.initial_weights(print)
    for name, weight in model.named_parameters():
        weight.data = initial(f"model.{name}")
    groups = [
        {"params": [weight for weight in model.parameters() if weight.dim() > 1], "weight_decay": 0.01},
        {"params": [weight for weight in model.parameters() if weight.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = {
        "muon": lambda: TorchMuon(model),
        "adamw": lambda: torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-6),
        "adafactor": lambda: torch.optim.Adafactor(groups),
        "lamb": lambda: Lamb().build(groups, train),
    }[train.optimizer]()
    tokens, files = workshop.prepared.result("tokens"), FileCache(workshop.folder, 1 << 30)
    loader, schedule = DataLoader(config, objective, tokens, files), Schedule(train, train.steps)
    losses, norms = [], []
    for step in range(1, train.steps + 1):
        _, rows, length, _ = schedule.at(step)
        (batch,) = loader.micro_batches(schedule.tokens_after(step - 1), rows, length)
        loss = model(**for_transformers(batch, config.objective_kind == "clm")).loss
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm or float("inf")).item())
        for group in optimizer.param_groups:
            group["lr"] = schedule.learning_rate(step)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, norms


def check(workshop, what, how, tolerance=1e-4):
    losses, norms = plain_pytorch(workshop, *what)
    outcome = workshop.train(*what, *how)
    assert outcome.column("step") == list(range(1, 21))
    assert outcome.column("loss") == pytest.approx(losses, rel=tolerance)
    assert outcome.column("grad_norm") == pytest.approx(norms, rel=tolerance)
    return outcome


@pytest.mark.parametrize(
    ("workers", "stage", "micro_batch"),
    usually(
        [(1, 0, 32), (1, 0, 2), (2, 0, 3), (2, 1, 1), (2, 2, 3), (2, 3, 3), (3, 2, 2)],
        [(1, 0, 32), (1, 0, 2), (1, 3, 3), *product([2], range(4), (1, 3, 32)), (3, 2, 2)],
    ),
)
def test_every_layout_takes_the_steps_of_plain_pytorch(workshop, workers, stage, micro_batch):
    how = (f"train.workers={workers}", f"train.zero_stage={stage}", f"train.micro_batch_size={micro_batch}")
    summary = check(workshop, UNEVEN, how).result("train").summary
    assert (summary["workers"], summary["zero_stage"]) == (workers, stage)


def test_the_reference_learns_and_is_clipped(workshop):
    losses, norms = plain_pytorch(workshop, *UNEVEN)
    assert losses[-1] < losses[0] - 0.2
    assert max(norms) > 1


@pytest.mark.parametrize(
    ("architecture", "stage"), usually([("modernbert", 1), ("gpt2", 3)], product(["modernbert", "gpt2"], [1, 3]))
)
@pytest.mark.slow
def test_other_architectures(workshop, architecture, stage):
    how = ("train.workers=2", f"train.zero_stage={stage}", "train.micro_batch_size=3")
    uneven = UNEVEN[1:] if architecture == "gpt2" else UNEVEN  # A decoder masks nothing.
    check(workshop, (*uneven, f"model.architecture={architecture}"), how)


@pytest.mark.slow
def test_a_rank_with_no_row_at_all(workshop):
    check(workshop, ("train.batch_size=1",), ("train.workers=2", "train.zero_stage=3"))


@pytest.mark.parametrize(
    "how",
    [
        ("train.zero_stage=0", "train.activation_checkpointing=true"),
        pytest.param(("train.zero_stage=3", "train.activation_checkpointing=true"), marks=pytest.mark.exhaustive),
        pytest.param(("train.zero_stage=1", "train.offload=optimizer"), marks=pytest.mark.exhaustive),
        ("train.zero_stage=2", "train.offload=optimizer"),
        ("train.zero_stage=3", "train.offload=all"),
        ("train.zero_stage=3", "train.workers=4", "train.deepspeed.zero_optimization.zero_hpz_partition_size=2"),
        ("train.zero_stage=3", "train.deepspeed.zero_optimization.overlap_comm=true"),
        ("train.zero_stage=2", "train.deepspeed.zero_optimization={overlap_comm: true, reduce_scatter: true}"),
        pytest.param(("train.zero_stage=3", "train.deepspeed=null"), marks=pytest.mark.exhaustive),
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_saving_memory_changes_no_result(workshop, how):
    check(workshop, UNEVEN, ("train.workers=2", "train.micro_batch_size=3", *how))


@pytest.mark.parametrize(
    ("optimizer", "workers", "stage"),
    usually(
        [*product(["muon"], [3], range(4)), *product(["lamb", "adafactor"], [2], [1, 3]), ("adafactor", 1, 0)],
        product(["muon", "lamb", "adafactor"], [1, 2, 3], range(4)),
    ),
)
@pytest.mark.slow
def test_optimizers_that_need_whole_tensors_work_on_shards(workshop, optimizer, workers, stage):
    how = (f"train.workers={workers}", f"train.zero_stage={stage}", "train.micro_batch_size=2")
    # The keys' bias has no gradient but rounding errors, which Adafactor's tiny epsilon would blow up into steps.
    model = ["model.architecture=modernbert"] * (optimizer == "adafactor")
    check(workshop, (*UNEVEN, *model, f"train.optimizer={optimizer}"), how)


@pytest.mark.parametrize(
    ("how", "tolerance"),
    [
        (("train.zero_stage=3", "train.offload=all", "train.deepspeed.zero_optimization.sub_group_size=2000"), 1e-4),
        (("train.zero_stage=2", "train.offload=optimizer"), 1e-4),
        (("train.zero_stage=1", "train.precision=bf16"), 0.05),
        (("train.zero_stage=0", "train.precision=bf16"), 0.05),
    ],
    ids=str,
)
@pytest.mark.slow
def test_muon_with_offload_and_in_bf16(workshop, how, tolerance):
    check(workshop, (*UNEVEN, "train.optimizer=muon"), ("train.workers=2", *how), tolerance)


@pytest.mark.slow
def test_phases_and_a_ramp_change_the_number_of_passes_on_the_way(workshop):
    what = (
        "train.phases=[{share: 0.7, sequence_length: 16}, {share: 0.3, batch_size: 3}]",
        "train.batch_ramp={start: 1, share: 0.4}",
        "train.max_grad_norm=0",
    )
    check(workshop, what, ("train.workers=2", "train.zero_stage=2", "train.micro_batch_size=2"))


@pytest.mark.parametrize(
    ("precision", "stage"),
    usually([("fp16", 0), ("bf16", 1), ("bf16", 2), ("fp16", 3)], product(["bf16", "fp16"], range(4))),
)
@pytest.mark.slow
def test_half_precision_stays_near_fp32(workshop, precision, stage):
    # From a scale at which nothing overflows, so that no step is skipped.
    how = ("train.workers=2", "train.micro_batch_size=3", "train.deepspeed.fp16.initial_scale_power=8")
    check(workshop, UNEVEN, (*how, f"train.zero_stage={stage}", f"train.precision={precision}"), tolerance=0.05)
