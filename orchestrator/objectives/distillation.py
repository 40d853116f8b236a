"""Learning from a frozen teacher: its predictions as in DistilBERT, or its layers as in TinyBERT."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.data.packing import Rows
from orchestrator.errors import InputError
from orchestrator.models.architectures.base import Architecture
from orchestrator.models.building import matrix_weights
from orchestrator.models.forward import has_segments, summed_cross_entropy
from orchestrator.models.loading import StoredModel
from orchestrator.objectives.base import Batch, TokenLoss, is_text, text_tokens
from orchestrator.objectives.masked_lm import MaskedLM

# DistilBERT's names for BERT's modules.
_BERT_NAMES = {
    "transformer.layer": "encoder.layer",
    "attention.q_lin": "attention.self.query",
    "attention.k_lin": "attention.self.key",
    "attention.v_lin": "attention.self.value",
    "attention.out_lin": "attention.output.dense",
    "sa_layer_norm": "attention.output.LayerNorm",
    "ffn.lin1": "intermediate.dense",
    "ffn.lin2": "output.dense",
    "output_layer_norm": "output.LayerNorm",
}
_HEAD_NAMES = {
    "vocab_transform": ("cls.predictions.transform.dense", "lm_head.dense"),
    "vocab_layer_norm": ("cls.predictions.transform.LayerNorm", "lm_head.layer_norm"),
    "vocab_projector": ("cls.predictions.decoder", "lm_head.decoder"),
}
_LAYER = re.compile(r"(?<=layer\.)\d+|(?<=layers\.)\d+")


def inputs_for(model: Any, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A teacher and its student need not both tell the segments of a pair apart."""
    names = ["input_ids", "attention_mask", *["token_type_ids"] * has_segments(model.config)]
    return {name: batch[name] for name in names if name in batch}


class Teacher:
    def __init__(self, stored: StoredModel, auto_class: str) -> None:
        self._stored, self._auto_class = stored, auto_class

    @cached_property
    def config(self) -> Any:
        import transformers

        kind = self._stored.config.get("model_type")
        known = getattr(transformers, self._auto_class)._model_mapping
        if kind not in transformers.CONFIG_MAPPING or transformers.CONFIG_MAPPING[kind] not in known:
            raise InputError(f"is a '{kind}' model, which {self._auto_class} does not load", self._stored.key)
        return transformers.CONFIG_MAPPING[kind].from_dict(dict(self._stored.config))

    def check_length(self, length: int) -> None:
        # RoBERTa and its kin count positions from after their padding token.
        first = self.config.pad_token_id + 1 if self.config.model_type.endswith(("roberta", "camembert")) else 0
        if (most := getattr(self.config, "max_position_embeddings", length) - first) < length:
            raise InputError(f"reads at most {most} tokens, and the sequences have {length}", self._stored.key)

    @cached_property
    def model(self) -> Any:
        """It is loaded at its first use, whole on every rank."""
        with torch.random.fork_rng(devices=[]):  # Loading may draw numbers, which would shift a step's dropout.
            model, missing = self._stored.load(self._auto_class, dtype=torch.float32)
        if missing := [name for name in missing if "pooler" not in name]:
            raise InputError(f"has no {missing[0]}, which a teacher needs", self._stored.key)
        return model.eval().requires_grad_(False)

    def beside(self, student_states: Tensor) -> Any:
        """The model, on the device and in the precision of the student."""
        if (self.model.device, self.model.dtype) != (student_states.device, student_states.dtype):
            # Buffers stay in fp32, as the student's do: rounded rotary frequencies would misplace distant tokens.
            for weight in self.model.to(student_states.device).parameters():
                weight.data = weight.data.to(student_states.dtype)
        return self.model

    def weights_for(self, student: Any, note: Callable[[str], None]) -> Callable[[str], Tensor | None]:
        """The embeddings, the head, and evenly spaced layers from the first to the last, by the student's names."""
        layers = np.linspace(0, self.config.num_hidden_layers - 1, student.config.num_hidden_layers).round().astype(int)
        theirs, found = self.model.state_dict(), {}
        for name, weight in student.named_parameters():
            candidates = self._names_for(_LAYER.sub(lambda match: str(layers[int(match[0])]), name), student)
            value = next((theirs[other] for other in candidates if other in theirs), None)
            if value is not None and "position_embeddings" in name:  # RoBERTa keeps two rows for its padding.
                value = value[-len(weight) :] if 0 < len(value) - len(weight) <= 2 else value[: len(weight)]
            if value is not None and value.shape == weight.shape:
                found[name] = value
        if not any(_LAYER.search(name) and value.dim() > 1 for name, value in found.items()):
            note("the teacher's layers have another shape or kind than the student's, so the student starts at random")
            return lambda name: None
        note(f"the student starts from the teacher's layers {', '.join(map(str, layers))}")
        return found.get

    def _names_for(self, name: str, student: Any) -> list[str]:
        first, _, rest = name.partition(".")
        if first != student.base_model_prefix:
            return [name, *(f"{head}.{rest}" for head in _HEAD_NAMES.get(first, ()))]
        renamed = rest
        for ours, theirs in _BERT_NAMES.items():
            renamed = renamed.replace(ours, theirs)
        return [f"{self.model.base_model_prefix}.{inner}" for inner in (rest, renamed)]


