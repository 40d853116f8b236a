"""The forward pass: masks, logits only where a token is predicted, compilation and activation checkpointing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from orchestrator.errors import InputError
from orchestrator.models import attention
from orchestrator.models.architectures import Architecture, matrix_weights
from orchestrator.models.losses import Look, linear_cross_entropy, summed_cross_entropy
from orchestrator.models.products import use_faster_products

if TYPE_CHECKING:
    from orchestrator.objectives.base import Objective


# Each kind of layer compiles once for each sequence length. Beyond its limit, torch would stop compiling in silence.
_MOST_COMPILATIONS = 64
_PER_TOKEN = ("input_ids", "token_type_ids")


def models_in(module: nn.Module) -> Iterator[Any]:
    """The outermost transformers models."""
    for child in module.children():
        yield from [child] if isinstance(child, PreTrainedModel) else models_in(child)


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else layers_of(child)


def recompute_activations(model: Any, is_compiled: bool) -> None:
    # transformers' own would lie inside the compiled code, and break its graph.
    if model.supports_gradient_checkpointing and not is_compiled:
        model.activation_checkpointing_enable()
        return
    for layer in layers_of(model):
        layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    keywords.pop("cache", None)  # FlauBERT fills one even in training, and would fill it twice.
    return checkpoint(forward, *arguments, use_reentrant=False, **keywords)


def has_segments(config: Any) -> bool:
    """Whether the model has embeddings that tell the two texts of a pair apart."""
    return getattr(config, "type_vocab_size", 0) > 1


def window_of(config: Any) -> tuple[int, float]:
    """How far a token sees in the layers with a sliding window, and the share of the layers that have one."""
    window, layers = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    share = layers.count("sliding_attention") / len(layers) if layers else 1
    return (window, share) if window and share else (0, 0)


def drops_attention(config: Any, architecture: Architecture) -> bool:
    return any(getattr(config, key) for key in architecture.dropouts if "att" in key)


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
        self.whole_layers: list[nn.Module] = []
        """Those within which ZeRO 3 should have no hooks, since they would break a compiled graph."""
        self._compiled = self._skips_padded = self._is_irregular = False
        architecture.adapt(model)
        if dropping := self._dropping_module:
            dropping.register_forward_pre_hook(self._drop_unpredicted)

    @property
    def _dropping_module(self) -> nn.Module | None:
        if not (self.drops_positions and (path := self.architecture.pointwise_from)):
            return None
        return self.model.base_model.get_submodule(path.format(last=self.model.config.num_hidden_layers - 1))

    def compile_layers(self, skips_padded: bool) -> None:
        """Layer by layer: they share one compilation, and ZeRO's hooks stay outside it.

        Validation runs uncompiled, and with `skips_padded` a batch with padding: that is quicker where it is rare.
        """
        self._compiled, self._skips_padded = True, skips_padded
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_COMPILATIONS)
        for layer in layers_of(self.model):
            if self._dropping_module not in set(layer.modules()):  # There, shapes change with every batch.
                layer.forward = partial(self._run_layer, layer.forward, torch.compile(layer.forward))
                self.whole_layers += [layer] * self.architecture.gathers_by_layer

    @property
    def _runs_compiled(self) -> bool:
        return self._compiled and self.training and not self._is_irregular

    def _run_layer(self, plain: Callable[..., Any], compiled: Callable[..., Any], *given: Any, **named: Any) -> Any:
        return (compiled if self._runs_compiled else plain)(*given, **named)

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

    def encode(
        self, input_ids: Tensor, positions: Tensor | None = None, present: Tensor | None = None, **inputs: Any
    ) -> tuple[Tensor, Any]:
        """The last hidden states at `positions`, and the backbone's whole output.

        With `documents`, a number for each token, no token sees another document. `attention_mask` marks one unbroken
        run of tokens in each row. With `present`, places that include all of those, the layers may skip the rest.
        """
        self.rows, arguments = len(input_ids), {"input_ids": input_ids} | self._arguments(input_ids, **inputs)
        if present is not None and positions is not None and attention.takes_spans(self.model):
            ranks = input_ids.new_zeros(input_ids.numel()).index_fill_(0, present, 1).cumsum(0) - 1
            unpadded = attention.Unpadded(present, ranks.view_as(input_ids))
            first = self.architecture.first_position(self.model.config.pad_token_id)
            arguments |= {name: unpadded.joined(arguments[name]) for name in _PER_TOKEN if name in arguments}
            arguments |= {"position_ids": present[None] % input_ids.shape[1] + first, "unpadded": unpadded}
            positions = ranks[positions]
        self._positions = positions  # Still needed in the backward pass, when activations are computed again.
        output = self.model.base_model(**arguments)
        hidden = output.last_hidden_state.flatten(0, 1)
        return hidden if positions is None or self.drops_positions else hidden[positions], output

    def logits(self, hidden: Tensor) -> Tensor:
        if not self.head:
            message = f"{self.architecture.kind} runs only as a whole, so an objective needs `states_and_logits`"
            raise InputError(message, "objective.kind")
        for name in self.head:
            hidden = self.model.get_submodule(name)(hidden)
        return hidden

    def head_loss(self, hidden: Tensor, labels: Tensor, look: Look | None = None) -> Tensor:
        """The summed cross-entropy of `logits(hidden)`, which a linear output layer makes in chunks."""
        layer = self.model.get_output_embeddings()
        if not isinstance(layer, nn.Linear):
            logits = self.logits(hidden)
            if look:
                look(logits.detach(), slice(None))
            return summed_cross_entropy(logits, labels)
        # In the layer's place, since only there has ZeRO 3 gathered its weight.
        loss_of = partial(linear_cross_entropy, layer, labels=labels, compiled=self._runs_compiled, look=look)
        layer.forward = loss_of  # type: ignore[method-assign]
        try:
            return self.logits(hidden)
        finally:
            del layer.forward

    def _own_forward(self, input_ids: Tensor, positions: Tensor | None, **inputs: Any) -> tuple[Tensor, Any]:
        """Whatever the model does around its output layer stays, such as scaling or capping the logits."""
        narrowed = []

        def narrow(layer: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            narrowed.append(layer)
            return given[0].flatten(0, 1)[positions].unsqueeze(0), *given[1:]

        layer = None if positions is None else self.model.get_output_embeddings()
        with nullcontext() if layer is None else layer.register_forward_pre_hook(narrow):
            output = self.model(input_ids=input_ids, **self._arguments(input_ids, **inputs))
        logits = output.logits.flatten(0, 1)
        # A few heads multiply with that layer's weight, and never call it.
        return logits if positions is None or narrowed else logits[positions], output

    def _arguments(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        documents: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **others: Any,
    ) -> dict[str, Any]:
        if attention_mask is not None and not self.head:
            attention_mask = attention_mask.long()  # As a tokenizer gives it. Older models do arithmetic on it.
        self._is_irregular = self._skips_padded and attention_mask is not None
        inputs: dict[str, Any] = {"attention_mask": attention_mask}
        if documents is not None:
            spans = attention.document_spans(documents)
            # Each document counts from 0, so that it is treated the same wherever it lies in the sequence.
            places = torch.arange(spans.shape[1], device=spans.device) - spans[..., 0]
            first = self.architecture.first_position(self.model.config.pad_token_id)
            inputs = {"attention_mask": self._masks(input_ids, spans), "position_ids": places + first}
        elif attention.takes_spans(self.model):
            padded = None if attention_mask is None else attention.document_spans(attention_mask)
            inputs = {"attention_mask": self._masks(input_ids, padded)}
        if self.architecture.causal:
            inputs["use_cache"] = False
        if token_type_ids is not None and has_segments(self.model.config):
            inputs["token_type_ids"] = token_type_ids
        return inputs | others

    def _drop_unpredicted(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if self._positions is None:
            return inputs
        return tuple(states.flatten(0, 1)[self._positions].unsqueeze(0) for states in inputs)

    def _has_flex(self, device: torch.device) -> bool:
        config = self.model.config
        head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return attention.takes_spans(self.model) and attention.has_flex(device, head_width, self.model.dtype)

    def _masks(self, input_ids: Tensor, spans: Tensor | None) -> Any:
        """Ready-made, since transformers would read the device to make them, and make them length × length."""
        config, causal, length = self.model.config, self.architecture.causal, input_ids.shape[1]
        is_long = length > attention.LONGEST_DENSE and attention.takes_spans(self.model)
        drops = self.training and drops_attention(config, self.architecture)

        def mask(window: int = 0) -> Any:
            if spans is None and not window and not (is_long and drops and input_ids.is_cpu):
                return input_ids.new_empty(0, 0, 0, 0)
            reach = window - causal if window else length  # A decoder's window counts the token itself.
            whole = attention.document_spans(torch.zeros_like(input_ids)) if spans is None else spans
            seen = attention.narrowed(whole, reach, 0 if causal else reach)
            if self._runs_compiled and not drops and self._has_flex(input_ids.device):
                return attention.as_block_mask(seen)
            return seen[:, None] if is_long else attention.as_bias(seen, self.model.dtype)

        window, _ = window_of(config)
        if window and getattr(config, "layer_types", None):
            return {"full_attention": mask(), "sliding_attention": mask(window)}
        return mask(window)


def inputs_of(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for name, value in batch.items() if not name.endswith("labels")}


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
        return super().forward(**inputs_of(batch))

    def predicted_loss(self, batch: Mapping[str, Tensor]) -> Tensor:
        """`cross_entropy(predict(batch), labels)`, in memory that does not grow with tokens × vocabulary."""
        return self.head_loss(self.encode(**inputs_of(batch))[0], batch["labels"])

    def prepare_for(self, device: torch.device, recomputes: bool, compiles: bool, in_step: bool = False) -> None:
        """With `in_step` no rank may leave the compiled code alone, since the gradients would come in another order."""
        for model in models_in(self):
            attention.use_own_attention(model, device)
        if device.type == "cpu":
            use_faster_products(self)
        for module in self.modules() if compiles else ():
            if isinstance(module, Predictor):
                module.compile_layers(skips_padded=self.objective.format == "packed" and not in_step)
        for model in models_in(self) if recomputes else ():
            recompute_activations(model, compiles)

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
