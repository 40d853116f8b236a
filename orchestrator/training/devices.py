"""A rank's device, its small collectives with the other ranks, and gradient clipping."""

from __future__ import annotations

import ctypes
import os
import platform
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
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
        """Through host memory, so that it waits for the other ranks and not for the device."""
        totals = np.array(values, np.float64)
        if self.size > 1:
            distributed.all_reduce(torch.from_numpy(totals), group=self._channel)
        return totals.tolist()

    def sum_on_device(self, values: Tensor) -> Tensor:
        """In place, and only from the thread that trains. On a GPU it is queued like any other kernel."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, group=self._channel)
        return values

    def gather_on_first(self, value: Value) -> list[Value] | None:
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        distributed.gather_object(value, values, dst=0, group=self._channel)
        return values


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
        torch.set_float32_matmul_precision("high")  # TF32.


def seed(number: int, device: torch.device) -> None:
    """`torch.manual_seed` would go through every device of every kind."""
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(number)


def pinned(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """In memory from which the device copies while the host goes on."""
    if device.type != "cuda":
        return torch.as_tensor(values)
    with torch.cuda.device(device):  # Or a new thread would take memory on the first GPU.
        return torch.as_tensor(values).pin_memory()


def moved(batch: Mapping[str, np.ndarray | Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: torch.as_tensor(values).to(device, non_blocking=True) for name, values in batch.items()}


def tune_allocator(device: torch.device, zero_stage: int) -> None:
    """On a CPU, tensors come from glibc's malloc, whose defaults suit no stage of ZeRO."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        return
    set_option = ctypes.CDLL(None).mallopt
    if zero_stage == 0:
        # Keep freed memory. Having the kernel clear it again for every step's tensors costs a tenth of the time.
        set_option(_MMAP_MAX, 0)
        set_option(_TRIM_THRESHOLD, -1)
    elif zero_stage < 3:
        # Keep a little of it. The threshold is the highest that glibc would come to by itself.
        set_option(_MMAP_THRESHOLD, 32 << 20)
        set_option(_TRIM_THRESHOLD, 256 << 20)
    else:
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


# Dense 16-bit TFLOP/s by the makers' datasheets. The first pattern that is in a card's name counts.
_PEAKS = {
    "MIG": None,
    "GB200": 2500,
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "H100|G?H200": 989,
    "A100": 312,
    "L40S": 362,
    "A40": 150,
    "A10": 125,
    "L4": 121,
    "V100": 125,
    "T4": 65,
    "MI300X": 1307,
}


def peak_flops(name: str) -> float | None:
    """None for a CPU and an unlisted card. A peak that is measured sinks on a busy machine, and so would flatter."""
    peak = next((peak for pattern, peak in _PEAKS.items() if re.search(rf"\b({pattern})\b", name)), None)
    return peak and peak * 1e12


def compile_fault(device: torch.device) -> str | None:
    """Why `torch.compile` does not work here, if it does not. It needs a C compiler even for a GPU."""
    try:
        torch.compile(lambda values: values + 1)(torch.zeros(2, device=device))
    except Exception as error:  # Each part of the tool chain fails in its own way.
        return f"{str(error).strip().splitlines()[0]:.200}"
    return None


def clipped_step(optimizer: Any, step: Callable[[], None], weights: Iterable[Tensor], limit: float) -> Tensor:
    """Takes the optimiser's `step` if the gradient is finite, and returns its norm. A limit of 0 clips nothing."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    # Row by row, because one sum over millions of fp32 values loses four digits on a CPU.
    rows = torch.cat([torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients])
    norm = rows.double().norm().float()
    excess = ((norm + 1e-6) / (limit or torch.inf)).clamp(min=1)
    if getattr(optimizer, "_step_supports_amp_scaling", False):  # A fused kernel divides and skips on the device.
        optimizer.grad_scale, optimizer.found_inf = excess, (~norm.isfinite()).float()
        step()
    elif norm.isfinite():
        torch._foreach_div_(gradients, excess)
        step()
    return norm
