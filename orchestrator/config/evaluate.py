"""The `evaluate` section, and the base of its task kinds, which are in evaluation/tasks/."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, TypeAdapter, WrapValidator, model_validator

from orchestrator.config.section import Component, How, Location, Pretrained, Section, by_kind
from orchestrator.config.training import Count
from orchestrator.errors import did_you_mean

if TYPE_CHECKING:
    from orchestrator.evaluation.bootstrap import Resampler
    from orchestrator.evaluation.dataset import Dataset
    from orchestrator.evaluation.examples import Decision, Example, TaskFormat, TaskRow
    from orchestrator.evaluation.metrics import Metrics
    from orchestrator.evaluation.readers import File
    from orchestrator.evaluation.tasks.base import Prediction, Setup, TaskModel
    from orchestrator.models.architectures import Architecture

FINE_TUNED = "model"
"""The folder of a trial's result that holds the fine-tuned model."""

FormatName = Literal[
    "csv", "tsv", "jsonl", "json", "parquet", "arrow", "text", "lines", "conll", "conllu",
    "cola", "sst2", "mrpc", "qqp", "stsb", "mnli", "xnli", "qnli", "rte", "sick", "triples",
    "swag", "codah", "race", "commonsenseqa", "squad", "fewrel", "tacred", "openentity",
    "lambada", "coqa", "scitldr", "cnndm",
]  # fmt: skip


