"""Fine-tunes with the loop that pretrains, and keeps the epoch that scores best."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import lru_cache, partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from orchestrator.config.training import CheckpointConfig, TrainConfig
from orchestrator.data.sampling import permutation
from orchestrator.errors import RateTooHighError
from orchestrator.evaluation import models
from orchestrator.evaluation.dataset import Dataset
from orchestrator.evaluation.encoding import Row, batch_of, padded
from orchestrator.evaluation.examples import Example
from orchestrator.evaluation.metrics import Metrics
from orchestrator.evaluation.models import style_of
from orchestrator.evaluation.resuming import TrialCheckpoints
from orchestrator.evaluation.tasks.base import IGNORED, Features, Setup, SupervisedModel, SupervisedTask
from orchestrator.models.attention import use_own_attention
from orchestrator.models.losses import summed_cross_entropy
from orchestrator.objectives.base import Batch
from orchestrator.store.folder import Folder
from orchestrator.training import devices
from orchestrator.training.checkpointing import TrainState
from orchestrator.training.deepspeed_engine import Layout
from orchestrator.training.loop import DivergedError, Group, Item, TrainingLoop
from orchestrator.training.schedule import Schedule, Segment
from orchestrator.training.single_device import NoCheckpoints, ReplicatedEngine, SingleDeviceEngine
from orchestrator.training.status import Request


@contextmanager
def training_only_rows(model: Any, tokens: Collection[int]) -> Iterator[None]:
    """Within the block the table is frozen, and a small one learns what to add to the rows of `tokens`.

    The other rows would get no gradient, so Adam would not move them. Only weight decay differs: it draws these rows
    towards where they began, and not every row towards zero.
    """
    table = model.get_input_embeddings()
    # T5 reads its table through other modules that share the weight.
    is_shared = sum(weight is table.weight for _, weight in model.named_parameters(remove_duplicate=False)) > 1
    if type(table) is not nn.Embedding or not table.weight.requires_grad or is_shared:
        yield
        return
    rows = torch.tensor(sorted(set(tokens) - {table.padding_idx}), dtype=torch.long, device=table.weight.device)
    slots = rows.new_zeros(table.num_embeddings).index_put_((rows,), torch.arange(1, len(rows) + 1, device=rows.device))
    zeros = table.weight.new_zeros(len(rows) + 1, table.embedding_dim)
    table.changes = changes = nn.Embedding.from_pretrained(zeros, freeze=False, padding_idx=0)
    table.weight.requires_grad_(False)
    try:
        with table.register_forward_hook(lambda _, given, found: found + changes(slots[given[0]])):
            yield
    finally:
        table.weight[rows] += changes.weight[1:].detach()
        table.weight.requires_grad_(True)
        del table.changes


_HIGHEST = 1e-3
_LAYER_NUMBER = re.compile(r"(?:^|\.)(\d+)\.")


def peak_rate(task: SupervisedTask, config: Any) -> float:
    """BERT's or GPT-1's rate at their width. Narrower models need more: ELECTRA takes 3e-4 at 256 and 1e-4 at 768."""
    at_base_width = 6.25e-5 if style_of(config) == "causal" else 3e-5
    usual = _HIGHEST if task.frozen else min(at_base_width * (768 / config.hidden_size) ** 1.5, _HIGHEST)
    return next(iter(task.learning_rates), usual)


def layer_shares(model: Any, decay: float) -> Callable[[Tensor], float]:
    """ELECTRA's rule: `decay ** (L + 2 - depth)`, with the embeddings at depth 0, block i at i, the head at L + 2."""
    base = model.base_model
    numbers = {name: int(found[1]) + 1 for name, _ in base.named_parameters() if (found := _LAYER_NUMBER.search(name))}
    top = max(numbers.values(), default=0) + 2
    tables = {id(module.weight) for module in base.modules() if isinstance(module, nn.Embedding)}
    depths = {
        id(weight): numbers.get(name, 0 if id(weight) in tables or "emb" in name else top)
        for name, weight in base.named_parameters()
    }
    return lambda weight: decay ** (top - depths.get(id(weight), top))


# What one more micro-batch costs, in tokens of padding. A GPU is idle on a small one.
_SPLIT_COST_ON_CPU, _SPLIT_COST_ON_GPU = 128, 4096


_MOST_GROWTH = 3
_RECOVERED_BELOW = 0.1


