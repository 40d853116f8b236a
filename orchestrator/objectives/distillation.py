"""Learning from a frozen teacher: its predictions as in DistilBERT, or its layers as in TinyBERT."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from orchestrator.config.model import NeverIgnored
from orchestrator.config.section import How, Pretrained
from orchestrator.data.packing import Rows
from orchestrator.errors import InputError
from orchestrator.models.architectures import architectures_by_type, matrix_weights
from orchestrator.objectives.base import Batch, Objective, Problems, is_text, text_tokens
from orchestrator.objectives.masked_lm import EncoderObjective, MaskingObjective

if TYPE_CHECKING:
    from torch import Tensor, nn

    from orchestrator.config.schema import Config
    from orchestrator.models.forward import Learner
    from orchestrator.models.loading import StoredModel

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
    from orchestrator.models.forward import has_segments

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
        known = architectures_by_type().get(self.config.model_type)
        first = known.first_position(self.config.pad_token_id) if known else 0
        if (most := getattr(self.config, "max_position_embeddings", length) - first) < length:
            raise InputError(f"reads at most {most} tokens, and the sequences have {length}", self._stored.key)

    @cached_property
    def model(self) -> Any:
        """It is loaded at its first use, whole on every rank."""
        import torch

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

    def weights_for(self, student: Any, note: Callable[[str], None]) -> dict[str, Tensor]:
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
            return {}
        note(f"the student starts from the teacher's layers {', '.join(map(str, layers))}")
        return found

    def _names_for(self, name: str, student: Any) -> list[str]:
        first, _, rest = name.partition(".")
        if first != student.base_model_prefix:
            return [name, *(f"{head}.{rest}" for head in _HEAD_NAMES.get(first, ()))]
        renamed = rest
        for ours, theirs in _BERT_NAMES.items():
            renamed = renamed.replace(ours, theirs)
        return [f"{self.model.base_model_prefix}.{inner}" for inner in (rest, renamed)]


class TeacherObjective(Objective):
    """Learns from a frozen model."""

    teacher_class: ClassVar[str] = "AutoModel"

    teacher: Annotated[Pretrained | None, How, NeverIgnored] = None
    """The model to learn from, named as in `model.pretrained`. It brings its tokenizer."""

    def conflicts(self, config: Config) -> Problems:
        yield from super().conflicts(config)
        if not self.teacher:
            yield "objective.teacher", f"is required for '{self.kind}'"

    def other_models(self) -> dict[str, str]:
        return {"teacher": self.teacher} if self.teacher else {}

    @cached_property
    def frozen(self) -> Teacher:
        return Teacher(self.spec.models["teacher"], self.teacher_class)


class LogitDistillation(TeacherObjective, MaskingObjective):
    """DistilBERT's (Sanh et al. 2019): masked tokens, the teacher's soft targets, and the direction of its states."""

    pipeline, teacher_class = "fill-mask", "AutoModelForMaskedLM"
    default_weights = {"tokens": 2.0, "predictions": 5.0, "cosine": 1.0}

    start_from_teacher: bool = True
    """The student starts from the teacher's embeddings and some of its layers, where they fit."""
    temperature: Annotated[float, Field(gt=0)] = 2.0
    """What both models' logits are divided by."""

    @property
    def predicted_share(self) -> float:
        return 1.0

    @property
    def holds_logits(self) -> bool:
        return True

    def active_weights(self, learner: Learner) -> float:
        return super().active_weights(learner) + self.spec.frozen_parameters / 3

    def inherited_weights(self, model: Any, note: Callable[[str], None]) -> Mapping[str, Tensor]:
        return self.frozen.weights_for(model, note) if self.start_from_teacher else {}

    def label_counts(self, batch: Batch) -> dict[str, int]:
        return super().label_counts(batch) | dict.fromkeys(("predictions", "cosine"), text_tokens(batch))

    def prepare(self, learner: Learner) -> None:
        from torch import nn

        self.frozen.check_length(self.spec.longest_sequence)
        widths = learner.model.config.hidden_size, self.frozen.config.hidden_size
        learner.projection = nn.Identity() if widths[0] == widths[1] else nn.Linear(*widths)

    def loss(self, learner: Learner, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        import torch

        if not learner.training:
            return super().loss(learner, batch)
        text = is_text(batch).flatten()
        inputs: dict[str, Any] = inputs_for(learner.model, batch)
        hidden, logits, _ = learner.states_and_logits(positions=text.nonzero()[:, 0], **inputs)
        logits = logits.float()
        with torch.no_grad():
            frozen = self.frozen.beside(hidden)
            taught = frozen(**inputs_for(frozen, batch), output_hidden_states=True)
            targets = (taught.logits.flatten(0, 1)[text, : logits.shape[1]].float() / self.temperature).log_softmax(-1)
        softened = (logits[:, : targets.shape[1]] / self.temperature).log_softmax(-1)
        divergence = torch.nn.functional.kl_div(softened, targets, reduction="sum", log_target=True)
        similarity = torch.cosine_similarity(
            learner.projection(hidden).float(), taught.hidden_states[-1].flatten(0, 1)[text].float()
        )
        return {
            "tokens": learner.cross_entropy(logits[text.cumsum(0)[batch["positions"]] - 1], batch["labels"]),
            # Softening shrinks the gradient by the temperature's square, which this gives back.
            "predictions": self.temperature**2 * divergence,
            "cosine": (1 - similarity).sum(),
        }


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
    import torch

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


class LayerDistillation(TeacherObjective, EncoderObjective):
    """TinyBERT's general distillation (Jiao et al. 2020). Nothing is masked or predicted, so the export has no head."""

    only_architectures = ("bert",)
    default_weights = {"embeddings": 1.0, "states": 1.0, "attention": 1.0}
    needs_all_positions, compiles = True, False

    @property
    def predicted_share(self) -> float:
        return 0.0

    def model_class(self) -> str:
        return "BertModel"

    def active_weights(self, learner: Learner) -> float:
        table = self.frozen.config.vocab_size * self.frozen.config.hidden_size
        return matrix_weights(learner) + (self.spec.frozen_parameters - table) / 3

    def batch(self, rows: Rows, validation: bool = False) -> Batch:
        tokens, _, present = self.frame(rows)
        segments = {"token_type_ids": self.token_types(tokens, present)} if self.reads_pairs else {}
        return {"input_ids": tokens, "attention_mask": present, **segments}

    def label_counts(self, batch: Batch) -> dict[str, int]:
        pairs = int(np.square(is_text(batch).sum(1)).sum())
        return dict.fromkeys(("embeddings", "states"), text_tokens(batch)) | {"attention": pairs}

    def prepare(self, learner: Learner) -> None:
        from torch import nn

        check_pairing(learner.model.config, self.frozen.config)
        self.frozen.check_length(self.spec.longest_sequence)
        learner.projection = nn.Linear(learner.model.config.hidden_size, self.frozen.config.hidden_size)

    def logits(self, learner: Learner, batch: Mapping[str, Tensor]) -> Tensor:
        return learner.model(**batch).last_hidden_state.flatten(0, 1)

    def loss(self, learner: Learner, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        import torch

        student, output = look_inside(learner.model, **inputs_for(learner.model, batch))
        with torch.no_grad():
            frozen = self.frozen.beside(output.last_hidden_state)
            teacher, _ = look_inside(frozen, **inputs_for(frozen, batch))
        heads = learner.model.config.num_attention_heads
        return layer_losses(student, teacher, learner.projection, heads, is_text(batch))