class Split(Section):
    path: Location
    """A file, a folder, a glob or a URL. It may be compressed or an archive.
     `train: FILE` is short for `train: {path: FILE}`."""
    references: Annotated[Location | None, How] = None
    """A file whose lines belong to those of `path`, such as translations. They become the column `reference`."""
    where: dict[str, str] = {}
    """Takes only the rows that have these values in these columns."""
    format: FormatName | None = None
    """By default, the task's."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


def one_or_several(value: Any, handler: Any) -> Split | dict[str, Split]:
    if isinstance(value, dict) and value and not value.keys() & Split.model_fields.keys():
        return {check_name(str(name)): split for name, split in _validate(dict[Any, Split], value).items()}
    return Split.model_validate(value)


def _mapping_or_file(value: Any, handler: Any) -> dict[str, str] | Split:
    if isinstance(value, str | Split) or (isinstance(value, dict) and "path" in value):
        return Split.model_validate(value)
    return _validate(dict[str, str], spelt(value))


def _validate(annotation: Any, value: Any) -> Any:
    return TypeAdapter(annotation).validate_python(value)


def spelt(mapping: Any) -> Any:
    """Labels as the file spells them, where YAML has read a number or a boolean."""

    def text(value: Any) -> Any:
        if isinstance(value, bool):
            return str(value).lower()
        return str(getattr(value, "text", value)) if isinstance(value, int | float) else value

    return {text(key): text(value) for key, value in mapping.items()} if isinstance(mapping, dict) else mapping


def check_name(name: str) -> str:
    if not 0 < len(name) <= 60 or not all(character.isalnum() or character in "-_" for character in name):
        raise ValueError(f"{name!r:.70} names a file: it needs 1 to 60 letters, digits, '-' or '_'")
    return name


def _check_encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
        return name and codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"{name!r:.60} is no known encoding, such as utf-8 or iso-8859-1") from None


Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)]
Seeds = Annotated[int, Field(ge=1, le=100)]


class Task(Component):
    """A kind of task: its settings, how a row becomes an example, its metrics, and the model class that predicts."""

    group = "task"
    model_class: ClassVar[type[TaskModel]]
    rates: ClassVar[tuple[str, ...]] = ("accuracy",)
    """The metrics from 0 to 1 that it may report. Only these can enter an average."""
    other_metrics: ClassVar[tuple[str, ...]] = ()
    per_token_metrics: ClassVar[tuple[str, ...]] = ()
    """Those that do not compare between tokenizers."""
    has_label_column: ClassVar[bool] = True
    reads_pooling: ClassVar[bool] = False
    """Whether the model's folder must have any files that sentence-transformers has added to it."""

    test: Annotated[Split | dict[str, Split], WrapValidator(one_or_several)]
    """The examples to score on, or several sets by name: `{de: xquad.de.json, zh: xquad.zh.json}`."""
    limit: Count | None = None
    """Scores only the first so many examples of each test set."""
    format: FormatName | None = None
    """A data set's own layout, or a kind of file. By default, it is found from the name and the content."""
    encoding: Annotated[str | None, AfterValidator(_check_encoding)] = None
    """The encoding of files that have no byte-order mark. By default, it is detected."""
    quotes: bool | None = None
    """Whether quotes in a table enclose cells, or are part of the text. By default, it is found from the content."""
    columns: Names = []
    """Names the columns of files that have no header. Repeat `_` for those that are not needed."""
    text: Annotated[Names, Field(max_length=2)] = []
    """The column with the text, or the two of a pair. `a.b` reaches into JSON. By default, the format's."""
    label: str | None = None
    """The column with the right answer. By default, the format's, or `label`."""
    label_names: Annotated[dict[str, str] | Split, WrapValidator(_mapping_or_file)] = {}
    """Renames the files' labels, as in `{"-1": NEGATIVE}`. It may also be a JSON file that holds such a mapping."""
    metrics: Names = []
    """The mean of these chooses the epoch and enters the average. By default, the data set's usual ones."""
    seeds: Annotated[Seeds | None, How] = None
    """By default, `evaluate.seeds`."""
    max_length: Annotated[int | None, Field(ge=16)] = None
    """Tokens in an input. By default 128; 256 for vectors, 384 for answers, 512 for tags; untrained, the most."""
    micro_batch_size: Annotated[Count, How] = 32
    """The most examples in a micro-batch, in training and in scoring. Lower it when memory runs out."""

    def example(self, record: TaskRow, layout: TaskFormat) -> Example:
        """One row as an example. Raises `record.location.error(...)` for a row that is wrong."""
        raise NotImplementedError

    def read_split(
        self, name: str, files: list[File], read_rows: Callable[[], tuple[list[Example], TaskFormat]]
    ) -> tuple[Sequence[Example], TaskFormat]:
        """For a kind whose examples are not one to a row. `name` is the split's key."""
        return read_rows()

    def input_columns(self, layout: TaskFormat) -> tuple[str, ...]:
        """What `predict --input` reads of a document."""
        return layout.text

    def unlabelled(self, record: TaskRow, layout: TaskFormat) -> Example:
        """The example for a row that has only those columns."""
        return self.example(record, layout)

    def output(self, example: Example, prediction: Prediction, setup: Setup) -> Prediction:
        """What `predict --input` writes beside a document."""
        return prediction

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup) -> Metrics:
        raise NotImplementedError

    def decisions(self, example: Example, prediction: Prediction, setup: Setup) -> list[Decision]:
        """What the report's scores by class, its confusion matrix and its list of errors are made from."""
        return []

    def resamplers(
        self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup
    ) -> list[Resampler]:
        """A metric that none of these computes gets no interval on its difference from the baseline."""
        return []

    def default_metrics(self, layout: TaskFormat, setup: Setup) -> tuple[str, ...]:
        """Those whose mean is the task's score, where neither `metrics` nor the format names any."""
        return self.rates[:1]

    def model_class_for(self, folder: str) -> type[TaskModel]:
        return self.model_class

    def conflicts(self) -> Iterator[tuple[str, str]]:
        """Each wrong key, with what is wrong with it."""
        for metric in self.metrics:
            if metric not in self.rates:
                yield "metrics", f"{self.kind} has no rate '{metric}'; {did_you_mean(metric, self.rates)}"

    def conflicts_with(self, architecture: Architecture) -> Iterator[tuple[str, str]]:
        yield from ()

    def container_of(self, file: File, is_table: bool) -> str:
        """How to read a text file that is not JSON and has no `format`. `is_table` is what its name suggests."""
        return "table"

    def own_columns(self, layout: TaskFormat) -> dict[str, Any]:
        """The fields of the file's format that this task's settings replace."""
        given = {"text": self.text, "labels": [self.label] if self.label else [], "columns": self.columns}
        return {name: tuple(columns) for name, columns in given.items() if columns}

    def check_train(self, examples: Sequence[Example]) -> None:
        """Checks a training split with named labels as a whole."""

    def check_dataset(self, data: Dataset, key: str) -> None:
        """Checks the settings against the data. `key` is the task's in the config."""

    def may_respell(self, label: str) -> bool:
        """Whether labels that differ from this one only in case or a full stop are the same label."""
        return True

    def positive_label(self, labels: Sequence[str]) -> str | None:
        return None

    @property
    def has_named_labels(self) -> bool:
        """Whether an example's label is a name, or a list of names, out of a fixed set."""
        return False

    @property
    def stated_labels(self) -> list[str]:
        """That set, where the settings give it."""
        return []

    @property
    def trains(self) -> bool:
        return False

    @property
    def pairs_from_corpus(self) -> dict[str, int]:
        """The splits that are made from the run's corpus, each with its most pairs."""
        return {}

    @property
    def is_random(self) -> bool:
        return self.trains

    @property
    def tests(self) -> dict[str, Split]:
        """By name. A lone test set has the empty name."""
        return self.test if isinstance(self.test, dict) else {"": self.test}

    @property
    def splits(self) -> dict[str, Split]:
        """Every file that the task reads, by its dotted key."""
        tests = {f"test.{name}".rstrip("."): split for name, split in self.tests.items()}
        given = {key: getattr(self, key, None) for key in ("train", "dev")} | tests | {"label_names": self.label_names}
        return {key: split for key, split in given.items() if isinstance(split, Split)}


class EvaluateConfig(Section):
    tasks: dict[Annotated[str, AfterValidator(check_name)], Annotated[SerializeAsAny[Task], by_kind(Task)]] = {}
    """The tasks, by names of your choice."""
    baseline: Annotated[Pretrained | None, How] = None
    """Another model that gets the same tasks, to compare with. It is named as `model.pretrained` is."""
    every_steps: Count | None = None
    """Also scores a checkpoint after every so many steps, while training goes on. Those checkpoints are kept."""
    seeds: Seeds = 1
    """Runs of each task that involves chance, with the seeds from `seed` up. The score is their mean."""