class Distillation(MaskedLM):
    predicted_share = 1.0

    @cached_property
    def teacher(self) -> Teacher:
        return Teacher(self.models["teacher"], "AutoModelForMaskedLM")

    def learner(self, model: Any) -> nn.Module:
        self.teacher.check_length(self.longest_sequence)
        return DistillationLoss(model, self.architecture, self.teacher, self.settings.temperature, self.weights)

    def active_weights(self, learner: Any) -> float:
        return super().active_weights(learner) + self.frozen_parameters / 3

    def label_counts(self, batch: Batch) -> dict[str, int]:
        return super().label_counts(batch) | dict.fromkeys(("predictions", "cosine"), text_tokens(batch))

    def _inherited(self, model: Any, note: Callable[[str], None]) -> Callable[[str], Tensor | None]:
        if "pretrained" in self.models or not self.settings.start_from_teacher:
            return super()._inherited(model, note)
        return self.teacher.weights_for(model, note)


class DistillationLoss(TokenLoss):
    def __init__(
        self, model: Any, architecture: Architecture, teacher: Teacher, temperature: float, weights: Mapping[str, float]
    ) -> None:
        super().__init__(model, architecture)
        self._teacher, self._temperature, self._weights = teacher, temperature, weights
        widths = model.config.hidden_size, teacher.config.hidden_size
        self.projection = nn.Identity() if widths[0] == widths[1] else nn.Linear(*widths)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:  # type: ignore[override]
        if not self.training:
            return super().forward(batch)
        text = is_text(batch).flatten()
        hidden = self.encode(positions=text.nonzero()[:, 0], **inputs_for(self.model, batch))[0]
        logits = self.logits(hidden).float()
        with torch.no_grad():
            frozen = self._teacher.beside(hidden)
            taught = frozen(**inputs_for(frozen, batch), output_hidden_states=True)
            targets = (taught.logits.flatten(0, 1)[text, : logits.shape[1]].float() / self._temperature).log_softmax(-1)
        softened = (logits[:, : targets.shape[1]] / self._temperature).log_softmax(-1)
        divergence = nn.functional.kl_div(softened, targets, reduction="sum", log_target=True)
        similarity = torch.cosine_similarity(
            self.projection(hidden).float(), taught.hidden_states[-1].flatten(0, 1)[text].float()
        )
        terms = {
            "tokens": summed_cross_entropy(logits[text.cumsum(0)[batch["positions"]] - 1], batch["labels"]),
            # Softening shrinks the gradient by the temperature's square, which this gives back.
            "predictions": self._temperature**2 * divergence,
            "cosine": (1 - similarity).sum(),
        }
        return {term: self._weights[term] * value for term, value in terms.items()}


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


class LayerDistillation(MaskedLM):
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

    def active_weights(self, learner: Any) -> float:
        table = self.teacher.config.vocab_size * self.teacher.config.hidden_size
        return matrix_weights(learner) + (self.frozen_parameters - table) / 3

    def reference_objective(self) -> LayerDistillation:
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
