"""The bases of the task kinds' settings, and of the classes that run a model on a task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, TypeAdapter, WrapValidator

from orchestrator.config.evaluate import Split, Task
from orchestrator.config.section import How
from orchestrator.config.training import Count, Share
from orchestrator.errors import InputError
from orchestrator.evaluation import bootstrap
from orchestrator.evaluation.encoding import SETUP, InputBuilder, Row, batch_of, by_length
from orchestrator.evaluation.examples import (
    Decision,
    Example,
    TaskFormat,
    TaskRow,
    match_with_model,
    names_in,
    rename,
    texts_of,
)
from orchestrator.evaluation.metrics import Metrics
from orchestrator.steps.step import check_format

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from orchestrator.evaluation.dataset import Dataset
    from orchestrator.evaluation.models import Head, Network
    from orchestrator.models.architectures import Architecture
    from orchestrator.training.devices import ProcessGroup

Prediction = dict[str, Any]
"""A line of the predictions file. It has `prediction`, and `cut` where the input was too long."""


IGNORED = -100


_SETUP_FORMAT = 1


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
    pooling: dict[str, Any] = field(default_factory=dict)
    """For a model that makes vectors, the fields of its `Pooling`."""


class TaskModel(ABC):
    """A loaded model that predicts for one task."""

    def __init__(self, task: Task, setup: Setup) -> None:
        self.task, self.setup = task, setup
        self.on_progress: Callable[[float], None] = lambda share: None

    @classmethod
    @abstractmethod
    def open(cls, folder: str, task: Any, data: Dataset, seed: int, device: torch.device) -> Self:
        """The model in `folder`, ready to be fine-tuned on `data` or else scored on it."""

    @abstractmethod
    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        """It never looks at the label of an example, unless the task is to say how likely that is."""

    def predict_whole(self, examples: Sequence[Example]) -> list[Prediction]:
        """For a user's documents, where what `predict` would cut off must count too."""
        return self.predict(examples)

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Metrics:
        return self.task.measure(examples, predictions, self.setup)

    def validate(self, examples: Sequence[Example]) -> Metrics:
        """Scores the dev split, after tuning on it whatever there is to tune, such as a threshold."""
        return self.measure(examples, self.predict(examples))


class TaskWithTrain(Task):
    train: Split | None = None
    """The examples to fine-tune on, or to draw `shots` from. Without it, the model is scored as it is."""
    train_limit: Count | None = None
    """Trains on a random sample of so many examples, which is the same for every seed and model."""


class LabelTask(Task):
    """A task whose `f1` is over labels."""

    positive: str | None = None
    """The label that `f1` is about. By default, `1` or `true` of two labels. Otherwise `f1` is the mean over labels."""
    negative: str | None = None
    """A label that means "none of these". `f1` is then pooled over all the others, as for TACRED."""

    def conflicts(self) -> Iterator[tuple[str, str]]:
        yield from super().conflicts()
        if self.positive and self.negative:
            yield "negative", "cannot be set together with `positive`"

    def check_dataset(self, data: Dataset, key: str) -> None:
        for role, label in {"positive": self.positive, "negative": self.negative}.items():
            if label and data.labels and label not in data.labels:
                raise InputError(f"'{label}' is none of the labels: {', '.join(data.labels[:20])}", f"{key}.{role}")

    def positive_label(self, labels: Sequence[str]) -> str | None:
        obvious = [label for label in labels if label.lower() in ("1", "true")] if len(labels) == 2 else []
        return self.positive or (obvious[0] if obvious and not self.negative else None)

    def decisions(self, example: Example, prediction: Prediction, setup: Setup) -> list[Decision]:
        if not setup.many_labels:
            return [Decision(example.label, prediction["prediction"], prediction.get("probability", 0))]
        gold, found, shares = names_in(example), prediction["prediction"], prediction["probabilities"]
        return [
            Decision(name if name in gold else None, name, shares[name])
            if name in found
            else Decision(name, None, 1 - shares[name])
            for name in dict.fromkeys([*gold, *found])
        ]

    def resamplers(
        self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup
    ) -> list[bootstrap.Resampler]:
        decisions = [self.decisions(*pair, setup) for pair in zip(examples, predictions, strict=True)]

        def is_pooled(name: str) -> bool:
            return setup.many_labels or (name == setup.positive if setup.positive else name != self.negative)

        pools = setup.many_labels or setup.positive or self.negative
        return [of_accuracy(decisions), bootstrap.of_classes(decisions, is_pooled if pools else None)]


