"""Zero-, one- and few-shot tasks, as GPT-2 and GPT-3 were given them. No weight changes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from orchestrator.data.sampling import mix
from orchestrator.evaluation import metrics
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.data.formats import FORMATS
from orchestrator.evaluation.kinds.base import Prediction, contexts_of, positive_of, sides
from orchestrator.evaluation.kinds.likelihood import Unsupervised
from orchestrator.evaluation.language_model import Writer

_NO_CONTEXT = "Answer:"
_SENTENCE_END = re.compile(r"""[.!?]["'”)]*(?=\s|$)|[。！？।॥؟۔።։။។]""")


class Prompt(Unsupervised):
    @property
    def usual_metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        if self.task.choices or self.data.format.options:
            return ("accuracy",)
        return ("bleu",) if any(split.references for split in self.task.tests.values()) else ("f1",)

    def prompt(self, example: Example, number: int) -> str:
        shots: dict[int, None] = {}
        for attempt in itertools.takewhile(lambda _: len(shots) < self.task.shots, itertools.count()):
            shots[int(mix(self.seed, number, attempt)[0]) % len(self.data.train)] = None
        solved = [_asked(shot) + _spaced(shot, self._answer(shot)) for shot in map(self.data.train.__getitem__, shots)]
        return self.task.separator.join([*solved, _asked(example)])

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        prompts = self.language.framer.pieces([self.prompt(one, number) for number, one in enumerate(examples)])
        return self._rank(examples, prompts) if self._options(examples[0]) else self._write(prompts)

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> metrics.Metrics:
        right, given = sides(examples, predictions)
        if self.task.choices:
            return metrics.of_labels(right, given, positive_of(self.task, list(self.task.choices)), self.task.negative)
        if examples[0].options:
            return {"accuracy": metrics.accuracy(right, given)}
        is_coqa, contexts = self.data.format.text == FORMATS["coqa"].text, contexts_of(examples)
        return metrics.of_answers(right, given, contexts, is_coqa) | metrics.of_texts(right, given, contexts)

    def _options(self, example: Example) -> list[str]:
        return list(self.task.choices.values()) or example.options

    def _answer(self, example: Example) -> str:
        if self.task.choices:
            return self.task.choices[example.label]
        return example.options[example.label] if example.options else example.label[0]

    def _rank(self, examples: Sequence[Example], prompts: list[list[int]]) -> list[Prediction]:
        options = [self.pieces([_spaced(one, option) for option in self._options(one)]) for one in examples]
        scores = self._weigh(prompts, options)
        if self.task.normalize == "unconditional":
            alone = self._weigh(self.pieces([_NO_CONTEXT]) * len(prompts), options)
            scores = [one - other for one, other in zip(scores, alone, strict=True)]
        waiting, predictions = iter(scores), []
        for prompt, own in zip(prompts, options, strict=True):
            found = [next(waiting) / (len(option) if self.task.normalize == "tokens" else 1) for option in own]
            best = found.index(max(found))
            line = {"prediction": list(self.task.choices)[best] if self.task.choices else best, "scores": found}
            is_cut = len(prompt) + max(map(len, own)) > self.language.framer.room()
            predictions.append(line | ({"cut": True} if is_cut else {}))
        return predictions

    def _weigh(self, prompts: list[list[int]], options: list[list[list[int]]]) -> list[float]:
        pairs = [(prompt, option) for prompt, own in zip(prompts, options, strict=True) for option in own]
        after = self.full_stop()
        queries = (query for at, pair in enumerate(pairs) for query in self.language.continuation(at, *pair, after))
        return [found.log_probability for found in self.language.weigh(queries, len(pairs), self.on_progress)]

    def _write(self, prompts: list[list[int]]) -> list[Prediction]:
        task = self.task
        writer = Writer(self.language, task.max_new_tokens, task.stop, task.top_k, self.seed)
        return [
            {"prediction": first_sentences(text, task.sentences)} | ({"cut": True} if len(prompt) > writer.room else {})
            for prompt, text in zip(prompts, writer.write(prompts, self.on_progress), strict=True)
        ]


def _asked(example: Example) -> str:
    """A space at the end belongs to the answer's first piece."""
    return example.texts[0].rstrip(" ")


def _spaced(example: Example, answer: str) -> str:
    return answer.strip() if _asked(example).endswith("\n") else f" {answer.strip()}"


def first_sentences(text: str, count: int | None) -> str:
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    return (text[: ends[count - 1]] if count and count <= len(ends) else text).strip()
