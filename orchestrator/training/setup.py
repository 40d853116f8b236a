"""How a rank trains: the device, layout, micro-batch and compiling that all ranks agree on, and the engine for them."""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch
from torch import nn

from orchestrator.config.training import TrainConfig
from orchestrator.errors import InputError
from orchestrator.objectives.base import Objective
from orchestrator.training import devices
from orchestrator.training.deepspeed_engine import DeepSpeedEngine, Layout
from orchestrator.training.devices import ProcessGroup
from orchestrator.training.estimates import Estimates, MemoryPlan


class RankSetup:
    def __init__(
        self, objective: Objective, train: TrainConfig, group: ProcessGroup, shortages: Sequence[str] = ()
    ) -> None:
        """`shortages` has the message of each time that memory ran out. Each takes a more frugal plan."""
        self.objective, self.train, self.group = objective, train, group
        self.estimates = Estimates(objective, train)
        self.notes: list[str] = []
        self.layout, self.memory_plan = self._agree_on_layout(shortages)
        self.compiles = self._agree_on_compiling()

    def build_engine(self) -> DeepSpeedEngine:
        devices.tune_allocator(self.layout.device, self.layout.zero_stage)
        engine = DeepSpeedEngine(self._make_learner, self.train, self.layout)
        engine.learner.train()
        return engine

    def _agree_on_layout(self, shortages: Sequence[str]) -> tuple[Layout, MemoryPlan]:
        device = devices.own_device()
        devices.prepare(device)
        stated = self.train.device_memory_gb
        memory = stated * 1e9 if stated else devices.memory_bytes(device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        fast_bf16, memories = zip(*self.group.gather((devices.has_fast_bf16(device), memory)), strict=True)
        precision: str = self.train.precision
        if precision == "auto":
            precision = "bf16" if all(fast_bf16) else "fp32"
        plans = list(self.estimates.memory_plans(self.group.size, precision, device.type, min(memories)))
        plan = plans[min(len(shortages), len(plans) - 1)]
        settings = (
            f"a micro-batch of {plan.micro_batch_tokens // self.estimates.longest} at ZeRO {plan.zero_stage}"
            f"{', with activation checkpointing' * plan.activation_checkpointing}"
        )
        if len(shortages) >= len(plans):
            remedy = "Use more workers, larger devices or train.offload, and the run goes on from its last checkpoint"
            raise InputError(f"memory runs out even with {settings}: {shortages[-1]}. {remedy}", "train.workers")
        if shortages:
            self.notes.append(f"going on with {settings}")
        per_node, *unequal = set(self.group.gather(int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
        has_room = device.type == "cuda" and not (unequal or shortages)
        per_copy = self.estimates.ranks_per_copy(plan, per_node, self.group.size, precision, min(memories)) * has_room
        return Layout(device, plan.zero_stage, precision, self.estimates.bucket_elements(device.type), per_copy), plan

    def _agree_on_compiling(self) -> bool:
        gains = self.layout.device.type == "cuda" and self.objective.spec.architecture.compiles
        if not (self.objective.compiles and (gains if self.train.compile == "auto" else self.train.compile)):
            return False
        fault = next(filter(None, self.group.gather(devices.compile_fault(self.layout.device))), None)
        if fault and self.train.compile != "auto":
            raise InputError(f"does not work on these workers: {fault}", "train.compile")
        if fault:
            self.notes.append(f"going on at a lower speed, since torch.compile does not work here: {fault}")
        if self.train.compile == "auto" and not fault and not self.layout.sums_in_arrival_order:
            torch._dynamo.config.suppress_errors = True  # A layer that does not compile is logged, and runs as it is.
        return not fault

    def _make_learner(self) -> nn.Module:
        learner = self.objective.spec.learner()
        recomputes, in_step = self.memory_plan.activation_checkpointing, self.layout.sums_in_arrival_order
        learner.prepare_for(self.layout.device, recomputes, self.compiles, in_step)
        return learner
