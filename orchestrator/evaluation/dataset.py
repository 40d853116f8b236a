"""A task's examples, checked and split into train, dev and test, and the formats that say which column is which."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from orchestrator.config.evaluate import Split, Task
from orchestrator.corpus.sources.formats.columnar import is_arrow
from orchestrator.data.sampling import permutation
from orchestrator.errors import InputError
from orchestrator.evaluation import readers
from orchestrator.evaluation.examples import (
    Example,
    TaskFormat,
    TaskRow,
    check_known,
    labels_of,
    rename,
    settle_choices,
    usual_spellings,
)
from orchestrator.evaluation.readers import File, data_among, read_files
from orchestrator.evaluation.tasks.base import SupervisedTask, TaskWithTrain
from orchestrator.store.inputs import InputFile

_PAIR, _ENDINGS = ("sentence1", "sentence2"), ("ending0", "ending1", "ending2", "ending3")
_STSB = ("genre", "file", "year", "index", "score", *_PAIR, readers.MORE_COLUMNS)
_COQA = "{story}\n\n{dialogue}Q: {question}\nA:"
_ROUGE = ("rouge1", "rouge2", "rougeL")
_OF_PARAPHRASES = ("accuracy", "f1")

FORMATS = {
    **{name: TaskFormat(name) for name in ("csv", "tsv", "jsonl", "json", "parquet", "arrow", "text", "lines")},
    "conll": TaskFormat("conll", ("word",), ("tag",)),
    "conllu": TaskFormat("conllu", ("form",), ("upos",)),
    "mrpc": TaskFormat(None, ("#1 String", "#2 String"), ("Quality",), metrics=_OF_PARAPHRASES, symmetric=True),
    "qqp": TaskFormat(
        None, ("question1", "question2"), ("is_duplicate", "label"), metrics=_OF_PARAPHRASES, symmetric=True
    ),
    "stsb": TaskFormat(None, _PAIR, ("score",), columns=_STSB, kinds=("regression", "similarity")),
    "mnli": TaskFormat(None, _PAIR, ("gold_label",)),
    "xnli": TaskFormat(None, _PAIR, ("gold_label",)),
    "rte": TaskFormat(None, _PAIR),
    "qnli": TaskFormat(None, ("question", "sentence")),
    "sst2": TaskFormat(None, ("sentence",)),
    "cola": TaskFormat(None, ("sentence",), columns=("source", "label", "mark", "sentence"), metrics=("matthews",)),
    "sick": TaskFormat(
        None, ("sentence_A", "sentence_B"), ("entailment_judgment", "entailment_label"), "relatedness_score"
    ),
    "swag": TaskFormat(None, ("sent1", "sent2"), options=_ENDINGS),
    "codah": TaskFormat(None, ("prompt",), options=_ENDINGS, columns=("category", "prompt", *_ENDINGS, "label")),
    "race": TaskFormat(None, ("article", "question"), ("answer",), options=("options",)),
    "commonsenseqa": TaskFormat(None, ("stem",), options=("options",), template="Q: {stem}\nA:"),
    "coqa": TaskFormat(None, ("story",), ("answers",), metrics=("f1",), template=_COQA, kinds=("prompt",)),
    "squad": TaskFormat(None, ("question", "context"), ("answers",), template="{context}\n\nQ: {question}\nA:"),
    "fewrel": TaskFormat(None, ("text",), ("relation",), mentions=("head", "tail")),
    "tacred": TaskFormat(None, ("text",), ("relation",), mentions=("head", "tail")),
    "openentity": TaskFormat(None, ("sent",), ("labels",), mentions=("entity",)),
    "triples": TaskFormat(None, ("head", "tail"), ("relation",), columns=("head", "relation", "tail")),
    "scitldr": TaskFormat(
        None, ("source",), ("target",), metrics=_ROUGE, template="{source}\nTL;DR:", kinds=("prompt",)
    ),
    "cnndm": TaskFormat("story", ("text",), ("reference",), metrics=_ROUGE, template="{text}\nTL;DR:"),
    "lambada": TaskFormat(None, ("text",), kinds=("perplexity", "last_word")),
}
"""Where no format is named, the first whose columns a file has."""

_PAIRS_TO_FIND = [
    (query, document)
    for query in ("query", "question", "anchor")
    for document in ("document", "positive", "pos", "passage", "answer")
]
_UNNAMED = (
    TaskFormat(None, ("premise", "hypothesis")),
    *(TaskFormat(None, pair, kinds=("retrieval",)) for pair in _PAIRS_TO_FIND),
    TaskFormat(None, ("tokens",), ("tags", "ner_tags", "labels", "label")),
    TaskFormat(None, ("text",), ("label", "labels", "reference", "score")),
)
_USUAL_COLUMNS = {name for layout in (*FORMATS.values(), *_UNNAMED) for name in (*layout.text, *layout.labels)}
_BY_SUFFIX = {"csv": "table", "tsv": "table", "json": "json", "jsonl": "json"}


def read_records(
    file: File, references: File | None, name: str | None, task: Task
) -> Iterator[tuple[TaskRow, TaskFormat]]:
    """Each record, with the format that tells its columns' parts once the task's own keys are laid over it."""
    container = "lines" if references else (name and FORMATS[name].container) or _container_of(file, task)
    named = FORMATS[name] if name else FORMATS.get({"story": "cnndm"}.get(container, container), TaskFormat())
    if container == "conll" and task.columns:
        named = replace(named, text=(task.columns[0],), labels=(task.columns[-1],))
    found = None
    for record in _records(file, references, container, _with_own_keys(named, task), task):
        found = found or _with_own_keys(named if named.text else _recognise(record, task), task)
        yield record, found


def _records(file: File, references: File | None, container: str, layout: TaskFormat, task: Task) -> Iterator[TaskRow]:
    match container:
        case "json" | "jsonl":
            return readers.read_json(file)
        case "parquet":
            return readers.read_parquet(file)
        case "arrow":
            return readers.read_arrow(file)
        case "conll":
            return readers.read_conll(file, task.columns)
        case "conllu":
            return readers.read_conllu(file)
        case "text":
            return readers.read_text(file)
        case "lines":
            return readers.read_lines(file, references)
        case "story":
            return readers.read_story(file)
    parts = (*layout.labels, *layout.options, *layout.mentions, *re.findall(r"\{([^{}]+)\}", layout.template or ""))
    usual = {*parts, *(() if layout.text else _USUAL_COLUMNS)}
    return readers.read_table(file, layout.columns, layout.text, usual, task.quotes)


def _container_of(file: File, task: Task) -> str:
    if file.data.startswith(b"PAR1\x15"):
        return "parquet"
    if is_arrow(file.data):
        return "arrow"
    if _BY_SUFFIX.get(file.suffix) == "json" or re.match(r'\s*(\{\s*"|\[\s*\{)', file.text):
        return "json"
    return task.container_of(file, is_table=file.suffix in _BY_SUFFIX or bool(task.columns))


def _recognise(record: TaskRow, task: Task) -> TaskFormat:
    present = {name.lower() for name in record.fields}

    def fits(layout: TaskFormat) -> bool:
        needed = (*layout.text, *layout.options, *layout.mentions)
        labels = [task.label] if task.label else layout.labels
        labelled = not task.has_label_column or any(label.lower() in present for label in labels)
        same_text = not task.text or tuple(task.text) == layout.text
        return bool(needed) and all(name.lower() in present for name in needed) and labelled and same_text

    def merit(layout: TaskFormat) -> tuple[int, int]:
        suits = 0 if not layout.kinds else 1 if task.kind in layout.kinds else -1
        return suits, len(layout.options + layout.mentions)  # A question with options is no mere labelled sentence.

    # Line-aligned files may as well be translations as summaries.
    candidates = [layout for layout in (*FORMATS.values(), *_UNNAMED) if layout.container != "story"]
    return max(filter(fits, candidates), key=merit, default=_UNNAMED[-1])


def _with_own_keys(layout: TaskFormat, task: Task) -> TaskFormat:
    return replace(layout, **task.own_columns(layout))


MOST_HELD_OUT = 2000


@dataclass
class Dataset:
    train: list[Example]
    dev: list[Example]
    tests: dict[str, list[Example]]
    labels: list[str]
    """Those of the whole training file."""
    has_unanswerable: bool
    format: TaskFormat
    in_files: dict[str, int]
    """The examples that each key's files hold, before any limit."""


