"""A task's rows and examples: the helpers that read a row's columns, and the checks of labels."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.corpus.sources.tables import MISSING, find_field
from orchestrator.errors import InputError, did_you_mean

_SURROGATE = re.compile("[\ud800-\udfff]")
_SHOWN = 12
Names = tuple[str, ...]


@dataclass(frozen=True)
class TaskFormat:
    container: str | None = None
    """The kind of file. None where a data set is published in several."""
    text: Names = ()
    labels: Names = ("label",)
    """The names that the label's column may have."""
    score: str | None = None
    """The column for `regression`, where there is a label too."""
    options: Names = ()
    mentions: Names = ()
    columns: Names = ()
    """For a file that has no header."""
    metrics: Names = ()
    symmetric: bool = False
    template: str | None = None
    kinds: Names = ()
    """Where its columns have common names, the kinds of task for which they mean this format."""


class RowLocation(NamedTuple):
    file: str
    line: int
    part: str = ""
    """Tells records apart where one line holds many."""

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}{f' ({self.part})' if self.part else ''}"

    def error(self, message: str) -> InputError:
        return InputError(f"{self}: {message}")


@dataclass
class TaskRow:
    fields: dict[str, Any]
    location: RowLocation
    lines: list[int] = field(default_factory=list)
    """For a sentence with one word on a line, the line of each."""

    def find(self, column: str) -> Any:
        """In any case, or None. `a.b` reaches into a mapping, or into each mapping of a list."""
        value = find_field(self.fields, column)
        return None if value is MISSING else value

    def __getitem__(self, column: str) -> Any:
        if (value := self.find(column)) is not None:
            return value
        if find_field(self.fields, column) is None:
            raise self.location.error(f"'{column}' has no value")
        names = [f"{name:.40}" for name in self.fields][:30]
        hint = "If the file has no header, give its `format` or name its `columns`"
        raise self.location.error(f"there is no column '{column}'; {did_you_mean(column, names)}. {hint}")

    def require(self, columns: Iterable[str]) -> None:
        for column in columns:
            self[column]


@dataclass
class Example:
    texts: list[str]
    """One text or a pair. For tagging, the words."""
    label: Any = None
    """A name, a list of names, a number, an option's index or a list of right answers."""
    options: list[str] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)
    """Of the mentions or the answers, in characters of the last text. Or of a tagger's words in `running_text`."""
    running_text: str = ""
    location: RowLocation = field(default=RowLocation("", 0))
    lines: list[int] = field(default_factory=list)
    id: str | None = None


class Decision(NamedTuple):
    """One thing that a model had to get right in an example, such as its label or one of its entities."""

    gold: str | None
    """None for something that it made up."""
    predicted: str | None
    """None for something that it missed."""
    confidence: float = 0.0
    about: str = ""
    """The words that it concerns, where those are not the whole example."""

    @property
    def is_wrong(self) -> bool:
        return self.gold != self.predicted


def text_of(value: Any, record: TaskRow, column: str) -> str:
    if isinstance(value, list):
        return " ".join(text_of(part, record, column).strip() for part in value)
    if isinstance(value, dict) or value is None:
        raise record.location.error(f"'{column}' should be text, not {value!r:.40}")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if _SURROGATE.search(text):
        raise record.location.error(f"'{column}' holds half of a character (a lone surrogate)")
    return text


def texts_of(record: TaskRow, layout: TaskFormat, count: int | None = None) -> list[str]:
    if count and len(layout.text) != count:
        raise record.location.error(
            f"this kind of task reads {count} column(s) of text, not {list(layout.text)}: set `text`"
        )
    return [text_of(record[column], record, column) for column in layout.text]


def label_of(record: TaskRow, layout: TaskFormat) -> Any:
    return record[next((name for name in layout.labels if record.find(name) is not None), layout.labels[0])]


def name_of(value: Any, record: TaskRow) -> str:
    if isinstance(value, list | dict):
        raise record.location.error(f"the label should be one name or number, not {value!r:.40}")
    if not (name := text_of(value, record, "label").strip()):
        raise record.location.error("the label is empty")
    return name


def number_of(value: Any, record: TaskRow) -> float:
    spelling = name_of(value, record)
    try:
        # A decimal comma, unless it may as well part thousands.
        number = float(re.sub(r"^(-?\d+),(?!\d{3}$)(\d+)$", r"\1.\2", spelling))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise record.location.error(f"the label {spelling!r:.40} is no number such as 2.5")
    return number


def options_of(record: TaskRow, layout: TaskFormat) -> list[str]:
    values = [record[column] for column in layout.options or ("options",)]
    if len(values) == 1 and isinstance(values[0], str):  # A list in a table's cell.
        with suppress(ValueError, RecursionError):
            values = [json.loads(values[0])]
    listed = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    options = [text_of(value, record, "options") for value in listed]
    if len(options) < 2:
        raise record.location.error("there should be two options or more: set `options`")
    return options


