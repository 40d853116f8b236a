"""Fine-tunes with the loop that pretrains, and keeps the epoch that scores best."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache
from statistics import fmean
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from orchestrator.config.evaluate import TaskConfig
from orchestrator.config.training import CheckpointConfig, TrainConfig
from orchestrator.data.sampling import permutation
from orchestrator.errors import InputError
from orchestrator.evaluation import models
from orchestrator.evaluation.data.dataset import Dataset
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.encoding import batch_of, padded
from orchestrator.evaluation.kinds.supervised import IGNORED, Lesson, Supervised
from orchestrator.evaluation.language_model import LossWatch
from orchestrator.evaluation.metrics import Metrics
from orchestrator.evaluation.models import style_of
from orchestrator.models.forward import speed_up_dropout, summed_cross_entropy
from orchestrator.objectives.base import Batch
from orchestrator.training import devices
from orchestrator.training.checkpointing import TrainState
from orchestrator.training.deepspeed_engine import Layout
from orchestrator.training.loop import Item, NoCheckpoints, SingleDeviceEngine, SingleProcessGroup, TrainingLoop
from orchestrator.training.schedule import Schedule, Segment
from orchestrator.training.status import Request


@contextmanager
def learning_only(model: Any, tokens: Collection[int]) -> Iterator[None]:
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


def peak_rate(task: TaskConfig, config: Any) -> float:
    """BERT's or GPT-1's rate at their width. Narrower models need more: ELECTRA takes 3e-4 at 256 and 1e-4 at 768."""
    at_base_width = 6.25e-5 if style_of(config) == "causal" else 3e-5
    usual = _HIGHEST if task.frozen else min(at_base_width * (768 / config.hidden_size) ** 1.5, _HIGHEST)
    return task.learning_rate or usual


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


# What one more pass costs, in tokens of padding. A GPU is idle on a small one.
_PASS_COST_ON_CPU, _PASS_COST_ON_GPU = 128, 4096


class Learner(nn.Module):
    """Adds GPT-1's auxiliary loss for a decoder: predicting each next token of the task's own text."""

    def __init__(self, kind: Supervised, watch: LossWatch | None = None) -> None:
        super().__init__()
        self._watch = watch
        self.network, self._task_loss, self._weight = kind.network, kind.loss, kind.task.language_model_weight
        is_wanted = models.style_of(kind.config) == "causal" and self._weight and not kind.task.frozen
        self.output_matrix = _output_matrix(kind) if is_wanted else None

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs: list[Any] = []
        with self.network.model.base_model.register_forward_hook(lambda _, given, output: outputs.append(output)):
            scores = self.network(batch).float()
        losses = {"task": self._task_loss(scores, batch)}
        if self._watch:
            self._watch.add(losses["task"], self._task_loss(scores.new_zeros(scores.shape), batch), len(batch["rows"]))
        if self.output_matrix is not None:
            logits = outputs[0].last_hidden_state[:, :-1][batch["has_next"]] @ self.output_matrix.T
            following = batch["input_ids"][:, 1:][batch["has_next"]]
            losses["language"] = self._weight * summed_cross_entropy(logits, following)
        return losses


def _output_matrix(kind: Supervised) -> nn.Parameter:
    if kind.config.tie_word_embeddings:
        return kind.network.model.get_input_embeddings().weight
    whole = models.load_model(transformers.AutoModelForCausalLM, kind.folder, models.load_config(kind.folder))
    return whole.get_output_embeddings().to(kind.device).weight


class Course:
    """The loop's feed and objective. A step's batch is a function of the seed and the step."""

    def __init__(self, kind: Supervised, lessons: Sequence[Lesson], seed: int, with_language: bool) -> None:
        self._task, self._lessons, self.seed, self._pad = kind.task, lessons, seed, kind.config.pad_token_id
        self._lengths = np.array([max(len(row.ids) for row in lesson.rows) for lesson in lessons])
        self._rows = np.array([len(lesson.rows) for lesson in lessons])
        self._pass_cost = _PASS_COST_ON_CPU if kind.device.type == "cpu" else _PASS_COST_ON_GPU
        self._added = [at for at, token in kind.tokenizer.added_tokens_decoder.items() if token.special]
        self.with_language, self._epoch = with_language, lru_cache(1)(self._plan_epoch)
        self.tokens = {piece for lesson in lessons for row in lesson.rows for piece in row.ids}
        self.steps_per_epoch = -(-len(lessons) // kind.task.batch_size)
        # Means, not a batch's own counts: or else a word would weigh more in a batch of short sentences.
        self._per_lesson = {"task": fmean(lesson.weight for lesson in lessons)}
        if with_language:
            framing = kind.framer.max_length - kind.framer.room()
            texts = (sum(len(row.ids) - framing - len(row.starts) + 1 for row in one.rows) for one in lessons)
            self._per_lesson["language"] = fmean(texts)

    def label_counts(self, batch: Batch) -> dict[str, float]:
        return {term: mean * len(batch["rows"]) for term, mean in self._per_lesson.items()}

    def micro_batches(self, tokens_before: int, batch_size: int, length: int) -> list[Batch]:
        epoch, step = divmod(tokens_before // (batch_size * length), self.steps_per_epoch)
        chosen, most = self._epoch(epoch)[step], self._task.micro_batch_size
        # The batch is random, since like lengths have like labels. How it is cut into passes changes no gradient.
        groups = (
            self._by_length(chosen[self._lengths[chosen].argsort(kind="stable")])
            if self._task.group_by_length
            else [chosen]
        )
        return [self._batch(part) for group in groups for part in np.array_split(group, -(-len(group) // most))]

    def _plan_epoch(self, epoch: int) -> list[np.ndarray]:
        order, size = permutation(len(self._lessons), self.seed, epoch), self._task.batch_size
        return [order[start : start + size] for start in range(0, len(order), size)]

    def _by_length(self, ascending: np.ndarray) -> list[np.ndarray]:
        """Cuts where that saves the most padding, for as long as it saves more than a pass costs."""
        lengths = self._lengths[ascending]
        saved = self._rows[ascending].cumsum() * (lengths[-1] - lengths)
        if saved.max() <= self._pass_cost:
            return [ascending]
        return [group for part in np.split(ascending, [saved.argmax() + 1]) for group in self._by_length(part)]

    def _batch(self, indices: np.ndarray) -> Batch:
        lessons = [self._lessons[index] for index in indices]
        batch = batch_of([row for lesson in lessons for row in lesson.rows], self._pad)
        batch["targets"] = padded([lesson.target for lesson in lessons], IGNORED, np.float32)
        batch["rows"] = np.array([len(lesson.rows) for lesson in lessons])
        if self.with_language:
            batch["has_next"] = (batch["attention_mask"][:, 1:] == 1) & ~np.isin(batch["input_ids"][:, 1:], self._added)
        return batch


Report = Callable[[float, str], None]
"""Takes the share of the work that is done, and a few words."""


def fine_tune(
    kind: Supervised,
    data: Dataset,
    seed: int,
    score_of: Callable[[Metrics], float],
    report: Report,
    lessons: Sequence[Lesson] = (),
) -> dict[str, Any]:
    """Leaves `kind` with the weights and the threshold of the best epoch, and returns the training's record."""
    lessons = lessons or kind.lessons(data.train)
    watch = LossWatch(len(lessons), kind.task.batch_size)
    learner = Learner(kind, watch)
    course = Course(kind, lessons, seed, with_language=learner.output_matrix is not None)
    rates = {"learning_rate": peak_rate(kind.task, kind.config), "warmup_share": kind.task.warmup_share}
    record = run_loop(kind, learner, course, kind.task.epochs, rates, data.dev, score_of, report)
    watch.check(record["best_epoch"])
    return record