class DivergenceMonitor(nn.Module):
    """Sums the task's loss beside that of all-zero scores, which is a blind guess on the very same batches."""

    sums: Tensor
    """By epoch. Epoch 0 is the first batch, before any step."""

    def __init__(self, epochs: int, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(epochs + 1, 2, dtype=torch.float64, device=device))

    def add(self, loss: Tensor, blind_loss: Tensor, epochs: Tensor) -> None:
        both = torch.stack([loss.detach(), blind_loss]).double()
        both = torch.where(both.isfinite().all(), both, 0)  # The loop skips such a step, and counts it.
        self.sums.index_add_(0, epochs, both.expand(len(epochs), 2))

    def check(self, kept_epoch: int, group: Group) -> None:
        """After a blow-up the loss often falls back to a blind guess's, with all that the model knew gone."""
        sums = group.sum_on_device(self.sums[: kept_epoch + 1].clone())
        first, *ratios = (sums[:, 0] / (sums[:, 1] + 1e-30)).tolist()
        if (worst := max(ratios)) > _MOST_GROWTH * max(first, 1) and ratios[-1] >= _RECOVERED_BELOW:
            raise RateTooHighError(
                f"the fine-tuning diverged: in epoch {ratios.index(worst) + 1} its loss was {worst:.3g} times that of "
                "a blind guess. Lower the task's `learning_rate`"
            )


class TaskLoss(nn.Module):
    """Adds GPT-1's auxiliary loss for a decoder: predicting each next token of the task's own text."""

    def __init__(self, task_model: SupervisedModel, monitor: DivergenceMonitor | None = None) -> None:
        super().__init__()
        self._monitor = monitor
        self.network, self._task_loss, self._weight = (
            task_model.network,
            task_model.loss,
            task_model.task.language_model_weight,
        )
        is_wanted = models.style_of(task_model.config) == "causal" and self._weight and not task_model.task.frozen
        self.output_matrix = _output_matrix(task_model) if is_wanted else None

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs: list[Any] = []
        with self.network.model.base_model.register_forward_hook(lambda _, given, output: outputs.append(output)):
            scores = self.network(batch).float()
        losses = {"task": self._task_loss(scores, batch)}
        if self._monitor:
            self._monitor.add(losses["task"], self._task_loss(scores.new_zeros(scores.shape), batch), batch["epochs"])
        if self.output_matrix is not None:
            logits = outputs[0].last_hidden_state[:, :-1][batch["has_next"]] @ self.output_matrix.T
            following = batch["input_ids"][:, 1:][batch["has_next"]]
            losses["language"] = self._weight * summed_cross_entropy(logits, following)
        return {term: loss * batch["weight"] for term, loss in losses.items()}


def _output_matrix(task_model: SupervisedModel) -> nn.Parameter:
    if task_model.config.tie_word_embeddings:
        return task_model.network.model.get_input_embeddings().weight
    whole = models.load_model(
        transformers.AutoModelForCausalLM, task_model.folder, models.load_config(task_model.folder)
    )
    return whole.get_output_embeddings().to(task_model.device).weight


