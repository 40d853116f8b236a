"""The `model` and `objective` sections."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from orchestrator.config.section import Section

OBJECTIVE_OF = {"bert": "mlm", "modernbert": "mlm", "gpt2": "clm"}

Size = Literal["tiny", "mini", "small", "base", "large", "350m", "760m", "1.3b", "2.7b", "6.7b", "13b", "175b"]


class ModelConfig(Section):
    architecture: Literal["bert", "modernbert", "gpt2"] = "bert"
    """The transformers model to train."""
    size: Size = "base"
    """Layers × width: 2 × 128, 4 × 256, 4 × 512, the architecture's own base and large, then GPT-3's shapes."""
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
