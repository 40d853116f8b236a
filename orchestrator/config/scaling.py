"""What `auto` stands for: the settings that follow from the model's size and the budget. See docs/efficiency.md."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from orchestrator.config.model import ModelConfig
from orchestrator.config.training import TrainConfig

AUTO = "auto"
KEYS = (
    "model.size",
    "model.config.initializer_range",
    "model.config.local_attention",
    "tokenizer.vocab_size",
    "train.sequence_length",
    "train.batch_size",
    "train.learning_rate",
    "train.weight_decay",
)
"""The keys that take it."""
FOLLOW_THE_BUDGET = ("train.batch_size", "train.weight_decay")
"""Those that change with the budget for one model, and so may change when a run is trained longer."""

# About 20 tokens for each parameter (Hoffmann et al. 2022).
_LEAST_TOKENS = {"tiny": 0, "mini": 100e6, "small": 400e6, "base": 2.5e9, "large": 10e9}
# A batch has this many times the square root of the budget's tokens (Zhang et al. 2024).
_BATCH_FACTOR = 1.6
# Rate × decay × steps. With far less a model fine-tunes worse, and with twice as much its loss is higher.
_DECAY_OVER_A_RUN, _MOST_DECAY = 1.7, 0.5


class Chosen(NamedTuple):
    value: Any
    reason: str


def choose(wanted: list[str], model: ModelConfig, train: TrainConfig) -> dict[str, Chosen]:
    """The sections are the config's without the `wanted` keys. A key that is not chosen keeps its default."""
    if model.pretrained:
        return {}
    chosen: dict[str, Chosen] = {}
    if tokens := _budget(train, "train.batch_size" in wanted):
        size = [name for name, least in _LEAST_TOKENS.items() if tokens >= least][-1]
        chosen["model.size"] = Chosen(size, "the largest that the budget gives about 20 tokens for each parameter")
        model = model.model_copy(update={"size": size} if "model.size" in wanted else {})
    layers, width, _ = model.chosen_architecture.shape_of(model.size)
    if isinstance(given := model.config.get("hidden_size"), int) and given > 0:
        width = given
    chosen |= {key: Chosen(value, f"for a width of {width}") for key, value in _by_width(width).items()}
    if model.architecture != "modernbert":
        del chosen["model.config.local_attention"]

    def final(name: str) -> Any:
        return chosen[f"train.{name}"].value if f"train.{name}" in wanted else getattr(train, name)

    length = final("sequence_length")
    tokens, source = (tokens, "the budget") if tokens else (20 * 12 * layers * width**2, "the model")
    batch = _power_of_two(_BATCH_FACTOR * math.sqrt(tokens), 512, 1 << 22)
    chosen["train.batch_size"] = Chosen(max(1, batch // length), f"about {batch:,} tokens in a step, for {source}")

    steps = train.steps or tokens / (final("batch_size") * length)
    decay = min(_MOST_DECAY, _DECAY_OVER_A_RUN / (final("learning_rate") * steps))
    chosen["train.weight_decay"] = Chosen(float(f"{decay:.2g}"), f"for the rate, and the steps of {source}")
    return {key: chosen[key] for key in wanted if key in chosen}


def _by_width(width: int) -> Mapping[str, float]:
    return {
        "model.config.initializer_range": float(f"{0.68 / math.sqrt(width):.2g}"),
        # A narrow window shows a small model where context is. Wide models get the published 128.
        "model.config.local_attention": _power_of_two(width**2 / 4096, 4, 128),
        "tokenizer.vocab_size": 1000 * _power_of_two(width / 32, 2, 64),
        "train.sequence_length": _power_of_two(width**2 / 512, 64, 1024),
        "train.learning_rate": float(f"{0.9 / width:.2g}"),
    }


def _budget(train: TrainConfig, has_auto_batch: bool) -> float | None:
    """In tokens. None for epochs, whose size is not known yet."""
    if train.steps:
        return (
            (_BATCH_FACTOR * train.steps) ** 2
            if has_auto_batch
            else train.steps * train.batch_size * train.sequence_length
        )
    return train.tokens


def _power_of_two(near: float, least: int, most: int) -> int:
    return min(most, max(least, 1 << max(0, round(math.log2(near)))))