class EpochLoader(ABC):
    """The loop's data loader and objective. A step's batch is a function of the seed and the step."""

    with_language = False

    def __init__(self, task_model: SupervisedModel, items: int, units: Sequence[Sequence[Row]], seed: int) -> None:
        """An epoch has each of the `items` once. A unit is the rows that must go through the model together."""
        self._task, self._group, self._pad = task_model.task, task_model.group, task_model.config.pad_token_id
        self._lengths = np.array([max(len(row.ids) for row in rows) for rows in units])
        self._row_counts = np.array(list(map(len, units)))
        self._split_cost = _SPLIT_COST_ON_CPU if task_model.device.type == "cpu" else _SPLIT_COST_ON_GPU
        self._order = lru_cache(1)(partial(permutation, items, seed))
        self.tokens = {piece for rows in units for row in rows for piece in row.ids}
        self.steps_per_epoch = -(-items // task_model.task.batch_size)

    @abstractmethod
    def label_counts(self, batch: Batch) -> dict[str, float]: ...

    @abstractmethod
    def batches_of(self, chosen: np.ndarray, epoch: int, step: int) -> list[Batch]:
        """This rank's micro-batches, one at least, for the step that has those items."""

    def micro_batches(self, tokens_before: int, batch_size: int, length: int) -> list[Batch]:
        epoch, step = divmod(tokens_before // (batch_size * length), self.steps_per_epoch)
        return self.batches_of(self._order(epoch)[step * batch_size :][:batch_size], epoch, step)

    def own_parts(self, units: np.ndarray, most: int) -> list[np.ndarray]:
        """This rank's share of `units`, in parts of at most so many."""
        # The batch is random, since length correlates with label. How it is cut into micro-batches changes no gradient.
        if self._task.group_by_length:
            units = units[self._lengths[units].argsort(kind="stable")]
        if not len(own := units[self._group.rank :: self._group.size]):
            return []
        groups = self._by_length(own) if self._task.group_by_length else [own]
        return [part for group in groups for part in np.array_split(group, -(-len(group) // most))]

    def _by_length(self, ascending: np.ndarray) -> list[np.ndarray]:
        """Cuts where that saves the most padding, for as long as it saves more than a micro-batch costs."""
        lengths = self._lengths[ascending]
        saved = self._row_counts[ascending].cumsum() * (lengths[-1] - lengths)
        if saved.max() <= self._split_cost:
            return [ascending]
        return [group for part in np.split(ascending, [saved.argmax() + 1]) for group in self._by_length(part)]


class TaskLoader(EpochLoader):
    def __init__(self, task_model: SupervisedModel, items: Sequence[Features], seed: int, with_language: bool) -> None:
        super().__init__(task_model, len(items), [item.rows for item in items], seed)
        self._items, self.with_language = items, with_language
        self._added = [at for at, token in task_model.tokenizer.added_tokens_decoder.items() if token.special]
        # Means, not a batch's own counts: or else a word would weigh more in a batch of short sentences.
        self._per_item = {"task": fmean(item.weight for item in items)}
        if with_language:
            framing = task_model.builder.max_length - task_model.builder.room()
            texts = (sum(len(row.ids) - framing - len(row.starts) + 1 for row in one.rows) for one in items)
            self._per_item["language"] = fmean(texts)

    def label_counts(self, batch: Batch) -> dict[str, float]:
        return {term: mean * len(batch["rows"]) * float(batch["weight"]) for term, mean in self._per_item.items()}

    def batches_of(self, chosen: np.ndarray, epoch: int, step: int) -> list[Batch]:
        parts = self.own_parts(chosen, self._task.micro_batch_size)
        # A rank for which no item is left takes part in the step with one that has no weight.
        about = {
            "weight": np.array(bool(parts), np.float32),
            "epochs": np.array([epoch + 1, *[0] * (epoch == step == 0)]),
        }
        return [self._batch(part) | about for part in parts or [chosen[:1]]]

    def _batch(self, indices: np.ndarray) -> Batch:
        items = [self._items[index] for index in indices]
        batch = batch_of([row for item in items for row in item.rows], self._pad)
        batch["targets"] = padded([item.target for item in items], IGNORED, np.float32)
        batch["rows"] = np.array([len(item.rows) for item in items])
        if self.with_language:
            batch["has_next"] = (batch["attention_mask"][:, 1:] == 1) & ~np.isin(batch["input_ids"][:, 1:], self._added)
        return batch


Report = Callable[[float, str], None]
"""Takes the share of the work that is done, and a few words."""


class Session(NamedTuple):
    """What a trial gives its training."""

    seed: int
    score_of: Callable[[Metrics], float]
    report: Report = lambda share, detail: None
    checkpoints: Folder | None = None

    def part(self, name: str, start: float, share: float) -> Session:
        """For one of several trainings in a row."""
        return self._replace(
            report=lambda done, detail: self.report(start + share * done, f"{name}, {detail}"),
            checkpoints=self.checkpoints and self.checkpoints / name,
        )


def schedule_of(task_model: SupervisedModel) -> dict[str, Any]:
    task = task_model.task
    return {"learning_rate": peak_rate(task, task_model.config), "warmup_share": task.warmup_share}


def fine_tune(
    task_model: SupervisedModel, data: Dataset, session: Session, items: Sequence[Features] = ()
) -> dict[str, Any]:
    """Leaves `task_model` with the weights and the threshold of the best epoch, and returns the training's record."""
    epochs, items = task_model.task.epochs, items or task_model.features(data.train)
    monitor = DivergenceMonitor(epochs, task_model.device)
    criterion = TaskLoss(task_model, monitor)
    loader = TaskLoader(task_model, items, session.seed, with_language=criterion.output_matrix is not None)
    record = run_loop(task_model, criterion, loader, epochs, schedule_of(task_model), data.dev, session)
    monitor.check(record["best_epoch"], task_model.group)
    return record


def run_loop(
    task_model: SupervisedModel,
    criterion: nn.Module,
    loader: EpochLoader,
    epoch_count: int,
    rates: Mapping[str, Any],
    dev: Sequence[Example],
    session: Session,
) -> dict[str, Any]:
    """`rates` has the keys of `train` that set the schedule."""
    task, device, model, group = task_model.task, task_model.device, task_model.network.model, task_model.group
    train = TrainConfig(
        batch_size=task.batch_size,
        weight_decay=task.weight_decay,
        betas=(0.9, 0.999),
        epsilon=1e-8,
        # A training of fewer steps must not end, and be scored, without having taken one.
        max_non_finite_steps=min(TrainConfig().max_non_finite_steps, epoch_count * loader.steps_per_epoch),
        **rates,
    )
    precision = task.precision if task.precision != "auto" else "bf16" if devices.has_fast_bf16(device) else "fp32"
    if device.type == "cpu" and not task_model.config.is_encoder_decoder:
        use_own_attention(model, device)
    schedule = Schedule(train, epoch_count * loader.steps_per_epoch)
    epochs, layout = _EpochLog(task_model, dev, session, schedule.steps), Layout(device, 0, precision)
    # The language-model loss reaches every row of a table that is also the output layer.
    with nullcontext() if loader.with_language else training_only_rows(model, loader.tokens):
        engine_class = ReplicatedEngine if group.size > 1 else SingleDeviceEngine
        engine = engine_class(criterion.train(), train, layout, layer_shares(model, task.layer_decay))
        state, saver = TrainState(train.optimizer, tokenizer=""), NoCheckpoints()
        if session.checkpoints:
            saver = TrialCheckpoints(session.checkpoints, {"engine": engine, "log": epochs}, group, schedule.steps)
            state = saver.restore(state)
        resumed_from = state.step or None
        loop = TrainingLoop(
            train=train,
            checkpoint=CheckpointConfig(every_minutes=task.checkpoint_minutes),
            seed=session.seed,
            schedule=schedule,
            objective=loader,
            loader=loader,
            engine=engine,
            group=group,
            saver=saver,
            metrics_logger=epochs,
            validate=epochs.validate,
            validate_every=loader.steps_per_epoch,
            state=state,
        )
        try:
            loop.run()
        except DivergedError as finding:
            raise RateTooHighError(f"{finding}. Lower the task's `learning_rate`") from None
        best_epoch = epochs.restore_best()
    record = {"learning_rate": train.learning_rate, "steps": schedule.steps, "precision": precision}
    return record | {
        "workers": group.size,
        "resumed_from": resumed_from,
        "best_epoch": best_epoch,
        "epochs": epochs.lines,
    }


class _EpochLog:
    """The loop's metrics logger and its validation."""

    request = Request.NONE

    def __init__(self, task_model: SupervisedModel, dev: Sequence[Example], session: Session, steps: int) -> None:
        self._task_model, self._dev, self._steps = task_model, dev, steps
        self._score_of, self._report = session.score_of, session.report
        self.lines: list[dict[str, Any]] = []
        self._losses: list[float] = []
        self._best_score, self._best_epoch = -math.inf, task_model.task.epochs
        self._best_weights: dict[str, Any] = {}
        self._best_setup = task_model.setup

    def validate(self, sequence_length: int) -> Metrics:
        if not self._dev:
            return {}
        task_model, epoch = self._task_model, len(self.lines) + 1
        scores = task_model.validate(self._dev)
        task_model.network.train()
        if (score := self._score_of(scores)) >= self._best_score:
            self._best_score, self._best_epoch, self._best_setup = score, epoch, replace(task_model.setup)
            learning = task_model.network.named_parameters() if epoch < task_model.task.epochs else ()
            self._best_weights = {
                name: one.detach().to("cpu", copy=True) for name, one in learning if one.requires_grad
            }
        return scores

    def state(self) -> tuple[dict[str, Tensor], Any]:
        best = {"score": self._best_score, "epoch": self._best_epoch, "setup": asdict(self._best_setup)}
        return self._best_weights, {"lines": self.lines, "losses": self._losses, "best": best}

    def load(self, tensors: dict[str, Tensor], rest: Any) -> None:
        self._best_weights, self.lines, self._losses, best = tensors, rest["lines"], rest["losses"], rest["best"]
        self._best_score, self._best_epoch, self._best_setup = best["score"], best["epoch"], Setup(**best["setup"])

    def restore_best(self) -> int:
        self._task_model.network.load_state_dict(self._best_weights, strict=False)
        self._task_model.setup = self._best_setup
        return self._best_epoch

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]:
        return iter(batches)

    def began(self, step: int) -> None:
        self._report(step / self._steps, f"step {step:,} of {self._steps:,}")

    def record(
        self, state: TrainState, segment: Segment, loss: float, norm: float | None, rate: float, scores: Any
    ) -> None:
        self._losses += [loss] * math.isfinite(loss)
        if scores is not None:
            mean = sum(self._losses) / len(self._losses) if self._losses else None
            self.lines.append({"epoch": len(self.lines) + 1, "loss": mean, "dev": scores})
            self._losses = []

    def note(self, message: str) -> None:
        pass

    def flush(self) -> None:
        pass
