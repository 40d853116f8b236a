"""What a training will take, from shapes alone: parameters, FLOPs, memory, and the ZeRO stage that fits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from tokenizers import Tokenizer

from orchestrator.config.schema import Config, models_keeping_vocabulary, models_named, source_weights, train_settings
from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.config.training import TrainConfig
from orchestrator.data.packing import count_sequences
from orchestrator.data.sampling import epoch_slots, part_weights
from orchestrator.data.shards import parts_of
from orchestrator.errors import InputError
from orchestrator.models.building import count_parameters
from orchestrator.models.loading import StoredModel
from orchestrator.objectives.base import Objective, objective_of
from orchestrator.pretrained import config_of
from orchestrator.steps.step import Result
from orchestrator.tokenization.text import Vocabulary
from orchestrator.training import devices
from orchestrator.training.deepspeed_engine import BUCKET_ELEMENTS
from orchestrator.training.schedule import Schedule

_DESCRIPTION = "tokenizer.json"


def planned_objective(config: Config, finished: Mapping[str, Result | None]) -> Objective:
    """`finished` has the results that exist, by the name of their step."""
    models = {}
    for name, (source, key) in models_named(config).items():
        result = finished.get(name)
        published = result.summary["config"] if result else config_of(source, config.store, key)
        models[name] = StoredModel(key, published, result.files if result else {})
    settings = config.tokenizer or TokenizerConfig.default()
    is_named, keeping = (
        settings.from_ or settings.pretrained,
        [models[name] for name in models_keeping_vocabulary(config)],
    )
    if tokenizer := finished.get("tokenizer"):
        for model in keeping[0 if is_named else 1 :]:  # Unless another is named, the tokenizer is the first's own.
            _check_same_pieces(model, tokenizer)
        return objective_of(config, Vocabulary(**tokenizer.summary["vocabulary"]), models, finished)
    sizes = [model.config.get("vocab_size") for model in (models.values() if is_named else keeping)]
    if settings.pretrained:
        with suppress(InputError):  # A tokenizer needs no config.json, and its own step reports a wrong source.
            sizes.insert(0, config_of(settings.pretrained, config.store).get("vocab_size"))
    size = next(filter(None, sizes), settings.vocab_size)
    return objective_of(config, Vocabulary(size, sentinels=settings.sentinels), models, finished)


def _check_same_pieces(model: StoredModel, tokenizer: Result) -> None:
    if _DESCRIPTION in model.files:
        theirs, ours = (Tokenizer.from_buffer(one.files[_DESCRIPTION].read()).get_vocab() for one in (model, tokenizer))
        if moved := [piece for piece, number in theirs.items() if ours.get(piece) != number]:
            message = f"has another vocabulary than the run's tokenizer, in which {min(moved)!r} has another id or none"
            raise InputError(f"{message}. It would read the text as other words", model.key)


# Python, torch, transformers and DeepSpeed themselves; on a GPU, CUDA's context and NCCL's buffers.
_RUNTIME_BYTES = {"cpu": 650 << 20, "cuda": 1500 << 20}
_USABLE_SHARE = 0.9


class Estimates:
    def __init__(self, objective: Objective, train: TrainConfig) -> None:
        self.train, self._objective, self._shape = train, objective, objective.spec.model_config
        learner = objective.spec.skeleton()
        self.parameters = sum(weight.numel() for weight in learner.model.parameters())
        """Those of the export. An objective may train more."""
        self._sizes = [weight.numel() for weight in learner.parameters()]
        self._active_weights = objective.active_weights(learner)

    def flops_per_token(self, length: int) -> float:
        """Forward and backward: 6 for each weight that a token meets, and 12 for each pair of tokens and width."""
        shape = self._shape
        pairs = self._attended(length) / (2 if self._objective.spec.architecture.causal else 1)
        return 6 * self._active_weights + 12 * shape.num_hidden_layers * shape.hidden_size * pairs

    def _attended(self, length: int) -> int:
        """Attention in chunks looks at a token's own chunk and the one before."""
        chunks = [getattr(self._shape, key) for key in self._objective.spec.architecture.chunk_lengths]
        return min(length, 2 * max(chunks, default=length))

    def flops(self, schedule: Schedule) -> float:
        """Of the whole training."""
        segments = schedule.segments
        ends = [segment.tokens_before for segment in segments[1:]] + [schedule.tokens_after(schedule.steps)]
        return sum(
            (end - segment.tokens_before) * self.flops_per_token(segment.sequence_length)
            for segment, end in zip(segments, ends, strict=True)
        )

    @property
    def checkpoint_bytes(self) -> int:
        return sum(self._sizes) * (4 + self._moment_bytes)

    @property
    def _moment_bytes(self) -> int:
        return 4 * len(self.train.chosen_optimizer.moments)

    def memory(self, stage: int, ranks: int, precision: str, device: str) -> int:
        """One rank's peak bytes. On a CPU that includes what a GPU keeps in host memory."""
        whole, share = sum(self._sizes), sum(self._sizes) / ranks
        width = 4 if precision == "fp32" else 2
        largest = max(self._sizes)
        weights = width * (share + largest + 4 * BUCKET_ELEMENTS if stage == 3 else whole)
        # Gradients add up in fp32. In 16 bits, ZeRO 1 keeps the latest micro-batch's beside their sum.
        latest = whole if stage == 1 and width == 2 else largest if stage > 1 else 0
        gradients = 4 * (whole if stage < 2 else share) + width * latest
        # ZeRO keeps a master copy even of fp32 weights, and flattens the gradient for the optimiser's step.
        master = 0 if stage == 0 and precision == "fp32" else 4
        state = (master + self._moment_bytes) * (whole if stage == 0 else share)
        flattened = 4 * (whole if stage == 0 else min(share, 4 * BUCKET_ELEMENTS) if stage == 3 else share)
        on_device = (
            _RUNTIME_BYTES[device]
            + weights
            + width * self._objective.spec.frozen_parameters
            + gradients
            + state
            + max(flattened, self._activations(ranks, width, device))
        )
        offloaded = {"none": 0, "optimizer": state, "all": state + width * share}[self.train.offload]
        return int(on_device + self.checkpoint_bytes / ranks if device == "cpu" else on_device - offloaded)

    def fits(self, stage: int, ranks: int, precision: str, device: str, available: float) -> bool:
        return self.memory(stage, ranks, precision, device) <= _USABLE_SHARE * available

    def choose_stage(self, ranks: int, precision: str, device: str, available: float) -> int:
        """The allowed stage with the least communication that fits, or else the most frugal one."""
        highest, _ = self._objective.spec.architecture.highest_zero_stage
        stages = [stage for stage in self.train.allowed_zero_stages if stage <= highest]
        # ZeRO 1 communicates no more than ZeRO 0, so 0 wins only where there is nothing to shard or to cast.
        if len(stages) > 1 and stages[0] == 0 and (ranks > 1 or precision != "fp32"):
            stages = stages[1:]
        fitting = (stage for stage in stages if self.fits(stage, ranks, precision, device, available))
        return next(fitting, stages[-1] if ranks > 1 else stages[0])

    def _activations(self, ranks: int, width: int, device: str) -> float:
        shape, train = self._shape, self.train
        length, hidden = train.longest_sequence, shape.hidden_size
        tokens = length * min(train.micro_batch_size, -(-train.batch_size // ranks))
        # Korthikanti et al. 2022 count 17 values for each token and width. A CPU also keeps the attention's weights.
        layer = 17 * hidden + (3 * shape.num_attention_heads * self._attended(length) if device == "cpu" else 0)
        layers = shape.num_hidden_layers
        is_recomputed = train.activation_checkpointing or self._objective.spec.architecture.reversible
        kept = layers * hidden + layer if is_recomputed else layers * layer
        return tokens * (width * kept + (4 if width == 4 else 6) * self._objective.predicted_share * shape.vocab_size)


_MOST_WORKERS = 1 << 16


def size_up(config: Config, finished: Mapping[str, Result | None]) -> dict[str, Any]:
    """`finished` has the results that exist, by the name of their step."""
    if config.train is None and config.model.pretrained:  # It need not be a model that we can train.
        return {"parameters": count_parameters(config_of(config.model.pretrained, config.store, "model.pretrained"))}
    objective = planned_objective(config, finished)
    estimates = Estimates(objective, config.train or TrainConfig())
    if config.train is None:
        return {"parameters": estimates.parameters}

    train, here = config.train, devices.likely_device()
    workers = train.workers.min if train.workers else max(1, torch.cuda.device_count())
    # A stated memory describes a cluster's GPUs, since this machine's own is known without being told.
    device = "cuda" if train.device_memory_gb else here.type
    available = int(train.device_memory_gb * 1e9) if train.device_memory_gb else devices.memory_bytes(here, workers)
    fast_bf16 = bool(train.device_memory_gb) or devices.has_fast_bf16(here)
    precision = train.precision if train.precision != "auto" else "bf16" if fast_bf16 else "fp32"
    chosen = estimates.choose_stage(workers, precision, device, available)
    memory = {
        str(stage): {
            "bytes": estimates.memory(stage, workers, precision, device),
            "fits": estimates.fits(stage, workers, precision, device, available),
        }
        for stage in range(4)
    }
    warnings = []
    if not memory[str(chosen)]["fits"]:
        remedy = next(_remedies(objective, workers, precision, device, available), "a smaller model or sequence")
        warnings.append(f"this run will not fit in memory at ZeRO {chosen}. What would: {remedy}")
    return {
        "parameters": estimates.parameters,
        **_budget(objective, estimates, finished.get("tokens")),
        "checkpoint_bytes": estimates.checkpoint_bytes,
        "checkpoint_host_bytes": estimates.checkpoint_bytes // workers,
        "workers": workers,
        "device": "GPU" if device == "cuda" else "CPU",
        "device_memory_bytes": available,
        "precision": precision,
        "zero_stage": chosen,
        "memory": memory,
        "warnings": warnings,
    }


def _budget(objective: Objective, estimates: Estimates, tokens: Result | None) -> dict[str, Any]:
    train, epoch_tokens = estimates.train, 0
    if tokens:
        parts = parts_of(tokens, "train")
        sizes = count_sequences(parts, objective.cut(train.sequence_length))
        weights = part_weights(parts, source_weights(objective.spec.config), train.language_exponent)
        epoch_tokens = int(epoch_slots(sizes, weights).sum()) * train.sequence_length
    elif not train.steps and not train.tokens:
        return {"steps": None, "tokens": None, "flops": None}
    schedule = Schedule.of(train, epoch_tokens)
    return {
        "steps": schedule.steps,
        "tokens": schedule.tokens_after(schedule.steps),
        "flops": estimates.flops(schedule),
    }


def _remedies(objective: Objective, workers: int, precision: str, device: str, available: int) -> Iterator[str]:
    """Sets of overrides that fit, the mildest first."""
    train = train_settings(objective.spec.config)
    sharded: dict[str, Any] = {"zero_stage": "auto"}
    recomputed = sharded | {"activation_checkpointing": True}
    frugal = recomputed | {"micro_batch_size": 1}
    options = [Estimates(objective, train.model_copy(update=changes)) for changes in (sharded, recomputed, frugal)]
    count = workers
    while count <= _MOST_WORKERS:
        for estimates in options:
            stage = estimates.choose_stage(count, precision, device, available)
            if estimates.fits(stage, count, precision, device, available):
                changed = [
                    key
                    for key in frugal
                    if key != "zero_stage" and getattr(estimates.train, key) != getattr(train, key)
                ]
                settings = {"workers": count, "zero_stage": stage} | {key: frugal[key] for key in changed}
                yield " ".join(f"train.{key}={str(value).lower()}" for key, value in settings.items())
        count *= 2
