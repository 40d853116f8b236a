"""Kinds that ask how likely a language model finds a text, or its last word."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

import torch

from orchestrator.config.evaluate import TaskConfig
from orchestrator.errors import InputError
from orchestrator.evaluation.data.dataset import Dataset
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.kinds.base import Kind, Prediction
from orchestrator.evaluation.language_model import LanguageModel, load_language_model
from orchestrator.evaluation.metrics import Metrics, spaced

_LARGEST_EXPONENT = 700


class Unsupervised(Kind):
    def __init__(self, task: TaskConfig, language: LanguageModel, data: Dataset, seed: int) -> None:
        super().__init__(task)
        self.language, self.data, self.seed = language, data, seed

    @classmethod
    def open(cls, folder: str, task: TaskConfig, data: Dataset, seed: int, device: torch.device) -> Self:
        return cls(task, load_language_model(folder, task.max_length, task.micro_batch_size, device), data, seed)

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """Never empty, since no tokens would be likelier than any."""
        unknown = [self.language.tokenizer.unk_token_id or 0]
        return [ids or unknown for ids in self.language.framer.pieces(texts)]

    def full_stop(self) -> list[int]:
        """What follows an answer for a masked model, which would take a last mask for the end of the sentence."""
        return self.pieces(["."])[0] if self.language.style == "masked" else []


def _of_likelihood(texts: Sequence[str], predictions: Sequence[Prediction], words: int) -> Metrics:
    surprise, tokens = (sum(line[key] for line in predictions) for key in ("surprise", "tokens"))
    if not tokens or not words:
        raise InputError("the test set has no text")
    return {
        "perplexity": math.exp(min(surprise / tokens, _LARGEST_EXPONENT)),
        "word_perplexity": math.exp(min(surprise / words, _LARGEST_EXPONENT)),
        "bits_per_byte": surprise / math.log(2) / sum(len(text.encode()) for text in texts),
    }


class Perplexity(Unsupervised):
    """For a masked model it is the pseudo-perplexity of Salazar et al. 2020, at the cost of a pass for each token."""

    usual_metrics = ()

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        queries = (
            query
            for number, example in enumerate(examples)
            for query in self.language.document(number, self.language.framer.pieces(example.texts)[0], self.task.stride)
        )
        return [
            {"surprise": -found.log_probability, "tokens": found.tokens, "guessed": found.guessed}
            for found in self.language.weigh(queries, len(examples), self.on_progress)
        ]

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Metrics:
        texts = [example.texts[0] for example in examples]
        scores = _of_likelihood(texts, predictions, sum(len(spaced(text).split()) for text in texts))
        guessed, tokens = (sum(line[key] for line in predictions) for key in ("guessed", "tokens"))
        return scores | {"accuracy": guessed / tokens}


class LastWord(Unsupervised):
    """The word is right when each of its pieces is the model's first choice."""

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        contexts = self.pieces([example.texts[0] for example in examples])
        words, after = self.pieces([f" {example.label}" for example in examples]), self.full_stop()
        pairs = list(zip(contexts, words, strict=True))
        queries = (query for at, pair in enumerate(pairs) for query in self.language.continuation(at, *pair, after))
        found, room = self.language.weigh(queries, len(pairs), self.on_progress), self.language.framer.room()
        return [
            {"right": own.guessed == own.tokens, "surprise": -own.log_probability, "tokens": own.tokens}
            | ({"cut": True} if len(context + word + after) > room else {})
            for own, (context, word) in zip(found, pairs, strict=True)
        ]

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Metrics:
        scores = _of_likelihood([f" {example.label}" for example in examples], predictions, len(examples))
        return {"accuracy": sum(line["right"] for line in predictions) / len(predictions)} | scores
