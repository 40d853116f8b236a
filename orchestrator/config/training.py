"""The `train` and `checkpoint` sections."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from orchestrator import registry
from orchestrator.config.section import How, Section, name_in
from orchestrator.store.filesystem import absolute

if TYPE_CHECKING:
    from orchestrator.training.optimizers import Optimizer

_SHORTEST = 8

Count = Annotated[int, Field(ge=1, le=10**18)]
Length = Annotated[int, Field(ge=_SHORTEST)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


def _or_auto(expected: str) -> WrapValidator:
    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"should be {expected}, not {value!r:.60}") from None

    return WrapValidator(validate)


CountOrAuto = Annotated[Literal["auto"] | Count, _or_auto("auto or a whole number from 1 up")]
SwitchOrAuto = Annotated[Literal["auto"] | bool, _or_auto("auto, true or false")]


class Phase(Section):
    share: Fraction
    """The share of the steps that this phase takes."""
    sequence_length: Length | None = None
    """By default, `train.sequence_length`."""
    batch_size: Count | None = None
    """By default, `train.batch_size`."""
    length_share: Fraction | None = None
    """The sequence length as a share of `train.sequence_length`, so that it follows when that is changed."""
    batch_share: Fraction | None = None
    """The batch size as a share of `train.batch_size`."""
    rope_theta: Annotated[float | None, Field(gt=1)] = None
    """A new base for rotary positions from this phase on, for longer sequences. Layers with a window keep theirs."""

    def identity(self, prefix: str, *, without: Iterable[str] = ()) -> dict[str, Any]:
        return super().identity(prefix, without=[*without, *["rope_theta"] * (self.rope_theta is None)])

    @model_validator(mode="after")
    def _check_alternatives(self) -> Self:
        for fixed, relative in (("sequence_length", "length_share"), ("batch_size", "batch_share")):
            if getattr(self, fixed) and getattr(self, relative):
                raise ValueError(f"has both {fixed} and {relative}, and should have one")
        return self

    def length_in(self, train: TrainConfig) -> int:
        return self.sequence_length or max(_SHORTEST, round(train.sequence_length * (self.length_share or 1)))

    def batch_in(self, train: TrainConfig) -> int:
        return self.batch_size or max(1, round(train.batch_size * (self.batch_share or 1)))


class BatchRamp(Section):
    start: Count | None = None
    """The batch size of the first step. It grows linearly to the full size."""
    start_share: Fraction = 1 / 16
    """Without `start`: the first step's share of the full size."""
    share: Fraction
    """The share of the steps that the ramp takes."""

    def start_of(self, batch_size: int) -> int:
        return min(self.start or max(1, round(batch_size * self.start_share)), batch_size)


def _locate_run(value: Any) -> Any:
    return absolute(value, getattr(value, "base", "")) if isinstance(value, str) and "/" in value else value


class ContinueFrom(Section):
    run: Annotated[str, BeforeValidator(_locate_run), How]
    """The name of a run in the same store, or any run's path or URL."""
    step: Annotated[Count | None, How] = None
    """One of that run's kept checkpoints. By default, its latest."""

    def url_in(self, store: str) -> str:
        return self.run.rstrip("/") if "/" in self.run else f"{store.rstrip('/')}/runs/{self.run}"

    def places(self, prefix: str = "") -> dict[str, str]:
        return {f"{prefix}.run": self.run, f"{prefix}.step": str(self.step)}


class Workers(Section):
    min: Count
    """Training waits while the cluster holds fewer ranks than this."""
    max: Count
    """Training takes up to this many. When machines join, it grows at the next checkpoint."""

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: Any) -> Any:
        if isinstance(value, dict | Workers):
            return value
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise ValueError(f"should be a number from 1 up, or {{min: 2, max: 8}}, not {value!r}")
        return {"min": value, "max": value}

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


class WandbConfig(Section):
    project: str
    """The Weights & Biases project. The key comes from `WANDB_API_KEY`, never from the config."""
    entity: str | None = None
    """The team that owns the project."""