def run_loop(
    kind: Supervised,
    learner: nn.Module,
    course: Course,
    epoch_count: int,
    rates: Mapping[str, Any],
    dev: Sequence[Example],
    score_of: Callable[[Metrics], float],
    report: Report,
) -> dict[str, Any]:
    """`rates` has the keys of `train` that set the schedule."""
    task, device, model = kind.task, kind.device, kind.network.model
    train = TrainConfig(
        batch_size=task.batch_size,
        weight_decay=task.weight_decay,
        betas=(0.9, 0.999),
        epsilon=1e-8,
        validate_every=course.steps_per_epoch,
        # A training of fewer steps must not end, and be scored, without having taken one.
        max_non_finite_steps=min(TrainConfig().max_non_finite_steps, epoch_count * course.steps_per_epoch),
        **rates,
    )
    precision = task.precision if task.precision != "auto" else "bf16" if devices.has_fast_bf16(device) else "fp32"
    if device.type == "cpu" and not kind.config.is_encoder_decoder:
        speed_up_dropout(model)
    schedule = Schedule(train, epoch_count * course.steps_per_epoch)
    epochs, layout = _Epochs(kind, dev, score_of, schedule.steps, report), Layout(device, 0, precision)
    # The language-model loss reaches every row of a table that is also the output layer.
    with nullcontext() if course.with_language else learning_only(model, course.tokens):
        TrainingLoop(
            train=train,
            checkpoint=CheckpointConfig(),
            seed=course.seed,
            schedule=schedule,
            objective=course,
            loader=course,
            engine=SingleDeviceEngine(learner.train(), train, layout, layer_shares(model, task.layer_decay)),
            group=SingleProcessGroup(),
            saver=NoCheckpoints(),
            metrics_logger=epochs,
            validate=epochs.validate,
            state=TrainState(train.optimizer, tokenizer=""),
            on_divergence=lambda finding: InputError(f"{finding}. Lower the task's `learning_rate`"),
        ).run()
        best_epoch = epochs.restore_best()
    record = {"learning_rate": train.learning_rate, "steps": schedule.steps, "precision": precision}
    return record | {"best_epoch": best_epoch, "epochs": epochs.lines}


