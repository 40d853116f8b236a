"""The keys of a task that say where its examples are and how to read them."""

from __future__ import annotations

import codecs
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, WrapValidator, model_validator

from orchestrator.config.section import How, Location, Section
from orchestrator.config.training import Count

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


def _one_or_several(value: Any, handler: Any) -> Split | dict[str, Split]:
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


class TaskFiles(Section):
    train: Split | None = None
    """The examples to fine-tune on, or to draw `shots` from. Without it, the model is scored as it is."""
    dev: Split | None = None
    """The examples on which the epoch and any threshold are chosen. By default, they are held out of `train`."""
    test: Annotated[Split | dict[str, Split], WrapValidator(_one_or_several)]
    """The examples to score on, or several sets by name: `{de: xquad.de.json, zh: xquad.zh.json}`."""
    limit: Count | None = None
    """Scores only the first so many examples of each test set."""
    train_limit: Count | None = None
    """Trains on a random sample of so many examples, which is the same for every seed and model."""
    dev_share: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Without `dev`, the share of `train` to hold out when there is something to choose. 0 keeps the last epoch."""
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
    options: Names = []
    """`multiple_choice`, `prompt`: the columns with the options, or one column with a list of them."""
    mentions: Annotated[Names, Field(max_length=2)] = []
    """`relation`: one or two columns, each with a mention's words or its `[start, end]` in characters."""
    label_names: Annotated[dict[str, str] | Split, WrapValidator(_mapping_or_file)] = {}
    """Renames the files' labels, as in `{"-1": NEGATIVE}`. It may also be a JSON file that holds such a mapping."""

    @property
    def tests(self) -> dict[str, Split]:
        """By name. A lone test set has the empty name."""
        return self.test if isinstance(self.test, dict) else {"": self.test}

    @property
    def splits(self) -> dict[str, Split]:
        """Every file that the task reads, by its dotted key."""
        tests = {f"test.{name}".rstrip("."): split for name, split in self.tests.items()}
        given = {"train": self.train, "dev": self.dev, **tests, "label_names": self.label_names}
        return {key: split for key, split in given.items() if isinstance(split, Split)}

    def places(self, prefix: str = "") -> dict[str, str]:
        return {
            place: url for key, split in self.splits.items() for place, url in split.places(f"{prefix}.{key}").items()
        }