def read_dataset(task: Task, key: str, inputs: Mapping[str, list[InputFile]]) -> Dataset:
    """`key` is the task's in the config, and `inputs` has the files of each of its keys."""
    read, layouts = {}, []
    for name, split in task.splits.items():
        if name != "label_names":
            with blaming(f"{key}.{name}"):
                read[name], layout = _read_split(task, name, split, inputs)
                layouts.append(layout)
    _check_apart(task, key, read)
    known = _check_labels(task, key, inputs, read) if task.has_named_labels else []
    unanswerable = isinstance(task, SupervisedTask) and task.may_abstain(key, read)
    train, dev = read.get("train", []), read.get("dev", [])
    if isinstance(task, SupervisedTask) and task.trains and not dev and (task.chooses_on_dev or unanswerable):
        train, dev = _hold_out(train, task)
        if train and not dev and isinstance(task.learning_rate, list):
            raise InputError("has too few examples to hold any out for choosing the `learning_rate`", f"{key}.train")
    if isinstance(task, TaskWithTrain) and task.train_limit:
        train = [train[index] for index in sorted(permutation(len(train), 1)[: task.train_limit])]
    tests = {name: read[f"test.{name}".rstrip(".")][: task.limit] for name in task.tests}
    data = Dataset(train, dev, tests, known, unanswerable, layouts[0], {name: len(read[name]) for name in read})
    task.check_dataset(data, key)
    return data


