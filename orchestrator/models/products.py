"""Matrix products in fp32 on a CPU. torch leaves them to MKL, which leaves AVX-512 unused on AMD's."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed, nn
from transformers import Conv1D

# oneDNN makes a kernel for each new shape, which only a large product repays.
_FEWEST_PRODUCTS = 10_000_000


@cache
def _prefers_onednn() -> bool:
    """With AVX-512 it is up to twice as fast. With only AVX2 it ties, and loses a third where shapes vary."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    capabilities = torch.cpu.get_capabilities()
    return has_both and "AMD" in capabilities.get("cpu_name", "") and bool(capabilities.get("avx512_f"))


def _is_plain_fp32(rows: Tensor, weight: Tensor) -> bool:
    is_eager = not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")
    return is_eager and rows.is_cpu and rows.dtype == weight.dtype == torch.float32


def takes_onednn(rows: Tensor, weight: Tensor) -> bool:
    is_large = rows.shape[:-1].numel() * weight.numel() > _FEWEST_PRODUCTS
    return is_large and _is_plain_fp32(rows, weight) and _prefers_onednn()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias` by the faster kernel, without a gradient. oneDNN copies `left` unless it is contiguous."""
    if takes_onednn(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    result = left @ right
    return result if bias is None else result.add_(bias)


def use_faster_products(model: nn.Module) -> None:
    """Changes the kernels of its linear layers, and nothing else.

    ZeRO needs every rank's gradients in one order, so the graph depends on neither a rank's rows nor its processor.
    """
    if _prefers_onednn() or (distributed.is_initialized() and distributed.get_world_size() > 1):
        for module in model.modules():
            if type(module) in _FASTER:
                module.__class__ = _FASTER[type(module)]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
        context.save_for_backward(rows, weight)  # No view of the weight, which would keep ZeRO 3 from freeing it.
        context.is_transposed = is_transposed
        return product(rows, weight.T if is_transposed else weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), wanted = context.saved_tensors, context.needs_input_grad
        inputs, outputs = rows.contiguous(), gradient.contiguous()
        left, right = (outputs, inputs) if context.is_transposed else (inputs, outputs)
        return (
            product(outputs, weight if context.is_transposed else weight.T) if wanted[0] else None,
            product(left.T, right) if wanted[1] else None,
            outputs.sum(0) if wanted[2] else None,
            None,
        )


def _linear(values: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    # Reshaped out here: nobody may change a view in place that was made inside a Function.
    output = _Product.apply(values.reshape(-1, values.shape[-1]), weight, bias, is_transposed)
    return output.view(*values.shape[:-1], output.shape[-1])


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if _is_plain_fp32(input, self.weight):
            return _linear(input, self.weight, self.bias, True)
        return super().forward(input)


class _Conv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight, self.bias, False) if _is_plain_fp32(x, self.weight) else super().forward(x)


_FASTER: dict[type, type] = {nn.Linear: _Linear, Conv1D: _Conv1D}
