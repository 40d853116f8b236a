"""Task kinds that ask how likely a language model finds a text, or its last word."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field

from orchestrator.config.evaluate import Task
from orchestrator.errors import InputError
from orchestrator.evaluation import metrics
from orchestrator.evaluation.examples import (
    Example,
    Format,
    TaskRow,
    texts_of,
)
from orchestrator.evaluation.tasks.base import (
    Prediction,
    Setup,
    TaskModel,
)

if TYPE_CHECKING:
    import torch

    from orchestrator.evaluation.dataset import Dataset
    from orchestrator.evaluation.language_model import LanguageModel
    from orchestrator.evaluation.readers import File

_LARGEST_EXPONENT = 700


class ZeroShotModel(TaskModel):
    """A language model that is scored as it is."""

    def __init__(self, task: Task, language: LanguageModel, data: Dataset, seed: int) -> None:
        super().__init__(task, Setup(columns=list(data.format.text)))
        self.language, self.data, self.seed = language, data, seed

    @classmethod
    def open(cls, folder: str, task: Task, data: Dataset, seed: int, device: torch.device) -> Self:
        from orchestrator.evaluation.language_model import load_language_model

        return cls(task, load_language_model(folder, task.max_length, task.micro_batch_size, device), data, seed)

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """Never empty, since no tokens would be likelier than any."""
        unknown = [self.language.tokenizer.unk_token_id or 0]
        return [ids or unknown for ids in self.language.framer.pieces(texts)]

    def full_stop(self) -> list[int]:
        """What follows an answer for a masked model, which would take a last mask for the end of the sentence."""
        return self.pieces(["."])[0] if self.language.style == "masked" else []


class PerplexityModel(ZeroShotModel):
    task: Perplexity

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        queries = (
            query
            for number, example in enumerate(examples)
            for query in self.language.document(number, self.language.framer.pieces(example.texts)[0], self.task.stride)
        )
        return [
            {"surprise": -found.log_probability, "tokens": found.tokens, "guessed": found.guessed}
            for found in self.language.score(queries, len(examples), self.on_progress)
        ]


class LastWordModel(ZeroShotModel):
    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        contexts = self.pieces([example.texts[0] for example in examples])
        words, after = self.pieces([f" {example.label}" for example in examples]), self.full_stop()
        pairs = list(zip(contexts, words, strict=True))
        queries = (query for at, pair in enumerate(pairs) for query in self.language.continuation(at, *pair, after))
        found, room = self.language.score(queries, len(pairs), self.on_progress), self.language.framer.room()
        return [
            {"right": own.guessed == own.tokens, "surprise": -own.log_probability, "tokens": own.tokens}
            | ({"cut": True} if len(context + word + after) > room else {})
            for own, (context, word) in zip(found, pairs, strict=True)
        ]


class _LikelihoodTask(Task):
    other_metrics = ("bits_per_byte", "word_perplexity", "perplexity")
    has_label_column = False


class Perplexity(_LikelihoodTask):
    """For a masked model, the pseudo-perplexity of Salazar et al. 2020, which takes a forward pass for each token."""

    model_class = PerplexityModel
    per_token_metrics = ("accuracy", "perplexity")

    stride: Annotated[int, Field(ge=0)] = 128
    """The tokens that a window shares with the one before, up to half of it."""

    def example(self, record: TaskRow, layout: Format) -> Example:
        return Example([" ".join(texts_of(record, layout))])

    def container_of(self, file: File, is_table: bool) -> str:
        return "table" if is_table else "text"

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup) -> metrics.Metrics:
        texts = [example.texts[0] for example in examples]
        scores = _of_likelihood(texts, predictions, sum(len(metrics.spaced(text).split()) for text in texts))
        guessed, tokens = (sum(line[key] for line in predictions) for key in ("guessed", "tokens"))
        return scores | {"accuracy": guessed / tokens}

    def default_metrics(self, layout: Format, setup: Setup) -> tuple[str, ...]:
        return ()


class LastWord(_LikelihoodTask):
    """A text's last word, as in LAMBADA. It is right when each of its pieces is the model's first choice."""

    model_class = LastWordModel
    per_token_metrics = ("perplexity",)

    def example(self, record: TaskRow, layout: Format) -> Example:
        context, _, word = " ".join(texts_of(record, layout)).rstrip().rpartition(" ")
        if not context.strip():
            raise record.spot.fault("there is no text before the last word")
        return Example([context], word)

    def container_of(self, file: File, is_table: bool) -> str:
        return "table" if is_table else "lines"

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup) -> metrics.Metrics:
        scores = _of_likelihood([f" {example.label}" for example in examples], predictions, len(examples))
        return {"accuracy": sum(line["right"] for line in predictions) / len(predictions)} | scores


def _of_likelihood(texts: Sequence[str], predictions: Sequence[Prediction], words: int) -> metrics.Metrics:
    surprise, tokens = (sum(line[key] for line in predictions) for key in ("surprise", "tokens"))
    if not tokens or not words:
        raise InputError("the test set has no text")
    return {
        "perplexity": math.exp(min(surprise / tokens, _LARGEST_EXPONENT)),
        "word_perplexity": math.exp(min(surprise / words, _LARGEST_EXPONENT)),
        "bits_per_byte": surprise / math.log(2) / sum(len(text.encode()) for text in texts),
    }
