"""Cross-entropy: of logits that exist, and through an output layer whose logits never exist all at once."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.models.products import product, takes_onednn

Look = Callable[[Tensor, slice], None]
"""Is shown the logits of some rows, and which rows those are."""

# The logits in a chunk. Each chunk reads and writes the whole weight's gradient, so small ones cost time.
_CHUNK_ELEMENTS, _LEAST_ROWS = {"cpu": 1 << 24, "cuda": 1 << 29}, 256
_PIECES_AT_ONCE = 500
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
        loss, shapes = hidden.new_zeros((), dtype=torch.float32), (hidden.shape, weight.shape, weight.shape[:1])
        of_hidden, of_weight, of_bias = context.gradients = [
            loss.new_zeros(shape) if wanted else None for shape, wanted in zip(shapes, learns, strict=True)
        ]
        context.dtypes, most = (hidden.dtype, weight.dtype, weight.dtype), chunk_rows(len(weight), hidden.device.type)
        room = hidden.new_empty(min(most, len(hidden)), len(weight))  # Once, or the holes in the heap would add up.
        fill, add = (_fill_in_parts, _add_in_parts) if takes_onednn(hidden, weight) else (_fill, _add)
        for rows in (slice(start, start + most) for start in range(0, len(hidden), most)):
            fill(logits := room[: len(hidden[rows])], hidden[rows], weight, bias)
            summed, gradient = score(logits, rows)
            loss += summed
            add(None if of_hidden is None else of_hidden[rows], of_weight, gradient, hidden[rows], weight)
            if of_bias is not None:
                of_bias += gradient.sum(0)
            del gradient
        return loss

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        pairs, context.gradients = zip(context.gradients, context.dtypes, strict=True), None
        return *(None if one is None else one.mul_(scale).to(dtype) for one, dtype in pairs), None, None


def _fill(logits: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    (torch.mm if bias is None else partial(torch.addmm, bias))(hidden, weight.T, out=logits)


def _add(of_hidden: Tensor | None, of_weight: Tensor | None, gradient: Tensor, hidden: Tensor, weight: Tensor) -> None:
    if of_hidden is not None:
        of_hidden += gradient @ weight
    if of_weight is not None and gradient.dtype == of_weight.dtype:
        of_weight.addmm_(gradient.T, hidden)
    elif of_weight is not None:
        of_weight += gradient.T @ hidden


def _parts_of(weight: Tensor) -> list[slice]:
    """oneDNN writes into no tensor that exists, so it gets a little of the vocabulary at a time."""
    return [slice(start, start + _PIECES_AT_ONCE) for start in range(0, len(weight), _PIECES_AT_ONCE)]


def _fill_in_parts(logits: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    for part in _parts_of(weight):
        logits[:, part] = product(hidden, weight[part].T, None if bias is None else bias[part])


def _add_in_parts(
    of_hidden: Tensor | None, of_weight: Tensor | None, gradient: Tensor, hidden: Tensor, weight: Tensor
) -> None:
    transposed = hidden.T.contiguous()
    for part in _parts_of(weight):
        own = gradient[:, part].contiguous()
        if of_hidden is not None:
            of_hidden += product(own, weight[part])
        if of_weight is not None:
            of_weight[part].add_(product(transposed, own).T)
