"""Tasks as T5 (Raffel et al. 2020) does them: a prefix and the text go in, and the answer is written out."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from orchestrator.config.evaluate import TaskConfig
from orchestrator.evaluation import metrics, models
from orchestrator.evaluation.data.dataset import Dataset
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.data.labels import labels_of
from orchestrator.evaluation.kinds.base import Prediction, contexts_of, positive_of, sides
from orchestrator.evaluation.kinds.supervised import IGNORED, Call, Lesson, Setup, Supervised, stored_setup
from orchestrator.evaluation.language_model import LanguageModel, Writer
from orchestrator.evaluation.models import Network

USUAL_METRICS = {
    "classification": ("accuracy",),
    "regression": ("pearson", "spearman"),
    "multiple_choice": ("accuracy",),
    "question_answering": ("f1",),
}
"""Of the kinds that can be put as text."""

_LONGEST_ANSWER = 64


class _Seq2Seq(Network):
    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.model(**self.inputs_of(batch), labels=batch["targets"].long(), use_cache=False).logits


class TextToText(Supervised):
    @property
    def usual_metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        return USUAL_METRICS[self.task.kind]

    @classmethod
    def open(cls, folder: str, task: TaskConfig, data: Dataset, seed: int, device: torch.device) -> Self:
        scored = (example for examples in data.tests.values() for example in examples)
        labels = (data.labels or labels_of(scored)) if task.kind == "classification" else []
        setup = Setup(task.max_length or 512, labels, positive_of(task, labels))
        setup.prefix, setup.columns = task.prefix, list(data.format.text)
        if not task.trains and (stored := stored_setup(models.load_config(folder), task)):
            setup.prefix, setup.max_length = task.prefix or stored["prefix"], task.max_length or stored["max_length"]
            setup.columns = stored["columns"] if len(stored["columns"]) == len(setup.columns) else setup.columns
        return cls.restore(folder, task, setup, device)

    @classmethod
    def restore(cls, folder: str, task: TaskConfig, setup: Setup, device: torch.device) -> Self:
        config = models.load_config(folder)
        tokenizer = models.load_tokenizer(folder, config)
        model = models.load_model(transformers.AutoModelForSeq2SeqLM, folder, config)
        return cls(task, setup, _Seq2Seq(model, cls.head), tokenizer, device)

    def text_of(self, example: Example) -> str:
        """As in `mnli premise: … hypothesis: …`, with the columns' own names."""
        named = [f"{name}: {text.strip()}" for name, text in zip(self.setup.columns, example.texts, strict=False)]
        options = [f"choice{number}: {option}" for number, option in enumerate(example.options, 1)]
        return " ".join([self.setup.prefix, *options, *named]).strip()

    def inputs(self, examples: Sequence[Example]) -> list[list[int]]:
        return self.framer.pieces([self.text_of(example) for example in examples])

    def calls(self, example: Example) -> list[Call]:
        return [Call(self.framer.frame(*self.inputs([example])), self.text_of(example))]

    def save(self, folder: str) -> None:
        self.network.model.generation_config = self._writer().settings()
        super().save(folder)

    def _writer(self) -> Writer:
        language = LanguageModel(self.network.model, self.tokenizer, self.framer.max_length, self.task.micro_batch_size)
        return Writer(language, max(map(len, self.framer.pieces(self.setup.labels)), default=_LONGEST_ANSWER) + 1)

    def spelling(self, example: Example) -> str:
        match self.task.kind:
            case "regression":
                return f"{round(example.label * 5) / 5:.1f}"
            case "multiple_choice":
                return example.options[example.label]
            case "question_answering":
                return (example.label or [""])[0]
        return example.label

    def lessons(self, examples: Sequence[Example]) -> list[Lesson]:
        answers = self.framer.pieces([self.spelling(example) for example in examples])
        targets = [[*answer[:_LONGEST_ANSWER], self.tokenizer.eos_token_id] for answer in answers]
        pairs = zip(self.inputs(examples), targets, strict=True)
        return [Lesson([self.framer.frame(ids)], target, len(target)) for ids, target in pairs]

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        targets = batch["targets"].flatten().long()
        return functional.cross_entropy(scores.flatten(0, 1), targets, ignore_index=IGNORED, reduction="sum")

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        self.network.eval()
        inputs, room = self.inputs(examples), self.framer.room()
        written = self._writer().write([ids[:room] for ids in inputs], self.on_progress)
        return [
            {"prediction": self._meaning(example, text.strip()), "written": text.strip()}
            | ({"cut": True} if len(ids) > room else {})
            for example, ids, text in zip(examples, inputs, written, strict=True)
        ]

    def _meaning(self, example: Example, text: str) -> Any:
        """None for what is no answer of the task's."""
        if self.task.kind == "question_answering":
            return text
        if self.task.kind == "regression":
            try:
                return float(text) if math.isfinite(float(text)) else None
            except ValueError:
                return None
        # As the tokenizer gives them back, since it may fold case or spaces.
        answers = self.framer.pieces(example.options or self.setup.labels)
        spelt = [self.tokenizer.decode(ids[:_LONGEST_ANSWER], skip_special_tokens=True).strip() for ids in answers]
        if text not in spelt:
            return None
        return spelt.index(text) if example.options else self.setup.labels[spelt.index(text)]

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> metrics.Metrics:
        right, given = sides(examples, predictions)
        match self.task.kind:
            case "regression":
                return metrics.of_numbers(right, [-1.0 if number is None else number for number in given])
            case "multiple_choice":
                return {"accuracy": metrics.accuracy(right, given)}
            case "question_answering":
                return metrics.of_answers(right, given, contexts_of(examples))
        # Any other output counts as a wrong label.
        wrong = [next((other for other in self.setup.labels if other != label), "") for label in right]
        given = [mistake if label is None else label for label, mistake in zip(given, wrong, strict=True)]
        return metrics.of_labels(right, given, self.setup.positive, self.task.negative)
