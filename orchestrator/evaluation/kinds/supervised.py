"""The kinds that put a head on the model, and can be fine-tuned."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from orchestrator.config.evaluate import TaskConfig
from orchestrator.errors import InputError
from orchestrator.evaluation import models
from orchestrator.evaluation.data import labels
from orchestrator.evaluation.data.dataset import Dataset, has_named_labels
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.encoding import Framer, Row, batch_of, by_length
from orchestrator.evaluation.kinds.base import Kind, positive_of
from orchestrator.evaluation.language_model import require_finite
from orchestrator.evaluation.models import Head, Network, new_network, outputs_of, trained_network
from orchestrator.steps.step import check_format

IGNORED = -100

_SETUP_FORMAT = 1


class Lesson(NamedTuple):
    """The unit of training: the rows that are judged together, and what their scores should say."""

    rows: list[Row]
    target: Sequence[float]
    weight: int = 1
    """The labels in it."""


class Call(NamedTuple):
    """What a user of transformers gives the saved tokenizer, and the row that must come of it."""

    row: Row
    text: str | list[str]
    """A list holds words."""
    pair: str | None = None
    truncation: bool | str = True


@dataclass
class Setup:
    """What it takes to use a model on a task, besides its weights."""

    max_length: int = 0
    labels: list[str] = field(default_factory=list)
    positive: str | None = None
    many_labels: bool = False
    symmetric: bool = False
    """Scoring adds up both orders of a pair. transformers cannot, so a model that we train learns each by itself."""
    threshold: float | None = None
    """No answer is given when that scores more than this above the best one. None where there always is one."""
    prefix: str = ""
    columns: list[str] = field(default_factory=list)
    """With `prefix`, the words that an encoder-decoder is given beside the texts."""


class Supervised(Kind):
    head: Head = "SequenceClassification"
    outputs: tuple[str, ...] = ()
    """Their names, where they are no labels."""
    markers: tuple[str, ...] = ()
    usual_length = 128
    usual_length_untrained = 10**9

    def __init__(self, task: TaskConfig, setup: Setup, network: Network, tokenizer: Any, device: torch.device) -> None:
        super().__init__(task)
        self.setup, self.network, self.tokenizer, self.device = setup, network.to(device), tokenizer, device
        self.config = network.model.config
        has_types = getattr(self.config, "type_vocab_size", 0) > 1 or self.config.model_type == "xlnet"
        network.uses_types = has_types and "token_type_ids" in tokenizer.model_input_names
        self.longest_input = models.longest_input(network.model, tokenizer)
        setup.max_length = min(setup.max_length, self.longest_input)
        self.framer = Framer(tokenizer, setup.max_length)
        self.folder, self.learns_both_orders = "", False

    @classmethod
    def open(cls, folder: str, task: TaskConfig, data: Dataset, seed: int, device: torch.device) -> Self:
        config = models.load_config(folder)
        tokenizer, is_decoder = models.load_tokenizer(folder, config), models.style_of(config) == "causal"
        sample = next(iter(data.tests.values()))[0]
        is_similarity = task.kind == "regression" or data.format.symmetric
        setup = Setup(
            max_length=task.max_length or (cls.usual_length if task.trains else cls.usual_length_untrained),
            labels=data.labels,
            positive=positive_of(task, data.labels),
            many_labels=task.kind == "relation" and isinstance(sample.label, list),
            symmetric=bool(task.symmetric) and not task.trains,
            threshold=0.0 if data.has_unanswerable else None,
        )
        if task.trains:
            network = new_network(folder, config, cls.head, list(cls.outputs) or data.labels, task.frozen)
            network.model.config.problem_type = cls._problem_type(setup)
            tokenizer = cls._adapt_tokenizer(tokenizer)
            models.add_tokens(network.model, tokenizer, cls.markers)
            if is_decoder and not task.frozen:
                tokenizer = models.with_gpt1_tokens(network.model, tokenizer)
        else:
            network = trained_network(folder, config, cls.head)
            cls._adopt_model(task, data, setup, network)
        kind = cls(task, setup, network, tokenizer, device)
        kind.folder = folder
        kind.learns_both_orders = is_decoder and is_similarity if task.symmetric is None else task.symmetric
        return kind

    @classmethod
    def restore(cls, folder: str, task: TaskConfig, setup: Setup, device: torch.device) -> Self:
        config = models.load_config(folder)
        tokenizer = models.load_tokenizer(folder, config)
        return cls(task, setup, trained_network(folder, config, cls.head), tokenizer, device)

    def save(self, folder: str) -> None:
        about = {"format": _SETUP_FORMAT, "kind": self.task.kind, "longest_input": self.longest_input}
        setattr(self.config, models.SETUP, about | asdict(self.setup))
        self.network.save(folder)
        self.save_tokenizer(folder)

    def save_tokenizer(self, folder: str) -> None:
        models.save_tokenizer(self.tokenizer, folder, **self.tokenizer_settings())

    def tokenizer_settings(self) -> dict[str, Any]:
        """With these, a plain call of the tokenizer cuts, pads and spells as we do."""
        return {
            "model_max_length": self.setup.max_length,
            "truncation_side": "right",
            "padding_side": "left" if self.network.reads_last_column else "right",
            "model_input_names": self.network.input_names,
            "split_special_tokens": True,
        }

    @abstractmethod
    def calls(self, example: Example) -> list[Call]:
        """The ways to put `example` to the saved model. Of a long one, its first window or nothing."""

    @abstractmethod
    def lessons(self, examples: Sequence[Example]) -> list[Lesson]: ...

    @abstractmethod
    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        """Summed over the batch, which has each lesson's padded `targets` and its number of `rows`."""

    @torch.inference_mode()
    def score_rows(self, rows: Sequence[Row]) -> list[np.ndarray]:
        self.network.eval()
        scores: dict[int, np.ndarray] = {}
        for indices in by_length([len(row.ids) for row in rows], self.task.micro_batch_size):
            batch = batch_of([rows[index] for index in indices], self.config.pad_token_id)
            found = self.network({name: torch.from_numpy(array).to(self.device) for name, array in batch.items()})
            require_finite(found[torch.from_numpy(batch["attention_mask"] == 1)] if found.ndim == 3 else found)
            scores.update(zip(indices, found.cpu().numpy(), strict=True))
            self.on_progress(len(scores) / len(rows))
        return [scores[index] for index in range(len(rows))]

    def score_groups(self, groups: Sequence[Sequence[Row]]) -> list[list[np.ndarray]]:
        scores = iter(self.score_rows([row for rows in groups for row in rows]))
        return [[next(scores) for _ in rows] for rows in groups]

    @classmethod
    def _adapt_tokenizer(cls, tokenizer: Any) -> Any:
        return tokenizer

    @classmethod
    def _problem_type(cls, setup: Setup) -> str | None:
        """It tells `pipeline` what to do with the scores. A single one would otherwise go through a sigmoid."""
        return "multi_label_classification" if setup.many_labels else "regression" if len(cls.outputs) == 1 else None

    @classmethod
    def _adopt_model(cls, task: TaskConfig, data: Dataset, setup: Setup, network: Network) -> None:
        """For a model that is scored as it is. The examples get its names for their labels."""
        outputs = outputs_of(network.model.config)
        if cls.outputs and network.head == "SequenceClassification" and len(outputs) != len(cls.outputs):
            raise InputError(f"the model has {len(outputs)} outputs, and {task.kind} needs one: give the task `train`")
        if stored := stored_setup(network.model.config, task):
            setup.max_length = task.max_length or stored["max_length"]
            setup.symmetric = stored["symmetric"] if task.symmetric is None else task.symmetric
            if setup.threshold is not None:
                setup.threshold = stored["threshold"] or 0.0
        if has_named_labels(task):
            examples = [example for part in (data.dev, *data.tests.values()) for example in part]
            names = labels.match_with_model(examples, outputs)
            positive = positive_of(task, list(names)) or positive_of(task, outputs)
            setup.labels, setup.positive = outputs, positive and names.get(positive, positive)
            if setup.positive and setup.positive not in outputs:
                raise InputError(f"`positive` is '{positive}', and the model's labels are {', '.join(outputs)}")
            labels.rename(examples, names)


def stored_setup(config: Any, task: TaskConfig) -> dict[str, Any] | None:
    """What a model that was fine-tuned here has kept of its task."""
    if stored := getattr(config, models.SETUP, None):
        check_format(f"the model's {models.SETUP}", stored.get("format"), _SETUP_FORMAT)
        if stored["kind"] != task.kind:
            raise InputError(f"the model was fine-tuned for {stored['kind']}: give the task a `train` file")
    return stored


def probabilities(scores: np.ndarray) -> list[float]:
    return [round(share, 6) for share in torch.from_numpy(scores).double().softmax(-1).tolist()]
