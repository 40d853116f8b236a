"""The `model` section."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue

from orchestrator.config.section import How, Pretrained, Section

ArchitectureName = Literal[
    "bert", "roberta", "albert", "camembert", "xlm-roberta", "flaubert", "modernbert", "distilbert", "electra",
    "gpt1", "gpt2", "gpt3", "llama", "reformer", "t5", "xlnet", "elmo",
]  # fmt: skip
Size = Literal[
    "tiny", "mini", "small", "base", "medium", "large", "xlarge", "xxlarge",
    "14m", "125m", "350m", "760m", "1.3b", "1.5b", "2.7b", "3b", "6.7b", "7b", "11b", "13b", "70b", "175b",
]  # fmt: skip


class ModelConfig(Section):
    pretrained: Annotated[Pretrained | None, How] = None
    """A model to start from or to evaluate: a Hugging Face name, a folder, an export, a run or a checkpoint.
    It brings its own architecture, size and tokenizer.
    """
    architecture: ArchitectureName = "bert"
    """The transformers model to train from scratch."""
    size: Size = "base"
    """Layers × width: `tiny` is 2 × 128, `mini` 4 × 256 and `small` 4 × 512. The others are published shapes."""
    dropout: Annotated[float | None, Field(ge=0, lt=1)] = None
    """The rate of every dropout layer. By default, the architecture's own."""
    config: dict[str, JsonValue] = {}
    """Keys for the transformers config, such as `num_hidden_layers`. They win over `size` and `dropout`."""

    def identity(self, prefix: str, *, without: Iterable[str] = ()) -> dict[str, Any]:
        return super().identity(prefix, without=[*without, *(("architecture", "size") if self.pretrained else ())])
