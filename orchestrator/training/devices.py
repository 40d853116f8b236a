"""A rank's device, its small collectives with the other ranks, and gradient clipping."""

from __future__ import annotations

import ctypes
import math
import os
import platform
import re
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor, distributed

Value = TypeVar("Value")


class ProcessGroup:
    """One thread's channel to the other ranks. All ranks must make theirs in the same order."""

    def __init__(self, timeout_seconds: float) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._channel: Any = distributed.new_group(backend="gloo", timeout=timedelta(seconds=max(timeout_seconds, 60)))

    def sum(self, values: Sequence[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(totals, group=self._channel)
        return totals.tolist()

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, group=self._channel)
        return values

    def gather_on_first(self, value: Value) -> list[Value] | None:
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        distributed.gather_object(value, values, dst=0, group=self._channel)
        return values


DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # From malloc.h.


def own_device() -> torch.device:
    """This rank's device. A rank has a GPU exactly when its process group speaks NCCL."""
    if torch.distributed.get_backend() != "nccl":
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def likely_device() -> torch.device:
    """What a run on this machine would train on."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def prepare(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32. Attention is fused already: transformers calls SDPA.


def tune_allocator(device: torch.device, zero_stage: int) -> None:
    """On a CPU, tensors come from glibc's malloc, whose defaults suit neither end of ZeRO."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        return
    set_option = ctypes.CDLL(None).mallopt
    if zero_stage == 0:
        # Keep freed memory. Having the kernel clear it again for every step's tensors costs a tenth of the time.
        set_option(_MMAP_MAX, 0)
        set_option(_TRIM_THRESHOLD, -1)
    elif zero_stage == 3:
        # Give it back. Gathered weights would leave holes in the heap that add up to more than sharding saves.
        set_option(_MMAP_THRESHOLD, 1 << 20)


def has_fast_bf16(device: torch.device) -> bool:
    """Without instructions for it, torch still computes in bf16, but hundreds of times slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def memory_bytes(device: torch.device, ranks_on_machine: int) -> int:
    """The memory that one rank can count on."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // ranks_on_machine


# The allocator of CPU tensors, CUDA's libraries and NCCL raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED|bad_alloc", re.IGNORECASE
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s that this rank reaches on a large matrix product. Measured, since tables of peaks go wrong."""
    size, best = 128, 0.0
    while True:
        square = torch.ones(size, size, dtype=dtype, device=device)
        seconds = min(_time_product(square) for _ in range(4))
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.01 or size >= 8192:
            return best
        size *= 2


def _time_product(square: torch.Tensor) -> float:
    started = time.perf_counter()
    (square @ square)[0, 0].item()  # Reading a value waits for the device.
    return time.perf_counter() - started


def clip_gradients(weights: Iterable[Tensor], limit: float) -> float:
    """Returns the norm that they had. A limit of 0 clips nothing."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    # Row by row, because one sum over millions of fp32 values loses four digits on a CPU.
    rows = torch.cat([torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients])
    norm = rows.double().norm().item()
    if math.isfinite(norm) and 0 < limit < norm + 1e-6:
        torch._foreach_mul_(gradients, limit / (norm + 1e-6))
    return norm
