"""The `model` section, and the base of the `objective` section."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, JsonValue

from orchestrator import registry
from orchestrator.config.section import Component, How, Pretrained, Section, name_in

if TYPE_CHECKING:
    from orchestrator.models.architectures import Architecture

Size = Literal[
    "tiny", "mini", "small", "base", "medium", "large", "xlarge", "xxlarge",
    "14m", "125m", "350m", "760m", "1.3b", "1.5b", "2.7b", "3b", "6.7b", "7b", "11b", "13b", "70b", "175b",
]  # fmt: skip


class ModelConfig(Section):
    pretrained: Annotated[Pretrained | None, How] = None
    """A model to start from or to evaluate: a Hugging Face name, a folder, an export, a run or a checkpoint.
    It brings its own architecture and size, and its tokenizer unless there is a `tokenizer` section.
    """
    new_vocabulary: Annotated[bool, How] = False  # The tokenizer's own step tells the two results apart.
    """Moves the pretrained model to the run's tokenizer. Unless it is given, it is true where `tokenizer` settings are
    written beside or after `model.pretrained`, and false where they are only inherited.
    """
    architecture: Annotated[str, name_in("architecture")] = "bert"
    """What to train from scratch: one of ours, or any `model_type` of transformers with a masked or causal head."""
    size: Size = "base"
    """Layers × width: `tiny` is 2 × 128, `mini` 4 × 256 and `small` 4 × 512. The others are published shapes."""
    dropout: Annotated[float | None, Field(ge=0, lt=1)] = None
    """The rate of every dropout layer. By default, the architecture's own."""
    output_bias: Literal["zero", "frequencies"] = "zero"
    """From scratch: `frequencies` starts the output layer's bias at the logarithms of the corpus's token shares."""
    config: dict[str, JsonValue] = {}
    """Keys for the transformers config, such as `num_hidden_layers`. They win over `size` and `dropout`."""

    @property
    def chosen_architecture(self) -> Architecture:
        return registry.find("architecture", self.architecture)(kind=self.architecture)

    def identity(self, prefix: str, *, without: Iterable[str] = ()) -> dict[str, Any]:
        if self.pretrained:
            return super().identity(prefix, without=[*without, "architecture", "size"])
        return super().identity(prefix, without=without) | self.chosen_architecture.identity(prefix, without=["kind"])


class NeverIgnored:
    """Marks an objective's setting that the others refuse even when it is only inherited."""


class ObjectiveConfig(Component):
    """`objectives.base.Objective` has the rest of the interface."""

    group = "objective"
    also_chosen_by = ("model.architecture",)

    kind: str | None = None
    """What the model learns. By default, the objective that the architecture is made for."""

    def identity(self, prefix: str, *, without: Iterable[str] = ()) -> dict[str, Any]:
        # While the kind is open, the settings of other kinds may yet count.
        undecided = self.ignored_settings() if self.kind is None else {}
        others = {f"{prefix}.{key}".lstrip("."): self._ignored[key] for key in undecided}
        return super().identity(prefix, without=without) | others
