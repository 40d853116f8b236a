"""What `doctor --gpu` runs on the ranks. On CPUs it is the same at a small size."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from orchestrator.config.section import deep_merge
from orchestrator.launch.doctor import Finding
from orchestrator.launch.trials import Trial
from orchestrator.models import attention
from orchestrator.store.folder import Folder
from orchestrator.training import devices
from orchestrator.training.devices import ProcessGroup

_MOST_ERROR = {"fp32": 0.01, "bf16": 0.05}  # TF32 has ten bits, and bf16 seven.
_SEND = "Send us this table"

SPEED_CASES: dict[str, tuple[int, dict[str, Any]]] = {  # The vocabulary's size, and the config.
    "ModernBERT base": (
        50_368,
        {"model": {"architecture": "modernbert"}, "objective": {"mask_rate": 0.3}, "train": {"sequence_length": 1024}},
    ),
    "GPT-2 base": (50_257, {"model": {"architecture": "gpt2", "dropout": 0}, "train": {"sequence_length": 1024}}),
    "Llama 1.3b": (32_000, {"model": {"architecture": "llama", "size": "1.3b"}, "train": {"sequence_length": 2048}}),
}
_STEP_TOKENS = 1 << 18
_ON_CPU = {"model": {"size": "tiny"}, "train": {"sequence_length": 128}}


class GpuChecks:
    def __init__(self, scratch: Folder) -> None:
        self.scratch, self.group, self.device = scratch, ProcessGroup(600), devices.own_device()
        devices.prepare(self.device)
        self.is_gpu, self.name = self.device.type == "cuda", devices.name_of(self.device)
        self.precision = "bf16" if all(self.group.gather(devices.has_fast_bf16(self.device))) else "fp32"
        self.dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        self.compile_fault = next(filter(None, self.group.gather(devices.compile_fault(self.device))), None)

    def __iter__(self) -> Iterator[Finding]:
        yield self._matrix_products()
        yield from self._attention()
        yield from self._layouts()
        yield from map(self._speed, SPEED_CASES)

    def _matrix_products(self) -> Finding:
        size, repeats = (8192, 50) if self.is_gpu else (256, 2)
        square = torch.randn(size, size, device=self.device, dtype=self.dtype)
        for _ in range(2):  # The first round warms up.
            started = time.perf_counter()
            sum((square @ square)[0, 0] for _ in range(repeats)).item()  # type: ignore[union-attr]
        rates = self.group.gather(repeats * 2 * size**3 / (time.perf_counter() - started))
        found = f"{self.name}: {min(rates) / 1e12:.3g} TFLOP/s in {self.precision} on rank {rates.index(min(rates))}"
        if not (peak := devices.peak_flops(self.name)):
            return Finding("matmul", f"{found}. Its peak is not known, so `mfu` will be null")
        remedy = f"`mfu` would be too high, since we list a peak below that. {_SEND}" if max(rates) > peak else None
        return Finding("matmul", f"{found}, {min(rates) / peak:.0%} of the peak", remedy)

    def _attention(self) -> Iterator[Finding]:
        forms: dict[str, Callable[[torch.Tensor], Any]] = {
            "dense": partial(attention.as_bias, dtype=self.dtype),
            "in blocks": lambda spans: spans[:, None],
            **({"flex": attention.as_block_mask} if self.is_gpu and not self.compile_fault else {}),
        }
        for name, form in forms.items():
            error = attention.error_of(form, self.device, 64, self.dtype)
            found = f"{name}: off by {error:.1e} from plain attention in fp64"
            yield Finding("attention", found, None if error < attention.MOST_ERROR else _SEND)

    def _layouts(self) -> Iterator[Finding]:
        def small(**train: Any) -> Trial:
            shape = {"steps": 6, "batch_size": 4 * self.group.size, "sequence_length": 256 if self.is_gpu else 32}
            learning = {"optimizer": "muon", "learning_rate": 1e-3, "isolate_documents": True, "log_every": 2}
            train.setdefault("compile", False)
            sections = {
                "model": {"architecture": "modernbert", "size": "tiny", "config": {"local_attention": 16}},
                "train": {**shape, **learning, "micro_batch_size": 2, "precision": self.precision, **train},
                "checkpoint": {"every_steps": 3},
            }
            return Trial(self.group, 1001, sections)

        def compared(check: str, how: str, error: float) -> Finding:
            found = f"{how}: losses and gradient norms are off by {error:.1e} from fp32 at ZeRO 0"
            return Finding(check, found, None if error < _MOST_ERROR[self.precision] else _SEND)

        expected = small(zero_stage=0, precision="fp32").run()
        for stage in range(4):
            outcome = small(zero_stage=stage).run(saves=self.scratch if stage == 3 else None)
            yield compared(f"ZeRO {stage}", self.precision, outcome.error_against(expected))
        outcome = small(zero_stage=1).run(resumes=(self.scratch, 3))
        yield compared("resume", "from ZeRO 3 at ZeRO 1", outcome.error_against(expected))
        if self.compile_fault:
            yield Finding("compile", self.compile_fault, "Install a C++ compiler and Python's headers on every node")
            return
        outcome = small(zero_stage=3, compile=True, activation_checkpointing=True).run()
        yield compared("compile", "at ZeRO 3 with activation checkpointing", outcome.error_against(expected))

    def speed_trial(self, name: str) -> Trial:
        vocabulary_size, sections = SPEED_CASES[name]
        rows = self.group.size * (_STEP_TOKENS // sections["train"]["sequence_length"] if self.is_gpu else 8)
        compiles = self.is_gpu and not self.compile_fault
        every = 1 if "Llama" in name else 2
        train = {"steps": 3 * every, "log_every": every, "precision": self.precision, "compile": compiles}
        sections = deep_merge(deep_merge(sections, {} if self.is_gpu else _ON_CPU), {"train": train})
        sections["train"]["batch_size"] = rows
        return Trial(self.group, vocabulary_size if self.is_gpu else 1000, sections)

    def _speed(self, name: str) -> Finding:
        trial = self.speed_trial(name)
        memory = min(self.group.gather(devices.memory_bytes(self.device, self.group.size)))
        if not trial.estimates.fits(0, 1, "fp32", self.device.type, memory):
            return Finding("speed", f"{name} is left out, since Trainer would not fit it in memory")
        rate, peak = trial.tokens_per_second(trial.run()), devices.peak_flops(self.name)
        found = f"{name if self.is_gpu else name.split()[0] + ' tiny'}: {rate:,.0f} tokens/s"
        if peak:
            flops = rate * trial.estimates.flops_per_token(trial.train.sequence_length)
            found += f", mfu {flops / peak / self.group.size:.1%}"
        if not importlib.util.find_spec("accelerate"):
            return Finding("speed", f"{found}. To compare with Trainer, install accelerate")
        try:
            theirs = trial.tokens_per_second(trial.run_trainer())
        except torch.OutOfMemoryError:
            return Finding("speed", f"{found}. Trainer ran out of memory")
        return Finding("speed", f"{found}, {rate / theirs:.2f}× Trainer's {theirs:,.0f}")