def choice_decisions(example: Example, prediction: Prediction) -> list[Decision]:
    """An option goes with its index, since two may read the same."""
    gold, found = (
        None if at is None else f"{at}: {example.options[at]}" for at in (example.label, prediction["prediction"])
    )
    return [Decision(gold, found, prediction.get("probability", 0))]


def of_accuracy(decisions: Sequence[Sequence[Decision]]) -> bootstrap.Resampler:
    return bootstrap.means({"accuracy": [not any(one.is_wrong for one in own) for own in decisions]})


_Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _one_or_more_rates(value: Any, handler: Any) -> float | list[float] | None:
    """Validated apart, so that a mistake is reported once."""
    if not isinstance(value, list):
        return TypeAdapter[float | None](_Rate | None).validate_python(value)
    return list(dict.fromkeys(TypeAdapter(list[_Rate]).validate_python(value))) or None


class SupervisedTask(TaskWithTrain):
    """A task that puts a head on the model, and fine-tunes it if there is a `train` file."""

    is_similarity: ClassVar[bool] = False
    may_have_many_labels: ClassVar[bool] = False

    dev: Split | None = None
    """The examples on which the epoch and any threshold are chosen. By default, they are held out of `train`."""
    dev_share: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Without `dev`, the share of `train` to hold out when there is something to choose. 0 keeps the last epoch."""
    epochs: Count = 3
    """Passes over `train`. The one that scores best on the development split is kept."""
    batch_size: Count = 32
    """Examples in a step."""
    learning_rate: Annotated[_Rate | list[_Rate] | None, WrapValidator(_one_or_more_rates)] = None
    """The peak rate, or a list of which the best on the development split counts.
    By default 3e-5 at width 768 (a decoder 6.25e-5), more if narrower, and 1e-3 if `frozen`.
    """
    warmup_share: Share = 0.1
    """The share of the steps that warm up. The rate then falls linearly."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """AdamW's decay, for matrices only."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each layer learns at this share of the rate of the one above it. ELECTRA used 0.8."""
    language_model_weight: Annotated[float, Field(ge=0)] = 0.5
    """For a decoder, the weight of the language-model loss beside the task's, as in GPT-1."""
    frozen: bool = False
    """Keeps the model as it is, and trains a mix of its layers and a BiLSTM on top, as ELMo did."""
    group_by_length: bool = True
    """Runs each random batch in micro-batches of similar length, which saves padding and gives the same gradient."""
    export: bool = True
    """Keeps the fine-tuned model in the store."""
    precision: Annotated[Literal["auto", "fp32", "bf16"], How] = "auto"
    """Of training. `auto` is bf16 where the hardware has instructions for it. Scoring is in fp32."""
    workers: Annotated[Count, How] = 1
    """The most devices that one trial is spread over. Each holds the whole model."""
    checkpoint_minutes: Annotated[float, How, Field(gt=0)] = 5.0
    """How often a fine-tuning is saved, to go on from there if it is cut off."""

    @property
    def learning_rates(self) -> list[float]:
        return [self.learning_rate] if isinstance(self.learning_rate, float) else self.learning_rate or []

    @property
    def chooses_on_dev(self) -> bool:
        return self.epochs > 1 or isinstance(self.learning_rate, list)

    def at_rate(self, rate: float) -> Self:
        """It shares its trials with the task that has only this rate, unless that one would hold no examples out."""
        return self.model_copy(update={"learning_rate": rate if self.dev or self.epochs > 1 else [rate]})

    @property
    def trains(self) -> bool:
        return self.train is not None

    @property
    def both_orders(self) -> bool | None:
        """Whether the two texts of a pair are also taken swapped. None leaves it to the model and the format."""
        return None

    def conflicts(self) -> Iterator[tuple[str, str]]:
        yield from super().conflicts()
        if self.frozen and not self.train:
            yield "frozen", "needs `train`, for the network on top to learn from"
        if len(self.learning_rates) > 1 and not (self.trains and (self.dev or self.dev_share)):
            yield "learning_rate", "is a list, to choose from which takes `train`, and `dev` or a `dev_share` above 0"

    def conflicts_with(self, architecture: Architecture) -> Iterator[tuple[str, str]]:
        if self.trains and not self.frozen and architecture.only_frozen:
            yield "frozen", f"{architecture.only_frozen}: set `frozen: true`"

    def split_group(self, example: Example) -> tuple[str, ...]:
        """Examples that share this are never split between train and dev."""
        return tuple(example.texts)

    def may_abstain(self, key: str, splits: Mapping[str, list[Example]]) -> bool:
        """Whether some examples have no answer, so that a threshold has to be tuned."""
        return False

    def unlabelled(self, record: TaskRow, layout: TaskFormat) -> Example:
        return Example(texts_of(record, layout))

    def output(self, example: Example, prediction: Prediction, setup: Setup) -> Prediction:
        return prediction | self.annotate(example, prediction, setup)

    def typed_example(self, texts: list[str]) -> Example:
        """The example that the arguments of `orchestrator predict` stand for."""
        self.expect(len(texts) <= 2, "one text or a pair")
        return Example(texts)

    def expect(self, is_met: bool, wanted: str) -> None:
        if not is_met:
            raise InputError(f"a {self.kind} task takes {wanted}")

    def annotate(self, example: Example, prediction: Prediction, setup: Setup) -> Prediction:
        """What `orchestrator predict --json` adds to a prediction."""
        return {}

    def describe(self, prediction: Prediction) -> str:
        """What `orchestrator predict` prints."""
        return str(prediction["prediction"])


