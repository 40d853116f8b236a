"""Cross-entropy: of logits that exist, and through an output layer whose logits never exist all at once."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.models.products import product, takes_onednn

Look = Callable[[Tensor, slice], None]
"""Is shown the logits of some rows, and which rows those are."""

# The logits in a chunk. Each chunk reads and writes the whole weight's gradient, so small ones cost time.
_CHUNK_ELEMENTS, _LEAST_ROWS = {"cpu": 1 << 24, "cuda": 1 << 29}, 256
# Tensor cores take other shapes at a fraction of their speed.
_VOCABULARY_MULTIPLE = {"cpu": 1, "cuda": 64}


class _CrossEntropyInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        loss, context.gradient = _loss_and_gradient(logits.detach().float(), labels)
        context.dtype = logits.dtype
        return loss

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor, None]:
        gradient, context.gradient = context.gradient, None
        return gradient.mul_(scale).to(context.dtype), None


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Overwrites `logits`. They are a step's largest tensor, and torch's own loss makes three more of that size."""
    return _CrossEntropyInPlace.apply(logits, labels)


def chunk_rows(vocabulary_size: int, device_type: str) -> int:
    return max(_LEAST_ROWS, _CHUNK_ELEMENTS[device_type] // vocabulary_size)


def linear_cross_entropy(
    layer: nn.Linear, hidden: Tensor, labels: Tensor, compiled: bool = False, look: Look | None = None
) -> Tensor:
    """The summed loss of `layer(hidden)`. Unlike torch's function of this name, it compiles and pads the weight."""
    weight: Tensor = layer.weight
    bias: Tensor | None = layer.bias
    size = layer.out_features
    if padding := -size % _VOCABULARY_MULTIPLE[hidden.device.type]:
        bias = nn.functional.pad(weight.new_zeros(size) if bias is None else bias, (0, padding), value=-torch.inf)
        weight = nn.functional.pad(weight, (0, 0, 0, padding))
    learns = [torch.is_grad_enabled() and one is not None and one.requires_grad for one in (hidden, weight, layer.bias)]
    loss_of = _compiled_loss() if compiled else _loss_and_gradient

    def score(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        if look:
            look(logits[:, :size], rows)
        return loss_of(logits, labels[rows])

    return _LinearCrossEntropy.apply(hidden, weight, bias, learns, score)


def _loss_and_gradient(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    work = logits.float()
    chosen = torch.log_softmax(work, 1, out=work).gather(1, labels[:, None])
    return -chosen.sum(), work.exp_().to(logits.dtype).scatter_(1, labels[:, None], chosen.expm1().to(logits.dtype))


def _fusable_loss_and_gradient(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The same in the form of which the compiler makes one kernel, with no copy in fp32."""
    log_sums = logits.float().logsumexp(1, keepdim=True)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    gradient = (logits.float() - log_sums).exp() - is_label.float()
    return (log_sums - logits.gather(1, labels[:, None])).sum(), gradient.to(logits.dtype)


@cache
def _compiled_loss() -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    compiled = torch.compile(_fusable_loss_and_gradient)

    def loss_of(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if len(labels) < 2:  # The compiler would take it for another shape.
            return _loss_and_gradient(logits, labels)
        labels = labels.clone()  # Nor must it see where in a batch they lie.
        for values in (logits, labels):
            torch._dynamo.mark_dynamic(values, 0)
        return compiled(logits, labels)

    return loss_of


class _LinearCrossEntropy(torch.autograd.Function):
    """The gradients are computed in the forward pass, while a chunk's logits are at hand."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, learns: list[bool], score: Any
    ) -> Tensor:
        loss, most = hidden.new_zeros((), dtype=torch.float32), chunk_rows(len(weight), hidden.device.type)
        products = (_OneDnnProducts if takes_onednn(hidden, weight) else _Products)(
            weight, bias, min(most, len(hidden))
        )
        of_hidden = loss.new_zeros(hidden.shape) if learns[0] else None
        of_weight = products.zero_gradient() if learns[1] else None
        of_bias = loss.new_zeros(len(weight)) if learns[2] else None
        context.gradients, context.dtypes = (of_hidden, of_weight, of_bias), (hidden.dtype, weight.dtype, weight.dtype)
        for rows in (slice(start, start + most) for start in range(0, len(hidden), most)):
            summed, gradient = score(products.logits(hidden[rows]), rows)
            loss += summed
            if of_hidden is not None:
                of_hidden[rows] = products.times(gradient, weight)
            if of_weight is not None:
                products.accumulate(of_weight, gradient, hidden[rows])
            if of_bias is not None:
                of_bias += gradient.sum(0)
            del gradient
        return loss

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        pairs, context.gradients = zip(context.gradients, context.dtypes, strict=True), None
        return *(None if one is None else _scaled(one, scale).to(dtype) for one, dtype in pairs), None, None


def _scaled(values: Tensor, scale: Tensor) -> Tensor:
    """And contiguous, in one pass."""
    return torch.mul(values, scale, out=values if values.is_contiguous() else values.new_empty(values.shape))


class _Products:
    """The three products of a chunk."""

    times = staticmethod(torch.mm)

    def __init__(self, weight: Tensor, bias: Tensor | None, rows: int) -> None:
        self.weight, self.bias, self.rows = weight, bias, rows

    @cached_property
    def _room(self) -> Tensor:
        return self.weight.new_empty(self.rows, len(self.weight))  # Once, or the holes in the heap would add up.

    def logits(self, hidden: Tensor) -> Tensor:
        times = torch.mm if self.bias is None else partial(torch.addmm, self.bias)
        return times(hidden, self.weight.T, out=self._room[: len(hidden)])

    def zero_gradient(self) -> Tensor:
        return self.weight.new_zeros(self.weight.shape, dtype=torch.float32)

    def accumulate(self, total: Tensor, gradient: Tensor, hidden: Tensor) -> None:
        if gradient.dtype == total.dtype:
            total.addmm_(gradient.T, hidden)
        else:
            total += gradient.T @ hidden


class _OneDnnProducts(_Products):
    """The weight's gradient is added up transposed, or else each chunk's logits would have to be."""

    times = staticmethod(product)  # type: ignore[assignment]

    def logits(self, hidden: Tensor) -> Tensor:
        return product(hidden, self.weight.T, self.bias)

    def zero_gradient(self) -> Tensor:
        return self.weight.new_zeros(self.weight.T.shape).T

    def accumulate(self, total: Tensor, gradient: Tensor, hidden: Tensor) -> None:
        total += product(hidden.T, gradient).T
