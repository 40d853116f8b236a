"""transformers' own initialisation, one tensor at a time, so that no process ever holds a whole model."""

from __future__ import annotations

from typing import Any

import torch
import xxhash
from torch import nn
from transformers import Conv1D, PreTrainedModel


class InitialWeights:
    """A tensor depends on the seed and its name alone: every rank and every ZeRO stage draws the same one."""

    def __init__(self, learner: Any, seed: int) -> None:
        """`learner` is a skeleton. What it holds beside its `.model` starts as that model's layers do."""
        self._learner, self._seed = learner, seed

    def __call__(self, name: str) -> torch.Tensor:
        path, _, attribute = name.rpartition(".")
        steps = path.split(".")
        holders = [self._learner.get_submodule(".".join(steps[: depth + 1])) for depth in range(len(steps))]
        owner = next((holder for holder in holders if isinstance(holder, PreTrainedModel)), self._learner.model)
        module = holders[-1]
        placeholder = module.get_parameter(attribute)
        weight = nn.Parameter(torch.full(placeholder.shape, torch.nan, dtype=torch.float32, device="cpu"))
        setattr(module, attribute, weight)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(
                xxhash.xxh3_64_intdigest(name.removeprefix("model.").encode(), self._seed)
            )
            # Outer modules overrule inner ones, as GPT-2 does to scale its residual layers.
            for holder in reversed(holders):
                owner._init_weights(holder)
            # GPT-1 and the Reformer leave these to their constructors.
            if weight.isnan().any() and (attribute == "bias" or isinstance(module, Conv1D)):
                nn.init.normal_(weight, std=0 if attribute == "bias" else owner.config.initializer_range)
        setattr(module, attribute, placeholder)
        assert not weight.isnan().any(), f"transformers does not initialise {name}"
        return weight.detach()
