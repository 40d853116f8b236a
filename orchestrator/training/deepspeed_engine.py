"""The one module that imports DeepSpeed. It hides how each ZeRO stage lays out weights and optimiser state.

That takes DeepSpeed's private attributes. The parity, accumulation and resume tests fail when one changes its meaning.
"""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from orchestrator.checkpoints.reader import WEIGHTS
from orchestrator.checkpoints.upload import Slice
from orchestrator.config.section import deep_merge
from orchestrator.config.training import TrainConfig
from orchestrator.errors import InputError
from orchestrator.training import devices
from orchestrator.training.schedule import Rates
from orchestrator.training.sharding import Shard, ShardedOptimizer, ShardGroup, hidden_matrices

_LOSS_SCALE_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def bucket_elements(parameters: int, device_type: str) -> int:
    """Per collective. DeepSpeed's own 5e8 allocates 2 GB for any model, which undoes what sharding saves on most.

    A GPU's links need large messages, and only what comes before the last bucket overlaps with the backward pass.
    """
    return min(max(parameters // 16 if device_type == "cuda" else 0, 1 << 23), 1 << 28)


@dataclass(frozen=True)
class Layout:
    """How the work is done. None of it changes what is computed."""

    device: torch.device
    zero_stage: int
    precision: str
    bucket_elements: int = bucket_elements(0, "cpu")
    ranks_per_copy: int = 0
    """At ZeRO 3, each so many ranks keep a copy of the weights between them for the backward pass (hpZ)."""

    @property
    def sums_in_arrival_order(self) -> bool:
        """ZeRO 2 adds up the ranks' gradients by the order in which each rank's backward pass has made them."""
        return self.zero_stage == 2 and distributed.get_world_size() > 1


class DeepSpeedEngine:
    def __init__(self, make_learner: Callable[[], nn.Module], train: TrainConfig, layout: Layout) -> None:
        """The weights mean nothing until `load` has filled them."""
        self.layout, self._train = layout, train
        deepspeed, config = _import_deepspeed(layout.device, train.timeout_minutes), _deepspeed_config(train, layout)
        try:
            with deepspeed.zero.Init(config_dict_or_path=config) if layout.zero_stage == 3 else nullcontext():
                self.learner = make_learner()
            for layer in (one for module in self.learner.modules() for one in getattr(module, "whole_layers", ())):
                deepspeed.utils.set_z3_leaf_module(layer, True)
            self._parameters: dict[str, Any] = {
                name: weight for name, weight in self.learner.named_parameters() if weight.requires_grad
            }
            self._optimizer = train.chosen_optimizer.build(self._parameter_groups(), train)
            groups = self._optimizer.param_groups  # ZeRO is about to put its partitions in place of their weights.
            self._groups = {id(weight): group for group in groups for weight in group["params"]}
            self._engine = deepspeed.initialize(model=self.learner, optimizer=self._optimizer, config=config)[0]
        except (AssertionError, ValueError, KeyError, TypeError) as error:
            if not train.deepspeed:
                raise
            raise InputError(f"DeepSpeed refuses these settings: {error}", "train.deepspeed") from None
        self._zero = self._engine.optimizer
        self._norm: Any = None
        self._is_plain = self._zero is self._optimizer
        self._shards = list(self._find_shards())
        if self._is_plain:
            self._guard_plain_optimizer()
        elif layout.zero_stage == 0:
            for weight in self._parameters.values():
                weight.grad_dtype = torch.float32  # Autograd then accumulates in fp32 for a 16-bit weight.
        if layout.zero_stage == 0 and distributed.get_world_size() == 1:
            self._engine.enable_backward_allreduce = False  # It would copy every gradient twice, to add nothing.

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        return self._engine(devices.moved(batch, self.layout.device))

    def backward(self, loss: Tensor) -> None:
        """Accumulates a micro-batch's gradient. Micro-batches are summed, and so are the data-parallel ranks."""
        factor = distributed.get_world_size() * self._own_loss_scale  # DeepSpeed averages over ranks.
        # A loss that is not finite spoils the gradient, so that all ranks skip the step.
        self._engine.backward(loss * torch.where(loss.isfinite(), factor, torch.nan))

    def step(self, rates: Rates) -> Tensor:
        """Clips and applies the gradient, and returns its norm. One that is not finite is dropped."""
        for group in self._optimizer.param_groups:
            group["lr"] = rates.embeddings if group["embeddings"] else rates.layers
        scale = self._own_loss_scale
        if self.layout.zero_stage == 0 and self._engine.enable_backward_allreduce:
            # DeepSpeed would fill in the gradient of an unused weight itself, but in the weight's own type.
            for weight in (weight for weight in self._parameters.values() if weight.grad is None):
                weight.grad = torch.zeros_like(weight, dtype=torch.float32)
        self._engine.step()
        if self._is_plain:
            return self._norm
        norm = math.nan if self._zero.overflow else self._engine.get_global_grad_norm() / scale
        return torch.as_tensor(norm, dtype=torch.float32).view(())

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: _shape(weight) for name, weight in self._parameters.items()}

    @property
    def loss_scale_state(self) -> dict[str, float]:
        fields = _LOSS_SCALE_FIELDS if self.layout.precision == "fp16" else ()
        return {name: getattr(self._scaler(), name) for name in fields if hasattr(self._scaler(), name)}

    @torch.no_grad()
    def load(self, read: Callable[[Slice], Tensor | None], updates: int, loss_scale: Mapping[str, float]) -> None:
        """Fills this rank's weights and optimiser state from `read`, where None means zeros. Then call `publish`."""
        self._reset_optimizer(updates)
        for part, target, _ in self._held():
            if (values := read(part)) is not None:
                target.copy_(values)
        for name in self.loss_scale_state.keys() & loss_scale.keys():
            setattr(self._scaler(), name, loss_scale[name])

    @torch.no_grad()
    def publish(self) -> None:
        """Copies the loaded weights to where the model computes with them. All ranks take part."""
        if self.layout.zero_stage == 3:
            self._zero._partition_all_parameters()
            self._zero.invalidate_secondary_tensor()
            for index in range(len(self._zero.fp32_partitioned_groups_flat)):
                self._zero._reassign_or_swap_out_partitioned_parameters(index)
        elif self.layout.zero_stage > 0:
            self._zero.update_lp_params()
        elif not self._is_plain:
            for shard in self._shards:
                self._parameters[shard.name].copy_(shard.master)

    def close(self) -> None:
        """Takes ZeRO's hooks off the weights, without which their memory is never freed."""
        self._engine.destroy()
        nn.functional.linear = torch._C._nn.linear  # ZeRO 3 puts its own there for good.

    def owned(self) -> list[tuple[Slice, Tensor]]:
        """Views of what this rank saves. Together the ranks cover every tensor once."""
        rank, size, owned = distributed.get_rank(), distributed.get_world_size(), []
        for part, view, is_replicated in self._held():
            start, stop = part.stop * rank // size, part.stop * (rank + 1) // size
            owned.append((part._replace(start=start, stop=stop), view[start:stop]) if is_replicated else (part, view))
        return owned

    def _parameter_groups(self) -> list[dict[str, Any]]:
        model: Any = self.learner.model
        layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
        embeddings = {id(weight) for layer in layers for weight in layer.parameters()}
        hidden = set(map(id, hidden_matrices(self.learner)))
        groups: dict[tuple[Any, ...], dict[str, Any]] = {}
        for weight in self._parameters.values():
            options = {
                "embeddings": id(weight) in embeddings,
                "hidden": id(weight) in hidden,
                "weight_decay": self._train.weight_decay if len(_shape(weight)) > 1 else 0.0,
            }
            groups.setdefault(tuple(options.values()), {"params": [], **options})["params"].append(weight)
        return list(groups.values())

    def _reset_optimizer(self, updates: int) -> None:
        if isinstance(self._optimizer, ShardedOptimizer):
            dtype = torch.bfloat16 if self.layout.precision == "bf16" else torch.float32
            size = distributed.get_world_size() if self.layout.zero_stage else 1
            self._optimizer.reset(self._shards, ShardGroup(self.layout.device, dtype, size), updates)
            return
        states = self._optimizer.state
        for master in {id(shard.master): shard.master for shard in self._shards}.values():
            states.pop(master, None)
            states[master] = self._train.chosen_optimizer.initial_state(master, updates)

    def _held(self) -> Iterator[tuple[Slice, Tensor, bool]]:
        """Views of this rank's weights and state, and whether every rank has the same one."""
        for shard in self._shards:
            moments, statistics = {WEIGHTS: shard.weight, **shard.moments}, dict(shard.statistics)
            for key, values in self._optimizer.state.get(shard.master, {}).items():
                if key != "step" and values.shape == shard.master.shape:
                    moments[key] = shard.cut_from(values)
                elif key != "step":
                    statistics[key] = values
            for key, values in moments.items() if shard.count else ():
                part = Slice(key, shard.name, shard.shape, shard.start, shard.start + shard.count)
                yield part, values, self.layout.zero_stage == 0
            for key, values in statistics.items():
                yield Slice(key, shard.name, tuple(values.shape), 0, values.numel()), values.view(-1), True

    def _find_shards(self) -> Iterator[Shard]:
        zero, stage = self._zero, self.layout.zero_stage
        masters: dict[int, Tensor] = {}
        if stage == 0 and not self._is_plain:
            for halves, fulls in zip(zero.fp16_groups, zero.fp32_groups, strict=True):
                masters |= {id(half): full for half, full in zip(halves, fulls, strict=True)}
        for name, weight in self._parameters.items():
            group, start, count, offset = self._groups[id(weight)], 0, 0, 0
            if stage == 0:
                master, count = masters.get(id(weight), weight), weight.numel()
            elif stage == 3:
                index, offset, padded = zero.grad_position[zero.get_param_id(weight)]
                start = min(distributed.get_rank() * padded, weight.ds_numel)
                master, count = zero.fp32_partitioned_groups_flat[index], min(padded, weight.ds_numel - start)
            else:
                (master,) = group["params"]
                if (mapping := weight._hp_mapping) is not None:
                    place = mapping.lp_fragment_address
                    start, count, offset = place.start, place.numel, mapping.hp_fragment_address.start
            yield Shard(name, _shape(weight), start, count, master, offset, group)

    @property
    def _own_loss_scale(self) -> float:
        """At ZeRO 0 DeepSpeed divides gradients by fp16's scale, but neither scales the loss nor unscales the norm."""
        return self.loss_scale_state.get("cur_scale", 1) if self.layout.zero_stage == 0 else 1

    def _scaler(self) -> Any:
        return self._zero.loss_scaler if self.layout.zero_stage else self._zero.loss_scale_config

    def _guard_plain_optimizer(self) -> None:
        """At ZeRO 0 in fp32 DeepSpeed neither reports the gradient's norm nor skips one that is not finite."""
        apply, limit = self._optimizer.step, self._train.max_grad_norm

        def guarded() -> None:
            self._norm = devices.clipped_step(self._optimizer, apply, self._parameters.values(), limit)

        self._optimizer.step = guarded  # type: ignore[method-assign, assignment]


def _shape(weight: Any) -> tuple[int, ...]:
    return tuple(getattr(weight, "ds_shape", weight.shape))


def _import_deepspeed(device: torch.device, timeout_minutes: float) -> Any:
    # DeepSpeed makes groups of its own and gives them no timeout, so that NCCL's ten minutes would end a slow load.
    defaults: Any = distributed.distributed_c10d
    defaults.default_pg_timeout = defaults.default_pg_nccl_timeout = timedelta(minutes=max(timeout_minutes, 1))
    os.environ["DS_ACCELERATOR"] = device.type
    # DeepSpeed calls these by their old names, and torch would add a line to the log for every collective.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    import deepspeed

    # ZeRO imports Muon only to see that ours is another optimiser. That would spend seconds loading torch's compiler.
    uncompiled: Any = lambda function=None, **options: function or (lambda given: given)  # noqa: E731
    compile_later, torch.compile = torch.compile, uncompiled
    try:
        import deepspeed.runtime.zero.muon.muon_optimizer
    finally:
        torch.compile = compile_later
    if device.type == "cpu":
        # Its CPU operators serve inference and its own optimisers, take a minute to build and need a compiler.
        deepspeed.ops.__compatible_ops__ = {}
        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch computes it on any CPU, if slowly.
    deepspeed.init_distributed(distributed.get_backend(), auto_mpi_discovery=False)
    return deepspeed


def _deepspeed_config(train: TrainConfig, layout: Layout) -> dict[str, Any]:
    host = {"device": "cpu", "pin_memory": layout.device.type == "cuda"}
    is_plain = layout.zero_stage == 0 and layout.precision == "fp32"
    ours = {
        # The loop scales each micro-batch's loss and ends the step itself, so DeepSpeed must divide by nothing.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0 if is_plain else train.max_grad_norm,
        "bf16": {"enabled": layout.precision == "bf16"},
        "fp16": {"enabled": layout.precision == "fp16", "hysteresis": 1},
        # 16 bits have too few digits to add up micro-batches or ranks in. ZeRO 0 has no such setting: see `grad_dtype`.
        **({"data_types": {"grad_accum_dtype": "fp32"}} if layout.zero_stage else {}),
        "communication_data_type": "fp32",
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": layout.zero_stage,
            "overlap_comm": layout.zero_stage >= 2 and layout.device.type == "cuda",
            "zero_hpz_partition_size": layout.ranks_per_copy or 1,
            # A CPU copies least when it sums whole buckets, and large tensors where they lie.
            **({"reduce_scatter": False} if layout.device.type == "cpu" and layout.zero_stage < 3 else {}),
            "reduce_bucket_size": layout.bucket_elements // (4 if layout.device.type == "cpu" else 1),
            "allgather_bucket_size": layout.bucket_elements,
            "stage3_prefetch_bucket_size": layout.bucket_elements,
            "stage3_max_live_parameters": 4 * layout.bucket_elements,
            "stage3_max_reuse_distance": 4 * layout.bucket_elements,
            "sub_group_size": 4 * layout.bucket_elements,
            **({"offload_optimizer": host} if train.offload != "none" else {}),
            **({"offload_param": host} if train.offload == "all" else {}),
        },
    }
    return deep_merge(ours, train.deepspeed)
