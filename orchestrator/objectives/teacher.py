"""A frozen model that a student learns from. It is no part of the learner, so no optimiser or checkpoint holds it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.errors import InputError
from orchestrator.models.predictor import has_segments
from orchestrator.models.stored import StoredModel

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
