"""Task kinds that change no weight: perplexity, the last word, and zero- or few-shot prompts as in GPT-2 and GPT-3."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field

from orchestrator.config.evaluate import Names, Task, spelt
from orchestrator.config.training import Count
from orchestrator.errors import InputError, require_extra
from orchestrator.evaluation import bootstrap, metrics
from orchestrator.evaluation.examples import (
    Decision,
    Example,
    TaskFormat,
    TaskRow,
    answers_of,
    choice_example,
    label_of,
    name_of,
    options_of,
    text_of,
    texts_of,
)
from orchestrator.evaluation.metrics import Metrics
from orchestrator.evaluation.tasks.base import (
    LabelTask,
    Prediction,
    Setup,
    TaskModel,
    TaskWithTrain,
    choice_decisions,
    contexts_of,
    gold_and_predicted,
    of_accuracy,
    probabilities,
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
        return [ids or unknown for ids in self.language.builder.pieces(texts)]

    def full_stop(self) -> list[int]:
        """What follows an answer for a masked model, which would take a last mask for the end of the sentence."""
        return self.pieces(["."])[0] if self.language.style == "masked" else []


class PerplexityModel(ZeroShotModel):
    task: Perplexity

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        queries = (
            query
            for number, example in enumerate(examples)
            for query in self.language.document(
                number, self.language.builder.pieces(example.texts)[0], self.task.stride
            )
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
        found, room = self.language.score(queries, len(pairs), self.on_progress), self.language.builder.room()
        return [
            {"right": own.guessed == own.tokens, "surprise": -own.log_probability, "tokens": own.tokens}
            | ({"cut": True} if len(context + word + after) > room else {})
            for own, (context, word) in zip(found, pairs, strict=True)
        ]


class _LikelihoodTask(Task):
    other_metrics = ("bits_per_byte", "word_perplexity", "perplexity")
    has_label_column = False

    def output(self, example: Example, prediction: Prediction, setup: Setup) -> Prediction:
        per_token = prediction["surprise"] / max(prediction["tokens"], 1)
        return prediction | {"perplexity": math.exp(min(per_token, _LARGEST_EXPONENT))}


class Perplexity(_LikelihoodTask):
    """For a masked model, the pseudo-perplexity of Salazar et al. 2020, which takes a forward pass for each token."""

    model_class = PerplexityModel
    per_token_metrics = ("accuracy", "perplexity")

    stride: Annotated[int, Field(ge=0)] = 128
    """The tokens that a window shares with the one before, up to half of it."""

    def example(self, record: TaskRow, layout: TaskFormat) -> Example:
        return Example([" ".join(texts_of(record, layout))])

    def container_of(self, file: File, is_table: bool) -> str:
        return "table" if is_table else "text"

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup) -> Metrics:
        texts = [example.texts[0] for example in examples]
        scores = _of_likelihood(texts, predictions, sum(len(metrics.spaced(text).split()) for text in texts))
        guessed, tokens = (sum(line[key] for line in predictions) for key in ("guessed", "tokens"))
        return scores | {"accuracy": guessed / tokens}

    def default_metrics(self, layout: TaskFormat, setup: Setup) -> tuple[str, ...]:
        return ()


class LastWord(_LikelihoodTask):
    """A text's last word, as in LAMBADA. It is right when each of its pieces is the model's first choice."""

    model_class = LastWordModel
    per_token_metrics = ("perplexity",)

    def example(self, record: TaskRow, layout: TaskFormat) -> Example:
        context, _, word = " ".join(texts_of(record, layout)).rstrip().rpartition(" ")
        if not context.strip():
            raise record.location.error("there is no text before the last word")
        return Example([context], word)

    def container_of(self, file: File, is_table: bool) -> str:
        return "table" if is_table else "lines"

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup) -> Metrics:
        scores = _of_likelihood([f" {example.label}" for example in examples], predictions, len(examples))
        return {"accuracy": sum(line["right"] for line in predictions) / len(predictions)} | scores

    def resamplers(
        self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup
    ) -> list[bootstrap.Resampler]:
        return [bootstrap.means({"accuracy": [line["right"] for line in predictions]})]


def _of_likelihood(texts: Sequence[str], predictions: Sequence[Prediction], words: int) -> Metrics:
    surprise, tokens = (sum(line[key] for line in predictions) for key in ("surprise", "tokens"))
    if not tokens or not words:
        raise InputError("the test set has no text")
    return {
        "perplexity": math.exp(min(surprise / tokens, _LARGEST_EXPONENT)),
        "word_perplexity": math.exp(min(surprise / words, _LARGEST_EXPONENT)),
        "bits_per_byte": surprise / math.log(2) / sum(len(text.encode()) for text in texts),
    }


_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_NO_CONTEXT = "Answer:"
_SENTENCE_END = re.compile(r"""[.!?]["'”)]*(?=\s|$)|[。！？।॥؟۔።։။។]""")


