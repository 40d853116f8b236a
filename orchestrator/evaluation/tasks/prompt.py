"""Zero-, one- and few-shot tasks, as GPT-2 and GPT-3 were given them. No weight changes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from orchestrator.config.evaluate import Names, spelt
from orchestrator.config.training import Count
from orchestrator.errors import InputError
from orchestrator.evaluation import metrics
from orchestrator.evaluation.examples import (
    Example,
    Format,
    TaskRow,
    answers_of,
    choice_example,
    label_of,
    name_of,
    text_of,
    texts_of,
)
from orchestrator.evaluation.tasks.base import (
    LabelTask,
    Prediction,
    Setup,
    TaskWithTrain,
    contexts_of,
    sides,
)
from orchestrator.evaluation.tasks.likelihood import ZeroShotModel

if TYPE_CHECKING:
    from orchestrator.evaluation.dataset import Dataset
    from orchestrator.evaluation.readers import File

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
        prompts = self.language.framer.pieces([self.prompt(one, number) for number, one in enumerate(examples)])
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
            line = {"prediction": list(self.task.choices)[best] if self.task.choices else best, "scores": found}
            is_cut = len(prompt) + max(map(len, own)) > self.language.framer.room()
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

    def container_of(self, file: File, is_table: bool) -> str:
        return "story" if not is_table and file.is_story else "table"

    def own_columns(self, layout: Format) -> dict[str, Any]:
        options = tuple(self.options) or (() if self.choices else layout.options)
        return super().own_columns(layout) | {"options": options, "template": self.template or layout.template}

    def example(self, record: TaskRow, layout: Format) -> Example:
        def fill(match: re.Match[str]) -> str:
            return text_of(record[match[1]], record, match[1]) if match[1] else match[0][0]

        prompt = _PLACEHOLDER.sub(fill, layout.template) if layout.template else " ".join(texts_of(record, layout))
        if self.choices:
            return Example([prompt], name_of(label_of(record, layout), record))
        if layout.options:
            return choice_example(record, layout, [prompt])
        return Example([prompt], [text.strip() for text, _ in answers_of(record, layout)] or [""])

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup) -> metrics.Metrics:
        right, given = sides(examples, predictions)
        if self.choices:
            return metrics.of_labels(right, given, self.positive_label(self.stated_labels), self.negative)
        if examples[0].options:
            return {"accuracy": metrics.accuracy(right, given)}
        is_coqa, contexts = setup.columns == ["story"], contexts_of(examples)
        return metrics.of_answers(right, given, contexts, is_coqa) | metrics.of_texts(right, given, contexts)

    def default_metrics(self, layout: Format, setup: Setup) -> tuple[str, ...]:
        if self.choices or layout.options:
            return ("accuracy",)
        return ("bleu",) if any(split.references for split in self.tests.values()) else ("f1",)


def _asked(example: Example) -> str:
    """A space at the end belongs to the answer's first piece."""
    return example.texts[0].rstrip(" ")


def _spaced(example: Example, answer: str) -> str:
    return answer.strip() if _asked(example).endswith("\n") else f" {answer.strip()}"


def first_sentences(text: str, count: int | None) -> str:
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    return (text[: ends[count - 1]] if count and count <= len(ends) else text).strip()
