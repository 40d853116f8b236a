"""The `model`, `objective`, `train` and `checkpoint` sections."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from orchestrator.config.section import How, Section

OBJECTIVE_OF = {"bert": "mlm", "modernbert": "mlm", "gpt2": "clm"}

Share = Annotated[float, Field(ge=0, lt=1)]


class ModelConfig(Section):
    architecture: Literal["bert", "modernbert", "gpt2"] = "bert"
    """The transformers model to train."""
    size: Literal["tiny", "mini", "small", "base", "large"] = "base"
    """Layers × width: 2 × 128, 4 × 256, 4 × 512, then the architecture's published base and large."""
    dropout: Annotated[float | None, Field(ge=0, lt=1)] = None
    """The rate of every dropout layer. By default, the architecture's own: 0.1, or 0 for `modernbert`."""
    config: dict[str, JsonValue] = {}
    """Keys for the transformers config, such as `num_hidden_layers`. They win over `size` and `dropout`."""


class ObjectiveConfig(Section):
    kind: Literal["mlm", "clm"] | None = None
    """Masked language modelling, or next-token prediction. By default, the one that the architecture is made for."""
    masking: Literal["dynamic"] = "dynamic"
    """`mlm`: masks are drawn afresh each time that an example is seen."""
    unit: Literal["subword", "word"] = "subword"
    """`mlm`: mask single pieces, or all the pieces of a word together."""
    mask_rate: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """`mlm`: the share of tokens to predict. Of those, 80% become `[MASK]`, 10% a random piece, and 10% stay."""
    sentence_task: Literal["none"] = "none"
    """`mlm`: a second loss, on pairs of segments."""


class TrainConfig(Section):
    steps: Annotated[int | None, Field(ge=1)] = None
    """The budget in optimiser steps. Give one of `steps`, `tokens` and `epochs`; the default is one epoch."""
    tokens: Annotated[int | None, Field(ge=1)] = None
    """The budget in tokens."""
    epochs: Annotated[float | None, Field(gt=0)] = None
    """The budget in passes over the corpus."""
    batch_size: Annotated[int, Field(ge=1)] = 256
    """Sequences in a step, over all workers. It need not divide by anything."""
    sequence_length: Annotated[int, Field(ge=8)] = 512
    """Tokens in a sequence. Documents are packed end to end to fill it."""
    learning_rate: Annotated[float, Field(gt=0)] = 1e-4
    """AdamW's peak rate. It rises linearly through the warm-up, then falls linearly towards 0."""
    warmup_share: Annotated[float, Field(ge=0, le=1)] = 0.06
    """The share of the steps that warm up."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """AdamW's decay, for matrices only: not for biases and norms."""
    betas: tuple[Share, Share] = (0.9, 0.98)
    """AdamW's rates for its two moments."""
    epsilon: Annotated[float, Field(gt=0)] = 1e-6
    """AdamW's term against division by zero."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Gradients are clipped to this norm. 0 turns clipping off."""
    micro_batch_size: Annotated[int, How, Field(ge=1)] = 32
    """The most sequences that a worker takes in one pass. Lower it when memory runs out."""
    workers: Annotated[int | None, How, Field(ge=1)] = None
    """The number of ranks. By default, one for each GPU, or else a single one with all of a machine's CPUs."""
    zero_stage: Annotated[int, How, Field(ge=0, le=3)] = 1
    """What ZeRO shards: 0 nothing, 1 the optimiser's state, 2 also the gradients, 3 also the weights."""
    precision: Annotated[Literal["auto", "fp32", "bf16"], How] = "auto"
    """`auto` takes bf16 where every rank's hardware has instructions for it, and fp32 elsewhere."""
    log_every: Annotated[int, How, Field(ge=1)] = 10
    """Steps between the lines of `metrics.jsonl`. The last step always has one."""
    validation_sequences: Annotated[int, How, Field(ge=0)] = 1024
    """The most held-out sequences that are scored when training ends."""


class CheckpointConfig(Section):
    every_steps: Annotated[int, How, Field(ge=1)] = 1000
    """Steps between checkpoints. The last step always has one."""
    keep: Annotated[int, How, Field(ge=1)] = 3
    """How many of the latest checkpoints stay in the store."""