class _Epochs:
    """The loop's journal and its validation."""

    request = Request.NONE

    def __init__(
        self, kind: Supervised, dev: Sequence[Example], score_of: Callable[[Metrics], float], steps: int, report: Report
    ) -> None:
        self._kind, self._dev, self._score_of, self._steps, self._report = kind, dev, score_of, steps, report
        self.lines: list[dict[str, Any]] = []
        self._losses: list[float] = []
        self._best_score, self._best_epoch = -math.inf, kind.task.epochs
        self._best_weights: dict[str, Any] = {}
        self._best_setup = kind.setup

    def validate(self, sequence_length: int) -> Metrics:
        if not self._dev:
            return {}
        kind, epoch = self._kind, len(self.lines) + 1
        scores = kind.develop(self._dev)
        kind.network.train()
        if (score := self._score_of(scores)) >= self._best_score:
            self._best_score, self._best_epoch, self._best_setup = score, epoch, replace(kind.setup)
            learning = kind.network.named_parameters() if epoch < kind.task.epochs else ()
            self._best_weights = {
                name: one.detach().to("cpu", copy=True) for name, one in learning if one.requires_grad
            }
        return scores

    def restore_best(self) -> int:
        self._kind.network.load_state_dict(self._best_weights, strict=False)
        self._kind.setup = self._best_setup
        return self._best_epoch

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]:
        return iter(batches)

    def record(
        self, state: TrainState, segment: Segment, loss: float, norm: float | None, rate: float, scores: Any
    ) -> None:
        self._losses += [loss] * math.isfinite(loss)
        self._report(state.step / self._steps, f"step {state.step:,} of {self._steps:,}")
        if scores is not None:
            mean = sum(self._losses) / len(self._losses) if self._losses else None
            self.lines.append({"epoch": len(self.lines) + 1, "loss": mean, "dev": scores})
            self._losses = []

    def flush(self) -> None:
        pass