class TrainConfig(Section):
    steps: Count | None = None
    """The budget in optimiser steps. Give one of `steps`, `tokens` and `epochs`; the default is one epoch."""
    tokens: Count | None = None
    """The budget in tokens."""
    epochs: Annotated[float | None, Field(gt=0)] = None
    """The budget in passes over the corpus."""
    batch_size: Count = 256
    """Sequences in a step, over all workers. It need not divide by anything."""
    sequence_length: Length = 512
    """Tokens in a sequence. Documents are packed end to end to fill it."""
    phases: list[Phase] = []
    """Parts of the run with a length or batch size of their own, such as BERT's first 90% at length 128."""
    batch_ramp: BatchRamp | None = None
    """Starts with smaller batches, as GPT-3 did."""
    isolate_documents: bool = False
    """Keeps the documents that are packed into one sequence from attending to each other. A pair is one."""
    language_exponent: Share = 1.0
    """A language is sampled in proportion to its size raised to this. Multilingual BERT used 0.7."""
    optimizer: Annotated[str, name_in("optimizer")] = "adamw"
    """`muon` takes the layers' matrices, and leaves embeddings and vectors to AdamW."""
    optimizer_settings: dict[str, JsonValue] = {}
    """The optimiser's own settings, if it has any."""
    learning_rate: Annotated[float, Field(gt=0)] = 1e-4
    """The peak rate."""
    schedule: Literal["linear", "cosine", "inverse_sqrt", "wsd"] = "linear"
    """How the rate falls after its linear warm-up. `wsd` holds the peak, and falls linearly at the end."""
    warmup_share: Share = 0.06
    """The share of the steps that warm up."""
    decay_share: Share = 0.1
    """`wsd`: the share of the steps that cool down."""
    final_rate_share: Share = 0.0
    """The share of the peak that the rate falls towards."""
    embedding_rate_factor: Annotated[float, Field(gt=0)] = 1.0
    """The token embeddings and the output layer learn at this multiple of the rate."""
    embeddings_first_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the steps, at the start, in which only they learn. The other weights warm up after it."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """Decoupled decay, for matrices only: not for biases and norms."""
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    """`adamw`, `lamb`, `muon`: the rates of the two moments."""
    epsilon: Annotated[float, Field(gt=0)] = 1e-6
    """`adamw`, `lamb`, `muon`: the term against division by zero."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Gradients are clipped to this norm. 0 turns clipping off."""
    continue_from: ContinueFrom | None = None
    """Takes weights, optimiser state, data position and rate from another run. Steps go on counting from there."""
    skip_steps: list[Count] = []
    """Steps whose batches are passed over, such as those at a loss spike."""
    max_rollbacks: Annotated[int, Field(ge=0)] = 4
    """Tries to get past a loss spike by going back: with other batches, and then at half the rate each time."""
    micro_batch_size: Annotated[CountOrAuto, How] = "auto"
    """The most sequences in one forward pass. `auto` is as many as fit. If memory runs out, it is halved."""
    workers: Annotated[Workers | None, How] = None
    """The data-parallel world size, or a range. By default, a rank for each GPU, or one with all CPUs."""
    zero_stage: Annotated[Literal["auto", 0, 1, 2, 3], How] = "auto"
    """ZeRO 1 shards the optimiser's state, 2 also gradients, 3 also weights. `auto` is the fastest that fits."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], How] = "auto"
    """`auto` is bf16 where every rank's hardware has instructions for it, and fp32 elsewhere."""
    activation_checkpointing: Annotated[SwitchOrAuto, How] = "auto"
    """Computes each layer again in the backward pass, for about a third more time. `auto`: if nothing else fits."""
    offload: Annotated[Literal["none", "optimizer", "all"], How] = "none"
    """Keeps the optimiser's state, or that and the weights, in host memory."""
    compile: Annotated[SwitchOrAuto, How] = "auto"
    """Runs the layers and the loss through `torch.compile`. `auto` does so on GPUs, for the architectures that gain."""
    deepspeed: Annotated[dict[str, JsonValue], How] = {}
    """Any other DeepSpeed settings, laid over ours."""
    device_memory_gb: Annotated[float | None, How, Field(gt=0)] = None
    """The memory of one rank's device, for `plan` and the settings that are `auto`. By default, this machine's."""
    cache_gb: Annotated[float, How, Field(gt=0)] = 4.0
    """The most disk that a node's copies of token shards take, under `TMPDIR`."""
    log_every: Annotated[Count, How] = 10
    """Steps between the lines of `metrics.jsonl`. The last step always has one."""
    validate_every: Annotated[CountOrAuto, How] = "auto"
    """Steps between validations. The last step always has one. `auto` is up to 20 in a run, or one in 1000 steps."""
    validation_sequences: Annotated[int, How, Field(ge=0)] = 1024
    """The most held-out sequences that a validation scores."""
    wandb: Annotated[WandbConfig | None, How] = None
    """Also sends the metrics to Weights & Biases, which must be installed."""
    max_restarts: Annotated[int, How, Field(ge=0)] = 3
    """Failures of ranks to recover from. The count starts again at each new checkpoint."""
    max_non_finite_steps: Annotated[Count, How] = 5
    """A step whose loss or gradient is not finite is skipped. This many in a row count as a divergence."""
    timeout_minutes: Annotated[float, How, Field(gt=0)] = 30.0
    """How long to wait for a step before restarting the ranks, and for lost machines before stopping."""

    @field_validator("optimizer_settings")
    @classmethod
    def _check_optimizer_settings(cls, settings: dict[str, JsonValue], info: ValidationInfo) -> dict[str, JsonValue]:
        if "optimizer" in info.data:
            registry.find("optimizer", info.data["optimizer"]).model_validate(settings)
        return settings

    @property
    def chosen_optimizer(self) -> Optimizer:
        return registry.find("optimizer", self.optimizer).model_validate(self.optimizer_settings)

    def identity(self, prefix: str, *, without: Iterable[str] = ()) -> dict[str, Any]:
        own = self.chosen_optimizer.identity(f"{prefix}.optimizer_settings", without=["kind"])
        return super().identity(prefix, without=[*without, "optimizer_settings"]) | own

    @property
    def longest_sequence(self) -> int:
        return max([self.sequence_length, *(phase.sequence_length or 0 for phase in self.phases)])

    def within_micro_batch(self, sequences: int) -> int:
        return sequences if self.micro_batch_size == "auto" else min(sequences, self.micro_batch_size)

    @property
    def allowed_zero_stages(self) -> list[int]:
        lowest = {"none": 0, "optimizer": 1, "all": 3}[self.offload]
        highest = 0 if self.chosen_optimizer.unshardable else 3
        return [stage for stage in range(lowest, highest + 1) if self.zero_stage in ("auto", stage)]


class CheckpointConfig(Section):
    every_steps: Annotated[Count, How] = 1000
    """Steps between checkpoints. The last step always has one."""
    every_minutes: Annotated[float, How, Field(gt=0)] = 30.0
    """A checkpoint is also taken when this long has passed since the last."""
    keep: Annotated[Count, How] = 3
    """How many of the latest checkpoints stay in the store."""
    keep_best: Annotated[bool, How] = True
    """Also takes and keeps a checkpoint where the validation loss is lowest."""
    milestones: Annotated[list[Count], How] = []
    """Steps that get a checkpoint which is never removed."""