class PromptModel(ZeroShotModel):
    task: Prompt

    def prompt(self, example: Example, number: int) -> str:
        from orchestrator.data.sampling import mix

        shots: dict[int, None] = {}
        for attempt in itertools.takewhile(lambda _: len(shots) < self.task.shots, itertools.count()):
            shots[int(mix(self.seed, number, attempt)[0]) % len(self.data.train)] = None
        solved = [_asked(shot) + _spaced(shot, self._answer(shot)) for shot in map(self.data.train.__getitem__, shots)]
        return self.task.separator.join([*solved, _asked(example)])

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        prompts = self.language.builder.pieces([self.prompt(one, number) for number, one in enumerate(examples)])
        return self._rank(examples, prompts) if self._options(examples[0]) else self._generate(prompts)

    def _options(self, example: Example) -> list[str]:
        return list(self.task.choices.values()) or example.options

    def _answer(self, example: Example) -> str:
        if self.task.choices:
            return self.task.choices[example.label]
        return example.options[example.label] if example.options else example.label[0]

    def _rank(self, examples: Sequence[Example], prompts: list[list[int]]) -> list[Prediction]:
        options = [self.pieces([_spaced(one, option) for option in self._options(one)]) for one in examples]
        scores = self._log_probabilities(prompts, options)
        if self.task.normalize == "unconditional":
            alone = self._log_probabilities(self.pieces([_NO_CONTEXT]) * len(prompts), options)
            scores = [one - other for one, other in zip(scores, alone, strict=True)]
        waiting, predictions = iter(scores), []
        for prompt, own in zip(prompts, options, strict=True):
            found = [next(waiting) / (len(option) if self.task.normalize == "tokens" else 1) for option in own]
            best = found.index(max(found))
            answer = list(self.task.choices)[best] if self.task.choices else best
            line = {"prediction": answer, "probability": max(probabilities(np.array(found))), "scores": found}
            is_cut = len(prompt) + max(map(len, own)) > self.language.builder.room()
            predictions.append(line | ({"cut": True} if is_cut else {}))
        return predictions

    def _log_probabilities(self, prompts: list[list[int]], options: list[list[list[int]]]) -> list[float]:
        pairs = [(prompt, option) for prompt, own in zip(prompts, options, strict=True) for option in own]
        after = self.full_stop()
        queries = (query for at, pair in enumerate(pairs) for query in self.language.continuation(at, *pair, after))
        return [found.log_probability for found in self.language.score(queries, len(pairs), self.on_progress)]

    def _generate(self, prompts: list[list[int]]) -> list[Prediction]:
        from orchestrator.evaluation.language_model import Generator

        task = self.task
        generator = Generator(self.language, task.max_new_tokens, task.stop, task.top_k, self.seed)
        return [
            {"prediction": first_sentences(text, task.sentences)}
            | ({"cut": True} if len(prompt) > generator.room else {})
            for prompt, text in zip(prompts, generator.generate(prompts, self.on_progress), strict=True)
        ]


