"""Models that give each text a vector, and the task that scores pairs of texts by the cosine of theirs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from orchestrator.errors import InputError
from orchestrator.evaluation.encoding import Row
from orchestrator.evaluation.examples import Example, TaskFormat, TaskRow, texts_of
from orchestrator.evaluation.pooling import Mode, Pooling, read_pooling, write_pooling
from orchestrator.evaluation.tasks.base import Call, Features, Prediction, Setup, SupervisedModel, SupervisedTask
from orchestrator.evaluation.tasks.classification import NumberLabels

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from orchestrator.evaluation.dataset import Dataset
    from orchestrator.models.architectures import Architecture

_TEXTS_AT_ONCE = 8192


class EmbeddingModel(SupervisedModel):
    task: EmbeddingTask
    usual_length = 256

    @classmethod
    def open(cls, folder: str, task: Any, data: Dataset, seed: int, device: torch.device) -> Self:
        own = replace(read_pooling(folder, task.pooling), **task.prompts)
        if task.trains:  # Training is by cosine, and of the whole vector.
            own = replace(own, unit_length=True, dimension=None)
        length = task.max_length or own.max_length or (cls.usual_length if task.trains else cls.usual_length_untrained)
        return cls.restore(folder, task, Setup(length, pooling=asdict(own)), device)

    @classmethod
    def restore(cls, folder: str, task: SupervisedTask, setup: Setup, device: torch.device) -> Self:
        from orchestrator.evaluation import models

        config = models.load_config(folder)
        tokenizer = models.load_tokenizer(folder, config)
        return cls(task, setup, models.pooled_network(folder, config, setup.pooling["mode"]), tokenizer, device)

    @property
    def pooling(self) -> Pooling:
        return Pooling(**self.setup.pooling)

    def save(self, folder: str) -> None:
        super().save(folder)
        write_pooling(folder, replace(self.pooling, max_length=self.setup.max_length), self.config.hidden_size)

    def calls(self, example: Example) -> list[Call]:
        text = example.texts[0]
        return [Call(self.rows([text])[0], text.lower() if self.pooling.lowercase else text)] * bool(text.strip())

    def rows(self, texts: Sequence[str], prompt: str = "") -> list[Row]:
        spelt = [prompt + text for text in texts]
        pieces = self.builder.pieces([text.lower() for text in spelt] if self.pooling.lowercase else spelt)
        # Where the tokenizer adds nothing, an empty text would have no state to pool.
        filler = [self.config.pad_token_id] * (self.builder.room() == self.builder.max_length)
        return [self.builder.frame(ids or filler) for ids in pieces]

    def embed(self, texts: Sequence[str], prompt: str = "") -> tuple[np.ndarray, list[bool]]:
        """The vectors, and which texts were cut to fit."""
        blocks, are_cut = [], list[bool]()
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            rows = self.rows(texts[start : start + _TEXTS_AT_ONCE], prompt)
            blocks.append(self.shortened(np.stack(self.score_rows(rows)), self.pooling.dimension))
            are_cut += [row.is_cut for row in rows]
        return np.concatenate(blocks), are_cut

    def shortened(self, vectors: np.ndarray, size: int | None) -> np.ndarray:
        if size and size > vectors.shape[-1]:
            raise InputError(
                f"the model's vectors have {vectors.shape[-1]} dimensions, so they cannot be cut to {size}"
            )
        return unit(vectors[..., :size]) if self.pooling.unit_length else vectors[..., :size]

    def embed_whole(self, texts: Sequence[str], prompt: str) -> Iterator[Prediction]:
        """A long text has a vector for each of its `passages`, and their mean as its own."""
        room = self.builder.room() - len(self.builder.pieces([prompt])[0])
        rows = self.rows(texts, prompt)
        spans = [self.builder.passages(text, room) if row.is_cut else [] for text, row in zip(texts, rows, strict=True)]
        groups = [
            self.rows([text[start:end] for start, end in own], prompt) if own else [row]
            for text, row, own in zip(texts, rows, spans, strict=True)
        ]
        for own, group, scores in zip(spans, groups, self.score_groups(groups), strict=True):
            vectors = self.shortened(np.stack(scores), self.pooling.dimension)
            mean = np.average(vectors, 0, np.array([len(row.ids) for row in group], np.float32))
            passages = [{"start": at[0], "end": at[1], "embedding": one} for at, one in zip(own, vectors, strict=False)]
            yield {"embedding": self.shortened(mean, None), "passages": passages}


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


class EmbeddingTask(SupervisedTask):
    """A task that pools the model's states, and so needs no head."""

    reads_pooling = True
    frozen: ClassVar[bool] = False  # type: ignore[misc]
    language_model_weight: ClassVar[float] = 0  # type: ignore[misc]

    pooling: Mode | None = None
    """How the tokens' states become a vector. By default the model's own way, if it has one, or else `mean`."""

    @property
    def prompts(self) -> dict[str, str]:
        """Those that take the place of the model's own."""
        given = {name: getattr(self, name, None) for name in ("prompt", "query_prompt", "document_prompt")}
        return {name: prompt for name, prompt in given.items() if prompt is not None}

    def conflicts_with(self, architecture: Architecture) -> Iterator[tuple[str, str]]:
        if self.trains and architecture.only_frozen:
            yield "kind", f"trains the whole model, and {architecture.only_frozen}"


class SimilarityModel(EmbeddingModel):
    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        place = {text: at for at, text in enumerate({text: None for one in examples for text in one.texts})}
        vectors, are_cut = self.embed(list(place), self.pooling.prompt)
        return [
            {"prediction": _cosine(vectors[first], vectors[second])}
            | ({"cut": True} if are_cut[first] or are_cut[second] else {})
            for first, second in (map(place.__getitem__, one.texts) for one in examples)
        ]

    def predict_whole(self, examples: Sequence[Example]) -> list[Prediction]:
        found = list(self.embed_whole([text for one in examples for text in one.texts], self.pooling.prompt))
        pairs = zip(found[::2], found[1::2], strict=True)
        return [{"prediction": _cosine(one["embedding"], other["embedding"])} for one, other in pairs]

    def features(self, examples: Sequence[Example]) -> list[Features]:
        """The lowest label stands for a cosine of 0, and the highest for 1."""
        low, high = (extreme(one.label for one in examples) for extreme in (min, max))
        return [
            Features(self.rows(one.texts, self.pooling.prompt), [(one.label - low) / (high - low or 1)])
            for one in examples
        ]

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        from torch.nn import functional

        return (functional.cosine_similarity(scores[::2], scores[1::2]) - batch["targets"][:, 0]).square().sum()


def _cosine(one: np.ndarray, other: np.ndarray) -> float:
    return float(unit(one) @ unit(other))


class Similarity(NumberLabels, EmbeddingTask):
    """The cosine of two texts' vectors, against a number. With `train`, it is fitted as in Sentence-BERT."""

    model_class = SimilarityModel

    prompt: str | None = None
    """What goes before each text. By default, the model's own."""

    def example(self, record: TaskRow, layout: TaskFormat) -> Example:
        texts_of(record, layout, 2)
        return super().example(record, layout)

    def default_metrics(self, layout: TaskFormat, setup: Setup) -> tuple[str, ...]:
        return ("spearman",)

    def typed_example(self, texts: list[str]) -> Example:
        self.expect(len(texts) == 2, "two texts")
        return Example(texts)