def choice_example(record: TaskRow, layout: TaskFormat, texts: list[str]) -> Example:
    options, name = options_of(record, layout), name_of(label_of(record, layout), record)
    ways = {
        "the option itself": [option.strip() for option in options],
        "a letter": list("ABCDEFGHIJ"[: len(options)]),
        "an index from 0": list(map(str, range(len(options)))),
    }
    readings = {way: spellings.index(name) for way, spellings in ways.items() if name in spellings}
    if not readings:
        raise record.location.error(f"the label {name!r:.40} is no option, no letter of one, and no index from 0")
    return Example(texts, readings, options)


def settle_choices(examples: list[Example]) -> None:
    """Where options are numbers or letters, a label can be read in two ways. The whole split shows which is meant."""
    chosen = [example for example in examples if example.options]
    ways = list(chosen[0].label) if chosen else []
    for example in chosen:
        if not (left := [way for way in ways if way in example.label]):
            raise example.location.error(f"the label is {next(iter(example.label))}, and earlier ones are {ways[0]}")
        ways = left
    for example in chosen:
        if len({example.label[way] for way in ways}) > 1:
            raise example.location.error(f"every label may be {' or '.join(ways)}. Write them so that only one fits")
        example.label = example.label[ways[0]]


def answers_of(record: TaskRow, layout: TaskFormat) -> list[tuple[str, Any]]:
    """Each answer with its offset, from SQuAD's list of objects, an object of lists, or plain text."""
    value = label_of(record, layout)
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        starts = value.get("answer_start")
        starts = starts if isinstance(starts, list) else []
        value = [{"text": text, "answer_start": (starts[at:] or [None])[0]} for at, text in enumerate(value["text"])]
    entries = value if isinstance(value, list) else [value]
    start = record.find("answer_start")
    pairs = [(one.get("text"), one.get("answer_start")) if isinstance(one, dict) else (one, start) for one in entries]
    return [(text_of(text, record, "answers"), start) for text, start in pairs if text != ""]


def names_in(example: Example) -> list[str]:
    return example.label if isinstance(example.label, list) else [example.label]


def occurrences(examples: Iterable[Example]) -> Iterator[tuple[str, RowLocation]]:
    for example in examples:
        for index, name in enumerate(names_in(example)):
            yield name, example.location._replace(line=example.lines[index]) if example.lines else example.location


def labels_of(examples: Iterable[Example]) -> list[str]:
    """Integers come in their own order, so that label 10 is a model's output 10."""
    names = {name for example in examples for name in names_in(example)}
    return sorted(names, key=lambda name: (0, int(name), name) if _is_index(name.removeprefix("-")) else (1, 0, name))


def check_known(examples: Sequence[Example], known: Collection[str], whose: str, remedy: str = "") -> None:
    if set(labels_of(examples)) <= set(known):
        return
    name, location = next((name, location) for name, location in occurrences(examples) if name not in known)
    shown = ", ".join(f"{label:.30}" for label in list(known)[:_SHOWN]) + ", …" * (len(known) > _SHOWN)
    raise location.error(f"the label {name!r:.40} is not among those of {whose} ({shown}){remedy}")


def rename(examples: Iterable[Example], names: Mapping[str, str]) -> None:
    for example in examples:
        renamed = [names.get(name, name) for name in names_in(example)]
        example.label = renamed if isinstance(example.label, list) else renamed[0]


def usual_spellings(splits: Iterable[Sequence[Example]], stated: Collection[str]) -> dict[str, str]:
    """`Positive`, `POSITIVE` and `positive.` are one label, spelt as `stated`, or as most often in the first split.

    Labels of one or two characters are codes, in which case may matter.
    """
    counts = (Counter(name for example in examples for name in names_in(example)) for examples in splits)
    usual: dict[str, str] = {}
    spellings = {}
    for name in (*stated, *(name for count in counts for name, _ in count.most_common())):
        folded = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        if len(folded) > 2 and usual.setdefault(folded, name) != name and name not in stated:
            spellings[name] = usual[folded]
    return spellings


def match_with_model(examples: Sequence[Example], outputs: Sequence[str]) -> dict[str, str]:
    """The model's name for each label of the examples: the same name, in any case, or else integers by index."""
    own = labels_of(examples)
    folded = Counter(name.casefold() for name in outputs)
    by_name = {name.casefold(): name for name in outputs if folded[name.casefold()] == 1}
    found = {name: match for name in own if (match := name if name in outputs else by_name.get(name.casefold()))}
    if len(found) < len(own) and all(map(_is_index, own)):
        found = {name: outputs[int(name)] for name in own if int(name) < len(outputs)}
    check_known(examples, dict.fromkeys([*outputs, *found]), "the model", ". Match them with `label_names`")
    if len(set(found.values())) < len(found):
        twice = Counter(found.values()).most_common(1)[0][0]
        spellings = [name for name in found if found[name] == twice]
        location = next(location for name, location in occurrences(examples) if name == spellings[-1])
        raise location.error(f"the labels {spellings} would all be the model's '{twice}'. Say so with `label_names`")
    return found


def _is_index(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 19
