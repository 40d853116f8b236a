"""A task as the training loop sees it: the batches of each step, and the module that turns them into losses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any

import numpy as np
import transformers
from torch import Tensor, nn

from orchestrator.evaluation import loading
from orchestrator.evaluation.divergence import LossWatch
from orchestrator.evaluation.framing import batch_of, padded
from orchestrator.evaluation.kinds.supervised import IGNORED, Lesson, Supervised
from orchestrator.models.losses import summed_cross_entropy
from orchestrator.objectives.base import Batch
from orchestrator.objectives.randomness import permutation

# What one more pass costs, in tokens of padding. A GPU is idle on a small one.
_PASS_COST_ON_CPU, _PASS_COST_ON_GPU = 128, 4096


class Learner(nn.Module):
    """Adds GPT-1's auxiliary loss for a decoder: predicting each next token of the task's own text."""

    def __init__(self, kind: Supervised, watch: LossWatch | None = None) -> None:
        super().__init__()
        self._watch = watch
        self.network, self._task_loss, self._weight = kind.network, kind.loss, kind.task.language_model_weight
        is_wanted = loading.style_of(kind.config) == "causal" and self._weight and not kind.task.frozen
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
    whole = loading.load_model(transformers.AutoModelForCausalLM, kind.folder, loading.load_config(kind.folder))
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

    def passes(self, tokens_before: int, batch_size: int, length: int) -> list[Batch]:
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