class Prompt(LabelTask, TaskWithTrain):
    """The model ranks the options after a prompt, or generates the answer."""

    model_class = PromptModel
    rates = (*metrics.OF_LABELS, "exact_match", "rouge1", "rouge2", "rougeL", "bleu")

    options: Names = []
    """The columns with the options, or one column with a list of them."""
    template: str | None = None
    """The text before the answer, with `{column}` for a row's values. By default, the format's."""
    choices: Annotated[dict[str, str], BeforeValidator(spelt)] = {}
    """The words that stand for each label. With neither this nor `options`, the answer is generated."""
    shots: Annotated[int, Field(ge=0)] = 0
    """Solved examples to put first, drawn from `train` afresh for each test example."""
    separator: str = "\n\n"
    """What follows each solved example."""
    normalize: Literal["none", "tokens", "unconditional"] = "tokens"
    """An option's likelihood is taken whole, per token, or over that after `Answer:` alone."""
    max_new_tokens: Count = 100
    """The most tokens to generate."""
    stop: Names = ["\n"]
    """Generated text ends before the first of these."""
    top_k: Count = 1
    """Samples among this many tokens. GPT-2 used 2 for summaries."""
    sentences: Count | None = None
    """Keeps this many generated sentences. GPT-2 kept 3 of a summary and 1 of a translation."""

    @property
    def is_random(self) -> bool:
        return self.shots > 0 or self.top_k > 1

    @property
    def has_named_labels(self) -> bool:
        return bool(self.choices)

    @property
    def stated_labels(self) -> list[str]:
        return list(self.choices)

    def conflicts(self) -> Iterator[tuple[str, str]]:
        yield from super().conflicts()
        if self.shots and not self.train:
            yield "shots", "needs `train`, to draw them from"
        if self.choices and self.options:
            yield "choices", "cannot be set together with `options`"

    def check_dataset(self, data: Dataset, key: str) -> None:
        super().check_dataset(data, key)
        if self.shots > len(data.train):
            raise InputError(f"is more than the {len(data.train)} examples of `train`", f"{key}.shots")
        if not self.choices and not all(examples[0].options for examples in data.tests.values()):
            require_extra("generation", "sacrebleu", key)

    def container_of(self, file: File, is_table: bool) -> str:
        return "story" if not is_table and file.is_story else "table"

    def own_columns(self, layout: TaskFormat) -> dict[str, Any]:
        options = tuple(self.options) or (() if self.choices else layout.options)
        return super().own_columns(layout) | {"options": options, "template": self.template or layout.template}

    def input_columns(self, layout: TaskFormat) -> tuple[str, ...]:
        named = filter(None, _PLACEHOLDER.findall(layout.template)) if layout.template else layout.text
        return tuple(dict.fromkeys([*named, *layout.options]))

    def unlabelled(self, record: TaskRow, layout: TaskFormat) -> Example:
        def fill(match: re.Match[str]) -> str:
            return text_of(record[match[1]], record, match[1]) if match[1] else match[0][0]

        prompt = _PLACEHOLDER.sub(fill, layout.template) if layout.template else " ".join(texts_of(record, layout))
        return Example([prompt], options=options_of(record, layout) if layout.options else [])

    def example(self, record: TaskRow, layout: TaskFormat) -> Example:
        (prompt,) = self.unlabelled(record, layout).texts
        if self.choices:
            return Example([prompt], name_of(label_of(record, layout), record))
        if layout.options:
            return choice_example(record, layout, [prompt])
        return Example([prompt], [text.strip() for text, _ in answers_of(record, layout)] or [""])

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup) -> Metrics:
        gold, predicted = gold_and_predicted(examples, predictions)
        if self.choices:
            return metrics.of_labels(gold, predicted, self.positive_label(self.stated_labels), self.negative)
        if examples[0].options:
            return {"accuracy": metrics.accuracy(gold, predicted)}
        is_coqa, contexts = _is_coqa(setup), contexts_of(examples)
        return metrics.of_answers(gold, predicted, contexts, is_coqa) | metrics.of_texts(gold, predicted, contexts)

    def decisions(self, example: Example, prediction: Prediction, setup: Setup) -> list[Decision]:
        if self.choices:
            return super().decisions(example, prediction, setup)
        return choice_decisions(example, prediction) if example.options else []

    def resamplers(
        self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup
    ) -> list[bootstrap.Resampler]:
        if self.choices:
            return super().resamplers(examples, predictions, Setup(positive=self.positive_label(self.stated_labels)))
        if examples[0].options:
            return [of_accuracy(list(map(choice_decisions, examples, predictions)))]
        gold, predicted = gold_and_predicted(examples, predictions)
        return [bootstrap.means(metrics.of_each_answer(gold, predicted, contexts_of(examples), _is_coqa(setup)))]

    def default_metrics(self, layout: TaskFormat, setup: Setup) -> tuple[str, ...]:
        if self.choices or layout.options:
            return ("accuracy",)
        return ("bleu",) if any(split.references for split in self.tests.values()) else ("f1",)


def _is_coqa(setup: Setup) -> bool:
    return setup.columns == ["story"]


def _asked(example: Example) -> str:
    """A space at the end belongs to the answer's first piece."""
    return example.texts[0].rstrip(" ")


def _spaced(example: Example, answer: str) -> str:
    return answer.strip() if _asked(example).endswith("\n") else f" {answer.strip()}"


def first_sentences(text: str, count: int | None) -> str:
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    return (text[: ends[count - 1]] if count and count <= len(ends) else text).strip()