def _check_apart(task: Task, key: str, read: Mapping[str, list[Example]]) -> None:
    """Only a test set that is spelt as `train` is may share its rows: that asks for the score on the training set."""
    for name in (name for name in read if name.startswith("test")):
        if "dev" in read and [one.texts for one in read[name]] == [one.texts for one in read["dev"]]:
            message = f"has the same examples as `{name}`, and nothing may be chosen on those. Leave `dev` out"
            raise InputError(f"{message}, and some of `train` is held out for it", f"{key}.dev")
        scored = {(one.location, *one.texts) for one in read[name]}
        for other in ("dev", "train") if task.splits[name] != task.splits.get("train") else ("dev",):
            if shared := next((one for one in read.get(other, ()) if (one.location, *one.texts) in scored), None):
                with blaming(f"{key}.{other}"):
                    raise shared.location.error(f"this row is in both `{other}` and `{name}`")


@contextmanager
def blaming(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(str(error), error.key or key) from None


def _files(task: Task, place: str, inputs: list[InputFile]) -> list[File]:
    return [file for source in data_among(place, inputs) for file in read_files(source, task.encoding)]


def _read_split(
    task: Task, name: str, split: Split, inputs: Mapping[str, list[InputFile]]
) -> tuple[list[Example], TaskFormat]:
    files = _files(task, split.path, inputs[name])
    examples, layout = task.read_split(name, files, partial(_read_rows, task, name, split, inputs, files))
    return list(examples), layout


def _read_rows(
    task: Task, name: str, split: Split, inputs: Mapping[str, list[InputFile]], files: list[File]
) -> tuple[list[Example], TaskFormat]:
    references = _files(task, split.references, inputs[f"{name}.references"]) if split.references else []
    if references and len(references) != len(files):
        raise InputError(f"`path` has {len(files)} files, and `references` has {len(references)}")
    examples, layout = list[Example](), TaskFormat()
    for index, file in enumerate(files):
        partner, first = references[index] if references else None, len(examples)
        for record, layout in read_records(file, partner, split.format or task.format, task):
            if all(str(record[column]).strip() == value for column, value in split.where.items()):
                example = task.example(record, layout)
                example.location, example.lines = record.location, record.lines
                example.id = None if record.lines or record.find("id") is None else str(record["id"])
                examples.append(example)
        _refuse_total_row(examples[first:])
    if not examples:
        raise InputError(f"{split.path} has no examples{f' with {split.where}' if split.where else ''}")
    if not any(text.strip() for example in examples for text in (*example.texts, *example.options)):
        raise InputError(f"{split.path} has no text in any of its examples: check the columns that `text` names")
    settle_choices(examples)
    return examples, layout


def _refuse_total_row(examples: list[Example]) -> None:
    """A spreadsheet's sum under the scores would pass for an example, and outweigh all others in a correlation."""
    if len(examples) > 3 and isinstance((last := examples[-1]).label, float) and len(" ".join(last.texts).split()) < 3:
        others = [example.label for example in examples[:-1]]
        if math.isclose(last.label, sum(others)) and not min(others) <= last.label <= max(others):
            raise last.location.error("this row is the total of those above it, and no example: remove it")


def _check_labels(
    task: Task, key: str, inputs: Mapping[str, list[InputFile]], read: dict[str, list[Example]]
) -> list[str]:
    with blaming(f"{key}.label_names"):
        names = task.label_names
        if isinstance(names, Split):
            files = _files(task, names.path, inputs["label_names"])
            names = {old: new for file in files for old, new in readers.read_names(file).items()}
    usual = usual_spellings(read.values(), [*names, *names.values(), *task.stated_labels])
    for renaming in filter(None, [{old: new for old, new in usual.items() if task.may_respell(new)}, names]):
        for examples in read.values():
            rename(examples, renaming)
    known = task.stated_labels or labels_of(read.get("train", []))
    first = next(iter(read.values()))[0]
    for name, examples in read.items():
        with blaming(f"{key}.{name}"):
            if odd := next((one for one in examples if type(one.label) is not type(first.label)), None):
                raise odd.location.error("either every example has a list of labels, or none has")
            if name == "train":
                task.check_train(examples)
            if known:
                check_known(examples, known, "`choices`" if task.stated_labels else "the training file")
    if task.trains and len(known) < 2 and not isinstance(first.label, list):
        raise InputError(f"every example has the label '{known[0]}', so there is nothing to learn", f"{key}.train")
    return known


def _hold_out(examples: list[Example], task: SupervisedTask) -> tuple[list[Example], list[Example]]:
    """The same for every seed. The examples of one `split_group` stay together."""
    wanted = min(int(task.dev_share * min(len(examples), task.train_limit or len(examples))), MOST_HELD_OUT)
    groups: dict[tuple[str, ...], list[int]] = {}
    for index, example in enumerate(examples):
        groups.setdefault(task.split_group(example), []).append(index)
    members, held = list(groups.values()), set[int]()
    for group in permutation(len(members), 0)[:-1]:
        if len(held) >= wanted:
            break
        held.update(members[group])
    return [one for at, one in enumerate(examples) if at not in held], [examples[at] for at in sorted(held)]
