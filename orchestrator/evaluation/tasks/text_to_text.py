"""Tasks as T5 (Raffel et al. 2020) does them: a prefix and the text go in, and the answer is written out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from orchestrator.errors import InputError
from orchestrator.evaluation.examples import Example, labels_of
from orchestrator.evaluation.tasks.base import (
    Call,
    Features,
    Prediction,
    Setup,
    SupervisedModel,
    SupervisedTask,
    TaskModel,
    stored_setup,
)

if TYPE_CHECKING:
    import torch

    from orchestrator.evaluation.dataset import Dataset
    from orchestrator.evaluation.language_model import Generator

_LONGEST_ANSWER = 64


class TextToTextTask(SupervisedTask):
    """A task whose answers an encoder-decoder can generate."""

    prefix: str = ""
    """For an encoder-decoder, the words before each input, such as `sst2`."""

    def to_text(self, example: Example) -> str:
        """The label as the target text."""
        return example.label

    def from_text(self, text: str) -> Any:
        """The answer in generated text, or None. Options and named labels are matched without it."""
        return text

    def model_class_for(self, folder: str) -> type[TaskModel]:
        """An encoder-decoder that has a head, or is frozen, is used like an encoder."""
        from orchestrator.evaluation.models import load_config

        config = load_config(folder)
        generates = any("ConditionalGeneration" in name for name in config.architectures or ())
        return TextToTextModel if config.is_encoder_decoder and generates and not self.frozen else self.model_class


class TextToTextModel(SupervisedModel):
    task: TextToTextTask

    @classmethod
    def open(cls, folder: str, task: Any, data: Dataset, seed: int, device: torch.device) -> Self:
        from orchestrator.evaluation import models

        scored = [example for examples in data.tests.values() for example in examples]
        if task.has_named_labels and isinstance(scored[0].label, list):
            raise InputError("an encoder-decoder writes one label for an example. For lists, set `frozen: true`")
        labels = (data.labels or labels_of(scored)) if task.has_named_labels else []
        setup = Setup(task.max_length or 512, labels, task.positive_label(labels))
        setup.prefix, setup.columns = task.prefix, list(data.format.text)
        if not task.trains and (stored := stored_setup(models.load_config(folder), task)):
            setup.prefix, setup.max_length = task.prefix or stored["prefix"], task.max_length or stored["max_length"]
            setup.columns = stored["columns"] if len(stored["columns"]) == len(setup.columns) else setup.columns
        return cls.restore(folder, task, setup, device)

    @classmethod
    def restore(cls, folder: str, task: Any, setup: Setup, device: torch.device) -> Self:
        from orchestrator.evaluation import models

        config = models.load_config(folder)
        tokenizer = models.load_tokenizer(folder, config)
        return cls(task, setup, models.seq2seq_network(folder, config), tokenizer, device)

    def input_text(self, example: Example) -> str:
        """As in `mnli premise: … hypothesis: …`, with the columns' own names."""
        named = [f"{name}: {text.strip()}" for name, text in zip(self.setup.columns, example.texts, strict=False)]
        options = [f"choice{number}: {option}" for number, option in enumerate(example.options, 1)]
        return " ".join([self.setup.prefix, *options, *named]).strip()

    def inputs(self, examples: Sequence[Example]) -> list[list[int]]:
        return self.builder.pieces([self.input_text(example) for example in examples])

    def calls(self, example: Example) -> list[Call]:
        return [Call(self.builder.frame(*self.inputs([example])), self.input_text(example))]

    def save(self, folder: str) -> None:
        self.network.model.generation_config = self._generator().settings()
        super().save(folder)

    def _generator(self) -> Generator:
        from orchestrator.evaluation.language_model import Generator, LanguageModel

        language = LanguageModel(
            self.network.model, self.tokenizer, self.builder.max_length, self.task.micro_batch_size
        )
        return Generator(language, max(map(len, self.builder.pieces(self.setup.labels)), default=_LONGEST_ANSWER) + 1)

    def features(self, examples: Sequence[Example]) -> list[Features]:
        answers = self.builder.pieces([self.task.to_text(example) for example in examples])
        targets = [[*answer[:_LONGEST_ANSWER], self.tokenizer.eos_token_id] for answer in answers]
        pairs = zip(self.inputs(examples), targets, strict=True)
        return [Features([self.builder.frame(ids)], target, len(target)) for ids, target in pairs]

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        self.network.eval()
        inputs, room = self.inputs(examples), self.builder.room()
        written = self._generator().generate([ids[:room] for ids in inputs], self.on_progress)
        return [
            {"prediction": self._parse(example, text.strip()), "written": text.strip()}
            | ({"cut": True} if len(ids) > room else {})
            for example, ids, text in zip(examples, inputs, written, strict=True)
        ]

    def _parse(self, example: Example, text: str) -> Any:
        """None for what is no answer of the task's."""
        if not (example.options or self.setup.labels):
            return self.task.from_text(text)
        # As the tokenizer gives them back, since it may fold case or spaces.
        answers = self.builder.pieces(example.options or self.setup.labels)
        spelt = [self.tokenizer.decode(ids[:_LONGEST_ANSWER], skip_special_tokens=True).strip() for ids in answers]
        if text not in spelt:
            return None
        return spelt.index(text) if example.options else self.setup.labels[spelt.index(text)]