class Features(NamedTuple):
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


class SupervisedModel(TaskModel):
    """A model with a head. A subclass turns examples into features, and scores into a loss and predictions."""

    task: SupervisedTask
    head: Head = "SequenceClassification"
    outputs: tuple[str, ...] = ()
    """Their names, where they are no labels."""
    markers: tuple[str, ...] = ()
    usual_length = 128
    usual_length_untrained = 10**9

    def __init__(
        self, task: SupervisedTask, setup: Setup, network: Network, tokenizer: Any, device: torch.device
    ) -> None:
        from orchestrator.evaluation import models
        from orchestrator.training.single_device import SingleProcessGroup

        super().__init__(task, setup)
        self.network, self.tokenizer, self.device = network.to(device), tokenizer, device
        self.config = network.model.config
        has_types = getattr(self.config, "type_vocab_size", 0) > 1 or self.config.model_type == "xlnet"
        network.uses_types = has_types and "token_type_ids" in tokenizer.model_input_names
        self.longest_input = models.longest_input(network.model, tokenizer)
        setup.max_length = min(setup.max_length, self.longest_input)
        self.builder = InputBuilder(tokenizer, setup.max_length)
        self.folder, self.learns_both_orders = "", False
        self.group: ProcessGroup | SingleProcessGroup = SingleProcessGroup()
        """The ranks that share its training and its scoring."""

    @classmethod
    def open(cls, folder: str, task: Any, data: Dataset, seed: int, device: torch.device) -> Self:
        from orchestrator.evaluation import models

        config = models.load_config(folder)
        tokenizer, is_decoder = models.load_tokenizer(folder, config), models.style_of(config) == "causal"
        sample = next(iter(data.tests.values()))[0]
        is_similarity = task.is_similarity or data.format.symmetric
        setup = Setup(
            max_length=task.max_length or (cls.usual_length if task.trains else cls.usual_length_untrained),
            labels=data.labels,
            positive=task.positive_label(data.labels),
            many_labels=task.may_have_many_labels and isinstance(sample.label, list),
            symmetric=bool(task.both_orders) and not task.trains,
            threshold=0.0 if data.has_unanswerable else None,
        )
        if task.trains:
            network = models.new_network(folder, config, cls.head, list(cls.outputs) or data.labels, task.frozen)
            network.model.config.problem_type = cls._problem_type(setup)
            tokenizer = cls._adapt_tokenizer(tokenizer)
            models.add_tokens(network.model, tokenizer, cls.markers)
            if is_decoder and not task.frozen:
                tokenizer = models.with_gpt1_tokens(network.model, tokenizer)
        else:
            network = models.trained_network(folder, config, cls.head)
            cls._adopt_model(task, data, setup, network)
        model = cls(task, setup, network, tokenizer, device)
        model.folder = folder
        model.learns_both_orders = is_decoder and is_similarity if task.both_orders is None else task.both_orders
        return model

    @classmethod
    def restore(cls, folder: str, task: SupervisedTask, setup: Setup, device: torch.device) -> Self:
        from orchestrator.evaluation import models

        config = models.load_config(folder)
        tokenizer = models.load_tokenizer(folder, config)
        return cls(task, setup, models.trained_network(folder, config, cls.head), tokenizer, device)

    def save(self, folder: str) -> None:
        about = {"format": _SETUP_FORMAT, "kind": self.task.kind, "longest_input": self.longest_input}
        setattr(self.config, SETUP, about | asdict(self.setup))
        self.network.save(folder)
        self.save_tokenizer(folder)

    def save_tokenizer(self, folder: str) -> None:
        from orchestrator.evaluation import models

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

    def features(self, examples: Sequence[Example]) -> list[Features]:
        raise NotImplementedError

    def loss(self, scores: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        """Summed over the batch, which has each item's padded `targets` and its number of `rows`.

        By default, the cross-entropy of one target for each token.
        """
        from torch.nn import functional

        targets = batch["targets"].flatten().long()
        return functional.cross_entropy(scores.flatten(0, 1), targets, ignore_index=IGNORED, reduction="sum")

    def score_rows(self, rows: Sequence[Row]) -> list[np.ndarray]:
        scores: dict[int, np.ndarray] = {}
        batches = list(by_length([len(row.ids) for row in rows], self.task.micro_batch_size))
        for indices in batches[self.group.rank :: self.group.size]:
            batch = batch_of([rows[index] for index in indices], self.config.pad_token_id)
            scores.update(zip(indices, self.network.score(batch, self.device), strict=True))
            self.on_progress(min(len(scores) * self.group.size / len(rows), 1))
        scores = {index: own for share in self.group.gather(scores) for index, own in share.items()}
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
    def _adopt_model(cls, task: SupervisedTask, data: Dataset, setup: Setup, network: Network) -> None:
        """For a model that is scored as it is. The examples get its names for their labels."""
        from orchestrator.evaluation import models

        outputs = models.outputs_of(network.model.config)
        if cls.outputs and network.head == "SequenceClassification" and len(outputs) != len(cls.outputs):
            raise InputError(f"the model has {len(outputs)} outputs, and {task.kind} needs one: give the task `train`")
        if stored := stored_setup(network.model.config, task):
            setup.max_length = task.max_length or stored["max_length"]
            setup.symmetric = stored["symmetric"] if task.both_orders is None else task.both_orders
            if setup.threshold is not None:
                setup.threshold = stored["threshold"] or 0.0
        if task.has_named_labels:
            examples = [example for part in (data.dev, *data.tests.values()) for example in part]
            names = match_with_model(examples, outputs)
            positive = task.positive_label(list(names)) or task.positive_label(outputs)
            setup.labels, setup.positive = outputs, positive and names.get(positive, positive)
            if setup.positive and setup.positive not in outputs:
                raise InputError(f"`positive` is '{positive}', and the model's labels are {', '.join(outputs)}")
            rename(examples, names)


def stored_setup(config: Any, task: Task) -> dict[str, Any] | None:
    """What a model that was fine-tuned here has kept of its task."""
    if stored := getattr(config, SETUP, None):
        check_format(f"the model's {SETUP}", stored.get("format"), _SETUP_FORMAT)
        if stored["kind"] != task.kind:
            raise InputError(f"the model was fine-tuned for {stored['kind']}: give the task a `train` file")
    return stored


def probabilities(scores: np.ndarray) -> list[float]:
    import torch

    return [round(share, 6) for share in torch.from_numpy(scores).double().softmax(-1).tolist()]


def gold_and_predicted(examples: Sequence[Example], predictions: Sequence[Prediction]) -> tuple[list[Any], list[Any]]:
    return [example.label for example in examples], [prediction["prediction"] for prediction in predictions]


def contexts_of(examples: Sequence[Example]) -> list[str]:
    """The passages or prompts that the answers belong to."""
    return [example.texts[-1] for example in examples]
