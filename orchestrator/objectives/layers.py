"""TinyBERT's losses: the student's embeddings, hidden states and attention scores follow the teacher's."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.errors import InputError
from orchestrator.models.building import matrix_weights
from orchestrator.objectives.base import Batch, is_text, text_tokens
from orchestrator.objectives.masked import MaskedTokens
from orchestrator.objectives.packing import Rows
from orchestrator.objectives.teacher import Teacher, inputs_for

_QUERIES, _KEYS = ("query", "q_lin"), ("key", "k_lin")


class Inside(NamedTuple):
    states: tuple[Tensor, ...]
    """The embeddings' output, and then each layer's."""
    queries: list[Tensor]
    keys: list[Tensor]

    def scores(self, layer: int, heads: int) -> Tensor:
        """Attention before its softmax, which transformers does not return. Layers count from 1."""
        queries, keys = (
            values[layer - 1].float().unflatten(-1, (heads, -1)).transpose(1, 2) for values in (self.queries, self.keys)
        )
        return queries @ keys.transpose(2, 3) * queries.shape[-1] ** -0.5


def look_inside(backbone: Any, **inputs: Tensor | None) -> tuple[Inside, Any]:
    """Runs a backbone, and returns its output too."""
    queries: list[Tensor] = []
    keys: list[Tensor] = []
    hooks = [
        module.register_forward_hook(lambda module, arguments, output, kept=kept: kept.append(output))
        for name, module in backbone.named_modules()
        for names, kept in ((_QUERIES, queries), (_KEYS, keys))
        if name.rpartition(".")[2] in names
    ]
    output = backbone(**inputs, output_hidden_states=True)
    for hook in hooks:
        hook.remove()
    if len(queries) != len(output.hidden_states) - 1:
        message = f"is a '{backbone.config.model_type}' model, whose attention scores cannot be read as BERT's are"
        raise InputError(message, "objective.teacher")
    return Inside(output.hidden_states, queries, keys), output


def layer_losses(
    student: Inside, teacher: Inside, projection: nn.Module, heads: int, text: Tensor
) -> dict[str, Tensor]:
    """Squared errors, averaged over widths and heads. They are summed over layers, and over tokens or their pairs."""
    depth, teacher_depth = len(student.states) - 1, len(teacher.states) - 1
    taught = [layer * teacher_depth // depth for layer in range(depth + 1)]
    projected = projection(torch.stack(student.states)).float()
    errors = (projected - torch.stack([teacher.states[layer] for layer in taught]).float()).square().mean(-1) * text
    pairs = text[:, :, None] & text[:, None, :]
    attention = [
        ((student.scores(layer, heads) - teacher.scores(taught[layer], heads)).square().mean(1) * pairs).sum()
        for layer in range(1, depth + 1)
    ]
    return {"embeddings": errors[0].sum(), "states": errors[1:].sum(), "attention": torch.stack(attention).sum()}


def check_pairing(student: Any, teacher: Any) -> None:
    """Takes the two transformers configs."""
    if student.num_attention_heads != teacher.num_attention_heads:
        heads = f"has {teacher.num_attention_heads} heads and the student {student.num_attention_heads}"
        raise InputError(f"{heads}, but attention is taught head by head: set model.config", "objective.teacher")
    if student.num_hidden_layers > teacher.num_hidden_layers:
        raise InputError(
            f"has {teacher.num_hidden_layers} layers, which is fewer than the student", "objective.teacher"
        )


class LayerDistillation(MaskedTokens):
    """The general phase, on plain text. Nothing is masked or predicted, so the export has no head."""

    predicted_share = 0.0
    model_class = "BertModel"

    @cached_property
    def teacher(self) -> Teacher:
        return Teacher(self.models["teacher"], "AutoModel")

    def learner(self, model: Any) -> nn.Module:
        check_pairing(model.config, self.teacher.config)
        self.teacher.check_length(self.longest_sequence)
        return LayerLoss(model, self.teacher, self.weights)

    def weights_met(self, learner: Any) -> float:
        table = self.teacher.config.vocab_size * self.teacher.config.hidden_size
        return matrix_weights(learner) + (self.frozen_parameters - table) / 3

    def yardstick(self) -> LayerDistillation:
        return self

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        tokens, _, present = self._frame(rows)
        segments = {"token_type_ids": self._segments(tokens, present)} if self.settings.has_pairs else {}
        return {"input_ids": tokens, "attention_mask": present, **segments}

    def label_counts(self, batch: Batch) -> dict[str, int]:
        pairs = int(np.square(is_text(batch).sum(1)).sum())
        return dict.fromkeys(("embeddings", "states"), text_tokens(batch)) | {"attention": pairs}


class LayerLoss(nn.Module):
    def __init__(self, model: Any, teacher: Teacher, weights: Mapping[str, float]) -> None:
        super().__init__()
        self.model, self._teacher, self._weights = model, teacher, weights
        self.projection = nn.Linear(model.config.hidden_size, teacher.config.hidden_size)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        student, output = look_inside(self.model, **inputs_for(self.model, batch))
        if not self.training:
            return {"logits": output.last_hidden_state.flatten(0, 1)}
        with torch.no_grad():
            frozen = self._teacher.beside(output.last_hidden_state)
            teacher, _ = look_inside(frozen, **inputs_for(frozen, batch))
        terms = layer_losses(student, teacher, self.projection, self.model.config.num_attention_heads, is_text(batch))
        return {term: self._weights[term] * value for term, value in terms.items()}
