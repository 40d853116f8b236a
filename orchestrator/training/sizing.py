"""A training laid out on given machines in advance: its workers, its memory, and what would keep it from working."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from orchestrator.checkpoints.catalog import require_committed
from orchestrator.checkpoints.reader import WEIGHTS, Checkpoint, state_of
from orchestrator.config.schema import Config, source_weights, train_settings
from orchestrator.config.training import TrainConfig
from orchestrator.data.packing import count_sequences
from orchestrator.data.sampling import epoch_slots, part_weights
from orchestrator.data.shards import parts_of
from orchestrator.errors import DamagedError, InputError
from orchestrator.models.building import count_parameters
from orchestrator.pretrained import config_of
from orchestrator.steps.step import Result
from orchestrator.store.folder import Folder
from orchestrator.training import devices
from orchestrator.training.epochs import epochs_of, tokens_in
from orchestrator.training.estimates import Estimates, planned_objective
from orchestrator.training.hardware import ASSUMED_CARD, CARDS, WITHOUT_BF16, Hardware
from orchestrator.training.schedule import Origin, Rates, Schedule

Finished = Mapping[str, Result | None]
"""The results that exist, by the name of their step."""

_MOST_WORKERS = 1 << 16
_USUAL_GPUS_IN_A_NODE = 8
_GIBIBYTE_CARDS = 2**30 / 1e9  # The GB in a card's name may be GiB.


def size_up(config: Config, finished: Finished) -> dict[str, Any]:
    """For this machine, and also for a config that trains nothing."""
    if config.train:
        report = Sizing(config, finished).report()
        return report | {"warnings": report.pop("problems") + report["warnings"]}
    if config.model.pretrained:  # It need not be a model that we can train.
        return {"parameters": count_parameters(config_of(config.model.pretrained, config.store, "model.pretrained"))}
    return {"parameters": Estimates(planned_objective(config, finished), TrainConfig()).parameters}


def _this_machine(train: TrainConfig) -> Hardware:
    device, stated = devices.likely_device(), (train.device_memory_gb or 0) * 1e9
    if device.type == "cuda" and stated <= (memory := devices.memory_bytes(device, 1)):
        return Hardware(True, torch.cuda.device_count(), 1, gpu_name=devices.name_of(device), gpu_bytes=memory)
    # A stated memory describes a cluster's GPUs, since this machine's own is known without being told.
    return Hardware(True) if stated else Hardware(False, os.cpu_count(), 1)


class Sizing:
    def __init__(
        self, config: Config, finished: Finished, parent: str | None = None, cluster: Hardware | None = None
    ) -> None:
        """`parent` is the checkpoint to go on from. Without a `cluster`, it is for this machine."""
        self.config, self.finished, self.parent = config, finished, parent
        self.train = train = train_settings(config)
        hardware, self.is_here = cluster or _this_machine(train), cluster is None
        if hardware.has_gpus is None and train.device_memory_gb:
            hardware = replace(hardware, has_gpus=True)
        self.hardware = hardware
        self.device = "cuda" if hardware.has_gpus else "cpu"
        least = train.workers.min if train.workers else 1
        room = hardware.devices or (train.workers.max if train.workers and cluster else 1)
        self.workers = max(least, min(room, train.workers.max if train.workers else room if hardware.has_gpus else 1))
        usual = _USUAL_GPUS_IN_A_NODE if hardware.has_gpus else os.cpu_count() or 1
        self.node_devices = -(-room // hardware.nodes) if hardware.nodes and hardware.devices else usual
        spread = -(-self.workers // (hardware.nodes or 1))
        self.per_node = min(self.workers, self.node_devices) if hardware.has_gpus else spread
        self.available, self._memory_is_known = self._device_memory()
        has_bf16 = (
            hardware.card not in WITHOUT_BF16 if hardware.has_gpus else devices.has_fast_bf16(torch.device("cpu"))
        )
        self.precision = train.precision if train.precision != "auto" else "bf16" if has_bf16 else "fp32"
        self.objective = planned_objective(config, finished)
        self._layout = (self.workers, self.precision, self.device, self.available)
        self.estimates = Estimates(self.objective, train).fitted(*self._layout)
        self.plan, *self._fallbacks = self.estimates.memory_plans(*self._layout)
        self.schedule = self._schedule()

    @property
    def nodes(self) -> int:
        return -(-self.workers // self.per_node)

    @property
    def fits(self) -> bool:
        return self.estimates.fits(self.plan.zero_stage, *self._layout)

    def _device_memory(self) -> tuple[int, bool]:
        """What a rank has, and whether that is more than a guess."""
        hardware, stated = self.hardware, int((self.train.device_memory_gb or 0) * 1e9)
        if hardware.has_gpus:
            own = hardware.stated_gpu_bytes or CARDS.get(hardware.card or "", 0) * 10**9
            return min(filter(None, (stated, own)), default=CARDS[ASSUMED_CARD] * 10**9), True
        own = (hardware.node_bytes or 0) // self.per_node
        here = devices.memory_bytes(torch.device("cpu"), self.per_node)
        return min(filter(None, (stated, own)), default=here), bool(stated or own or self.is_here)

    def _schedule(self) -> Schedule | None:
        """None while the budget is in epochs of a corpus that is not built."""
        train, epoch_tokens = self.train, 0
        if tokens := self.finished.get("tokens"):
            parts = parts_of(tokens, "train")
            sizes = count_sequences(parts, self.objective.cut(train.sequence_length))
            weights = part_weights(parts, source_weights(self.config), train.language_exponent)
            epoch_tokens = int(epoch_slots(sizes, weights).sum()) * train.sequence_length
        elif not train.steps and not train.tokens:
            return None
        state = state_of(Folder(self.parent)) if self.parent else {}
        return Schedule.of(
            train, epoch_tokens, Origin(state["step"], state["tokens"], 0, Rates(0, 0)) if state else None
        )

    def report(self) -> dict[str, Any]:
        estimates, schedule, layout = self.estimates, self.schedule, self._layout
        memory = {
            str(stage): {
                "bytes": estimates.memory(stage, *layout[:3], estimates.micro_batch_tokens(stage, *layout)),
                "fits": estimates.fits(stage, *layout),
            }
            for stage in range(4)
        }
        shortages = [self._shortage()] if self._memory_is_known and not self.fits else []
        is_fatal = self._least_memory > self.available * (_GIBIBYTE_CARDS if self._memory_is_nominal else 1)
        problems, warnings = [*shortages * is_fatal, *self._host_shortage()], [] if is_fatal else shortages
        if not (self.is_here or self.hardware.devices or self.train.workers):  # There may be any number of workers.
            problems, warnings = [], [f"on a single worker, {text}" for text in problems + warnings]
        return {
            "parameters": estimates.parameters,
            "steps": schedule and schedule.steps,
            "tokens": schedule and schedule.tokens_after(schedule.steps),
            "flops": schedule and estimates.flops(schedule),
            "corpus_tokens": (corpus_tokens := tokens_in(self.finished.get("tokens"))),
            "epochs": epochs_of(self.train, corpus_tokens),
            "checkpoint_bytes": estimates.checkpoint_bytes,
            "checkpoint_host_bytes": estimates.checkpoint_bytes // self.workers,
            "workers": self.workers,
            "nodes": self.nodes,
            "device": "GPU" if self.hardware.has_gpus else "CPU",
            "gpu_model": self.hardware.card if self.hardware.has_gpus else None,
            "device_memory_bytes": self.available,
            "precision": self.precision,
            "zero_stage": self.plan.zero_stage,
            "activation_checkpointing": estimates.train.activation_checkpointing,
            "micro_batch_size": self.plan.micro_batch_tokens // estimates.longest,
            "memory": memory,
            "warnings": warnings,
            "problems": problems,
        }

    @property
    def _memory_is_nominal(self) -> bool:
        return bool(self.hardware.has_gpus) and not (self.hardware.gpu_bytes or self.train.device_memory_gb)

    @property
    def _least_memory(self) -> int:
        """With the last plan that the ranks would fall back on."""
        stage, tokens, recomputes = [self.plan, *self._fallbacks][-1]
        return self.estimates.recomputing(recomputes).memory(stage, *self._layout[:3], tokens)

    def _shortage(self) -> str:
        remedy = next(self._remedies(), "a smaller model or sequence")
        if self._least_memory <= self.available:
            return f"this run may run out of memory, and would then start again with less. What would fit: {remedy}"
        needs = f"{self._least_memory / 1e9:,.1f} GB on each worker, which has {self.available / 1e9:,.1f}"
        if self.hardware.has_gpus and not (self.hardware.stated_gpu_bytes or self.train.device_memory_gb):
            needs += " unless the profile's gpu_memory says otherwise"
        return f"this run will not fit in memory: it needs at least {needs}. What would: {remedy}"

    def _host_shortage(self) -> Iterator[str]:
        needed = self.per_node * self.estimates.host_memory(self.plan.zero_stage, self.workers, self.precision)
        if self.hardware.has_gpus and (memory := self.hardware.node_bytes) and needed > memory:
            use = "saving" if self.train.offload == "none" else "train.offload and saving"
            yield f"a node needs {needed / 1e9:,.1f} GB of host memory for {use}, and it has {memory / 1e9:,.1f}"

    def _remedies(self) -> Iterator[str]:
        """Sets of overrides that fit, the mildest first."""
        train, count = self.train, self.workers
        sharded: dict[str, Any] = {"zero_stage": "auto"}
        recomputed = sharded | {"activation_checkpointing": True}
        frugal = recomputed | {"micro_batch_size": 1}
        options = [Estimates(self.objective, train.model_copy(update=some)) for some in (sharded, recomputed, frugal)]
        while count <= _MOST_WORKERS:
            layout = (count, self.precision, self.device, self.available)
            for estimates in options:
                if estimates.fits(stage := estimates.choose_stage(*layout), *layout):
                    changed = {
                        key: frugal[key] for key in frugal if getattr(estimates.train, key) != getattr(train, key)
                    }
                    settings = {"workers": count, **changed, "zero_stage": stage}
                    yield " ".join(f"train.{key}={str(value).lower()}" for key, value in settings.items())
            count *= 2

    def check_parent(self) -> None:
        """Raises what the ranks would, once they had been given their machines."""
        if not self.parent:
            return
        folder, key = Folder(self.parent), "train.continue_from"
        require_committed(folder, f"{key}.step")
        try:
            checkpoint = Checkpoint(folder)
        except DamagedError as error:
            raise InputError(str(error), key) from None
        state, tokenizer = checkpoint.state, self.finished.get("tokenizer")
        if state["optimizer"] != self.train.optimizer:
            raise InputError(f"was trained with another optimizer, {state['optimizer']}", key)
        if tokenizer and state["tokenizer"] != tokenizer.files["tokenizer.json"].checksum:
            raise InputError("was trained with another tokenizer. Name that one in tokenizer.from", key)
        weights = self.objective.spec.skeleton().named_parameters()
        ours = {name: tuple(weight.shape) for name, weight in weights if weight.requires_grad}
        stored = checkpoint.shapes(WEIGHTS)
        # Until there is a tokenizer, the size of the vocabulary is only the one that was asked for.
        unsure = [name for name in ours if not tokenizer and self.objective.vocabulary.size in ours[name]]
        if others := {name for name, _ in stored.items() ^ ours.items()}.difference(unsure):
            raise InputError(f"holds another model: {min(others)} differs", key)
        if self.schedule and state["step"] >= self.schedule.steps:
            spent = f"is at step {state['step']} and {state['tokens']:,} tokens"
            raise InputError(f"{spent}, so the budget, which counts from step 1, is spent", key)
