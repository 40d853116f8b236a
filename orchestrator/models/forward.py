"""The forward pass: logits only where a token is predicted, the loss, dropout and activation checkpointing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from orchestrator.errors import InputError
from orchestrator.models.architectures import Architecture, is_untuned, matrix_weights

if TYPE_CHECKING:
    from orchestrator.objectives.base import Objective


class _CrossEntropyInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        work = logits.detach().float()
        work -= work.amax(1, keepdim=True)
        chosen = work.gather(1, labels[:, None])
        sums = work.exp_().sum(1, keepdim=True)
        context.saved = (work, sums, labels, logits.dtype)
        return (sums.log() - chosen).sum()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor, None]:
        (work, sums, labels, dtype), context.saved = context.saved, None
        work *= scale / sums
        work[torch.arange(len(labels), device=labels.device), labels] -= scale
        return work.to(dtype), None


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Overwrites `logits`. They are a step's largest tensor, and torch's own loss makes three more of that size."""
    return _CrossEntropyInPlace.apply(logits, labels)


_LEVELS, _LONGEST_UNFUSED = 1 << 16, 1024
_ATTENTION = "sdpa_with_cpu_dropout"


def dropout(values: Tensor, rate: float) -> Tensor:
    # Seeded from torch's generator, so that it replays when activations are computed again.
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(values.numel() // 4 + 1)
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    kept = bits.view(np.uint16)[: values.numel()] >= dropped
    scales = np.multiply(kept, np.float32(_LEVELS / (_LEVELS - dropped)), dtype=np.float32)
    return values * torch.from_numpy(scales).view(values.shape).to(values.dtype)


class _Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p else input


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    rate = options.get("dropout")
    # torch's fused kernel for CPUs has no dropout, and in bf16 its backward pass takes 2 to 4 times as long as this.
    is_slow = query.dtype == torch.bfloat16 and query.requires_grad and query.shape[2] <= _LONGEST_UNFUSED
    if not rate and not is_slow:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if (groups := query.shape[1] // key.shape[1]) > 1:  # Several heads of queries share one of keys and values.
        key, value = (states.repeat_interleave(groups, dim=1) for states in (key, value))
    scores = (query * (options.get("scaling") or query.shape[-1] ** -0.5)) @ key.transpose(2, 3)
    if (position_bias := options.get("position_bias")) is not None:
        scores += position_bias
    if attention_mask is None and module.is_causal:
        attention_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attention_mask is not None:
        is_bias = attention_mask.is_floating_point()
        scores += attention_mask if is_bias else torch.where(attention_mask, 0, torch.finfo(scores.dtype).min)
    weights = scores.softmax(-1)
    return ((dropout(weights, rate) if rate else weights) @ value).transpose(1, 2).contiguous(), None


def speed_up_dropout(model: Any) -> None:
    """Changes how the random numbers are drawn, and nothing else that the model computes or saves."""
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = _Dropout
    # An untuned model may ask its attention for more than ours does, or go by the name of the implementation.
    if model.config._attn_implementation == "sdpa" and not is_untuned(model):
        AttentionInterface.register(_ATTENTION, _attention)
        AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
        model.config._attn_implementation = _ATTENTION


def models_in(module: nn.Module) -> Iterator[Any]:
    """The outermost transformers models."""
    for child in module.children():
        yield from [child] if isinstance(child, PreTrainedModel) else models_in(child)


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else layers_of(child)


def recompute_activations(model: Any) -> None:
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return
    for layer in layers_of(model):
        layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    keywords.pop("cache", None)  # FlauBERT fills one even in training, and would fill it twice.
    return checkpoint(forward, *arguments, use_reentrant=False, **keywords)


def has_segments(config: Any) -> bool:
    """Whether the model has embeddings that tell the two texts of a pair apart."""
    return getattr(config, "type_vocab_size", 0) > 1


class Predictor(nn.Module):
    """Runs a model's backbone on a whole batch, and its head only where a token is predicted."""

    def __init__(self, model: Any, architecture: Architecture, all_positions: bool = False) -> None:
        """With `all_positions`, the last layer too computes every position."""
        super().__init__()
        self.model, self.architecture, self.head = model, architecture, architecture.head
        self.drops_positions = bool(architecture.pointwise_from) and not all_positions
        self._positions: Tensor | None = None
        self.rows = 0
        """The number of sequences in the latest batch."""
        architecture.adapt(model)
        if architecture.pointwise_from and not all_positions:
            path = architecture.pointwise_from.format(last=model.config.num_hidden_layers - 1)
            model.base_model.get_submodule(path).register_forward_pre_hook(self._drop_unpredicted)

    def forward(self, input_ids: Tensor, positions: Tensor | None = None, **inputs: Tensor) -> Tensor:
        """One row of logits for each of `positions`, which index the flattened batch; without them, for every token."""
        if not self.head:
            return self._own_forward(input_ids, positions, **inputs)[0]
        return self.logits(self.encode(input_ids, positions, **inputs)[0])

    def states_and_logits(
        self, input_ids: Tensor, positions: Tensor, skip: int = 0, **inputs: Any
    ) -> tuple[Tensor, Tensor, Any]:
        """The last hidden states at `positions`, the logits at all but the first `skip`, and the whole output."""
        if not self.head:
            logits, output = self._own_forward(input_ids, positions[skip:], **inputs, output_hidden_states=True)
            return output.hidden_states[-1].flatten(0, 1)[positions], logits, output
        hidden, output = self.encode(input_ids, positions, **inputs)
        return hidden, self.logits(hidden[skip:]), output

    def encode(self, input_ids: Tensor, positions: Tensor | None = None, **inputs: Any) -> tuple[Tensor, Any]:
        """The last hidden states at `positions`, and the backbone's whole output.

        With `documents`, a number for each token, no token sees another document.
        """
        self._positions = positions  # Still needed in the backward pass, when activations are computed again.
        self.rows = len(input_ids)
        output = self.model.base_model(input_ids=input_ids, **self._arguments(**inputs))
        hidden = output.last_hidden_state.flatten(0, 1)
        return hidden if positions is None or self.drops_positions else hidden[positions], output

    def logits(self, hidden: Tensor) -> Tensor:
        if not self.head:
            message = f"{self.architecture.kind} runs only as a whole, so an objective needs `states_and_logits`"
            raise InputError(message, "objective.kind")
        for name in self.head:
            hidden = self.model.get_submodule(name)(hidden)
        return hidden

    def _own_forward(self, input_ids: Tensor, positions: Tensor | None, **inputs: Any) -> tuple[Tensor, Any]:
        """Whatever the model does around its output layer stays, such as scaling or capping the logits."""
        narrowed = []

        def narrow(layer: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            narrowed.append(layer)
            return given[0].flatten(0, 1)[positions].unsqueeze(0), *given[1:]

        layer = None if positions is None else self.model.get_output_embeddings()
        with nullcontext() if layer is None else layer.register_forward_pre_hook(narrow):
            output = self.model(input_ids=input_ids, **self._arguments(**inputs))
        logits = output.logits.flatten(0, 1)
        # A few heads multiply with that layer's weight, and never call it.
        return logits if positions is None or narrowed else logits[positions], output

    def _arguments(
        self,
        attention_mask: Tensor | None = None,
        documents: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **others: Any,
    ) -> dict[str, Any]:
        if attention_mask is not None and not self.head:
            attention_mask = attention_mask.long()  # As a tokenizer gives it. Older models do arithmetic on it.
        inputs: dict[str, Any] = {"attention_mask": attention_mask} if documents is None else self._isolate(documents)
        if self.architecture.causal:
            inputs["use_cache"] = False
        if token_type_ids is not None and has_segments(self.model.config):
            inputs["token_type_ids"] = token_type_ids
        return inputs | others

    def _drop_unpredicted(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if self._positions is None:
            return inputs
        return tuple(states.flatten(0, 1)[self._positions].unsqueeze(0) for states in inputs)

    def _isolate(self, documents: Tensor) -> dict[str, Any]:
        config, places = self.model.config, torch.arange(documents.shape[1], device=documents.device)
        visible = documents[:, None, :, None] == documents[:, None, None, :]
        # Each document counts from 0, so that it is treated the same wherever it lies in the sequence.
        position_ids = places - visible[:, 0].int().argmax(-1) + self.architecture.first_position(config.pad_token_id)
        distance = places[:, None] - places[None, :]
        if self.architecture.causal:
            visible = visible & (distance >= 0)

        def as_bias(allowed: Tensor) -> Tensor:
            bias = torch.zeros(allowed.shape, dtype=self.model.dtype, device=allowed.device)
            return bias.masked_fill_(~allowed, torch.finfo(bias.dtype).min)

        mask: Any = as_bias(visible)
        window, layers = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
        if window and (not layers or "sliding_attention" in layers):
            # A decoder's window counts the token itself.
            near = as_bias(visible & (distance < window if self.architecture.causal else distance.abs() <= window))
            mask = {"full_attention": mask, "sliding_attention": near} if layers else near
        return {"attention_mask": mask, "position_ids": position_ids}


class Learner(Predictor):
    """The module that is trained: the exported `model`, and whatever its objective adds for training."""

    cross_entropy = staticmethod(summed_cross_entropy)

    if TYPE_CHECKING:  # Objectives add modules.

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, model: Any, objective: Objective) -> None:
        super().__init__(model, objective.spec.architecture, objective.needs_all_positions)
        self.objective = objective
        objective.prepare(self)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:  # type: ignore[override]
        """Each term of the loss, summed over the batch. In evaluation, a batch without labels gets logits."""
        if self.training:
            weights, terms = self.objective.weights, self.objective.loss(self, batch)
            return {term: weights[term] * value if term in weights else value for term, value in terms.items()}
        if "labels" in batch:
            return self.objective.loss(self, batch)
        return {"logits": self.objective.logits(self, batch)}

    def predict(self, batch: Mapping[str, Tensor]) -> Tensor:
        """One row of logits for each of the batch's `positions`."""
        return super().forward(**{name: value for name, value in batch.items() if not name.endswith("labels")})

    def active_weights(self, predicted_share: float) -> float:
        """The weights that a token is multiplied with, on average. FLOPs are counted from them."""
        model, layers = self.model, self.model.config.num_hidden_layers
        backbone = matrix_weights(model.base_model)
        if shared := self.architecture.shared_layers:
            groups = model.base_model.get_submodule(shared)
            backbone += matrix_weights(groups) * (layers // len(groups) - 1)
        # Work that is left out is not counted, so that utilisation cannot be inflated by it.
        skippable = backbone / layers - 3 * model.config.hidden_size**2 if self.architecture.pointwise_from else 0
        head = model.get_input_embeddings().embedding_dim * model.config.vocab_size
        return backbone - (1 - predicted_share) * skippable + predicted_share * head
