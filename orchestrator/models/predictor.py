"""The forward pass of pretraining: logits at the predicted positions, and nowhere else."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.models.architectures.base import Architecture


def has_segments(config: Any) -> bool:
    """Whether the model has embeddings that tell the two texts of a pair apart."""
    return getattr(config, "type_vocab_size", 0) > 1


class Predictor(nn.Module):
    def __init__(self, model: Any, architecture: Architecture) -> None:
        super().__init__()
        self.model, self.architecture = model, architecture
        self._positions: Tensor | None = None
        architecture.adapt(model)
        if architecture.pointwise_from:
            path = architecture.pointwise_from.format(last=model.config.num_hidden_layers - 1)
            model.base_model.get_submodule(path).register_forward_pre_hook(self._drop_unpredicted)

    def forward(self, input_ids: Tensor, positions: Tensor | None = None, **inputs: Tensor) -> Tensor:
        """One row of logits for each of `positions`, which index the flattened batch; without them, for every token."""
        return self.logits(self.encode(input_ids, positions, **inputs)[0])

    def encode(
        self,
        input_ids: Tensor,
        positions: Tensor | None = None,
        attention_mask: Tensor | None = None,
        documents: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **others: Tensor,
    ) -> tuple[Tensor, Any]:
        """The last hidden states at `positions`, and the backbone's whole output.

        With `documents`, a number for each token, no token sees another document.
        """
        inputs: dict[str, Any] = {"attention_mask": attention_mask} if documents is None else self._isolate(documents)
        if self.architecture.causal:
            inputs["use_cache"] = False
        if token_type_ids is not None and has_segments(self.model.config):
            inputs["token_type_ids"] = token_type_ids
        self._positions = positions  # Still needed in the backward pass, when activations are computed again.
        output = self.model.base_model(input_ids=input_ids, **inputs, **others)
        hidden = output.last_hidden_state.flatten(0, 1)
        return hidden if positions is None or self.architecture.pointwise_from else hidden[positions], output

    def logits(self, hidden: Tensor) -> Tensor:
        for name in self.architecture.head:
            hidden = self.model.get_submodule(name)(hidden)
        return hidden

    def _drop_unpredicted(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if self._positions is None:
            return inputs
        return tuple(states.flatten(0, 1)[self._positions].unsqueeze(0) for states in inputs)

    def _isolate(self, documents: Tensor) -> dict[str, Any]:
        config, places = self.model.config, torch.arange(documents.shape[1], device=documents.device)
        visible = documents[:, None, :, None] == documents[:, None, None, :]
        # Each document counts from 0, so that it is treated the same wherever it lies in the sequence.
        position_ids = places - visible[:, 0].int().argmax(-1) + self.architecture.first_position(config)
        distance = places[:, None] - places[None, :]
        if self.architecture.causal:
            visible = visible & (distance >= 0)

        def as_bias(allowed: Tensor) -> Tensor:
            bias = torch.zeros(allowed.shape, dtype=self.model.dtype, device=allowed.device)
            return bias.masked_fill_(~allowed, torch.finfo(bias.dtype).min)

        mask: Any = as_bias(visible)
        if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
            near = distance.abs() <= config.sliding_window
            mask = {"full_attention": mask, "sliding_attention": as_bias(visible & near)}
        return {"attention_mask": mask, "position_ids": position_ids}
