"""All the examples of a task, checked and cut into what trains, what chooses and what is scored."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from orchestrator.config.evaluate import Split, TaskConfig
from orchestrator.data.sampling import permutation
from orchestrator.errors import InputError
from orchestrator.evaluation.data import labels
from orchestrator.evaluation.data.examples import Example, example_of, settle_choices
from orchestrator.evaluation.data.files import File, data_among, read_files
from orchestrator.evaluation.data.formats import Format, read_records
from orchestrator.evaluation.metrics import is_entity_tag
from orchestrator.store.inputs import InputFile

MOST_HELD_OUT = 2000


@dataclass
class Dataset:
    train: list[Example]
    dev: list[Example]
    tests: dict[str, list[Example]]
    labels: list[str]
    """Those of the whole training file."""
    has_unanswerable: bool
    format: Format
    in_files: dict[str, int]
    """The examples that each key's files hold, before any limit."""


def has_named_labels(task: TaskConfig) -> bool:
    return task.kind in ("classification", "tagging", "relation") or bool(task.choices)


def read_dataset(task: TaskConfig, key: str, inputs: Mapping[str, list[InputFile]]) -> Dataset:
    """`key` is the task's in the config, and `inputs` has the files of each of its keys."""
    read, layouts = {}, []
    for name, split in task.splits.items():
        if name != "label_names":
            with blaming(f"{key}.{name}"):
                read[name], layout = _read_split(task, name, split, inputs)
                layouts.append(layout)
    _check_apart(task, key, read)
    known = _check_labels(task, key, inputs, read) if has_named_labels(task) else []
    unanswerable = task.kind == "question_answering" and _may_abstain(key, read)
    train, dev = read.get("train", []), read.get("dev", [])
    if task.trains and not dev and (task.epochs > 1 or unanswerable):
        train, dev = _hold_out(train, task)
    if task.train_limit:
        train = [train[index] for index in sorted(permutation(len(train), 1)[: task.train_limit])]
    if task.shots > len(train):
        raise InputError(f"is more than the {len(train)} examples of `train`", f"{key}.shots")
    tests = {name: read[f"test.{name}".rstrip(".")][: task.limit] for name in task.tests}
    return Dataset(train, dev, tests, known, unanswerable, layouts[0], {name: len(read[name]) for name in read})


def _check_apart(task: TaskConfig, key: str, read: Mapping[str, list[Example]]) -> None:
    """Only a test set that is spelt as `train` is may share its rows: that asks for the score on the training set."""
    for name in (name for name in read if name.startswith("test")):
        if "dev" in read and [one.texts for one in read[name]] == [one.texts for one in read["dev"]]:
            message = f"has the same examples as `{name}`, and nothing may be chosen on those. Leave `dev` out"
            raise InputError(f"{message}, and some of `train` is held out for it", f"{key}.dev")
        scored = {(one.spot, *one.texts) for one in read[name]}
        for other in ("dev", "train") if task.splits[name] != task.train else ("dev",):
            if shared := next((one for one in read.get(other, ()) if (one.spot, *one.texts) in scored), None):
                with blaming(f"{key}.{other}"):
                    raise shared.spot.fault(f"this row is in both `{other}` and `{name}`")


def _may_abstain(key: str, read: Mapping[str, list[Example]]) -> bool:
    """Whether questions may have no answer. The test sets say so only where no other split can."""
    lacking = {name: any(not one.label for one in part) for name, part in read.items()}
    if taught := [lacking[name] for name in ("train", "dev") if name in read]:
        return any(taught)
    if len(set(lacking.values())) > 1:
        raise InputError("only some of these sets have questions with no answer: make them two tasks", f"{key}.test")
    return any(lacking.values())


@contextmanager
def blaming(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(str(error), error.key or key) from None


def _files(task: TaskConfig, place: str, inputs: list[InputFile]) -> list[File]:
    return [file for source in data_among(place, inputs) for file in read_files(source, task.encoding)]


def _read_split(
    task: TaskConfig, name: str, split: Split, inputs: Mapping[str, list[InputFile]]
) -> tuple[list[Example], Format]:
    files = _files(task, split.path, inputs[name])
    references = _files(task, split.references, inputs[f"{name}.references"]) if split.references else []
    if references and len(references) != len(files):
        raise InputError(f"`path` has {len(files)} files, and `references` has {len(references)}")
    examples, layout = [], Format()
    for index, file in enumerate(files):
        partner = references[index] if references else None
        for record, layout in read_records(file, partner, split.format or task.format, task):
            if all(str(record[column]).strip() == value for column, value in split.where.items()):
                examples.append(example_of(record, layout, task))
    if not examples:
        raise InputError(f"{split.path} has no examples{f' with {split.where}' if split.where else ''}")
    settle_choices(examples)
    return examples, layout


def _check_labels(
    task: TaskConfig, key: str, inputs: Mapping[str, list[InputFile]], read: dict[str, list[Example]]
) -> list[str]:
    with blaming(f"{key}.label_names"):
        names = task.label_names
        if isinstance(names, Split):
            files = _files(task, names.path, inputs["label_names"])
            names = {old: new for file in files for old, new in labels.read_names(file).items()}
    _respell(task, read, [*names, *names.values(), *task.choices])
    for examples in read.values() if names else ():
        labels.rename(examples, names)
    known = list(task.choices) or labels.labels_of(read.get("train", []))
    first = next(iter(read.values()))[0]
    for name, examples in read.items():
        with blaming(f"{key}.{name}"):
            if odd := next((one for one in examples if type(one.label) is not type(first.label)), None):
                raise odd.spot.fault("either every example has a list of labels, or none has")
            if task.columns and task.kind == "classification" and name == "train":
                labels.check_not_a_header(examples)
            if task.kind == "tagging" and task.metrics != ["accuracy"] and name == "train":
                labels.check_one_scheme(examples)
            if known:
                labels.check_known(examples, known, "`choices`" if task.choices else "the training file")
    if task.trains and len(known) < 2 and not isinstance(first.label, list):
        raise InputError(f"every example has the label '{known[0]}', so there is nothing to learn", f"{key}.train")
    for role, label in {"positive": task.positive, "negative": task.negative}.items():
        if label and known and label not in known:
            raise InputError(f"'{label}' is none of the labels: {', '.join(known[:20])}", f"{key}.{role}")
    return known


def _respell(task: TaskConfig, read: dict[str, list[Example]], stated: Collection[str]) -> None:
    spellings = labels.usual_spellings(read.values(), stated)
    if task.kind == "tagging":  # In some sets of morphological tags, each letter's case has a meaning.
        spellings = {name: usual for name, usual in spellings.items() if is_entity_tag(usual)}
    for examples in read.values() if spellings else ():
        labels.rename(examples, spellings)


def _hold_out(examples: list[Example], task: TaskConfig) -> tuple[list[Example], list[Example]]:
    """The same for every seed. Questions on one passage stay together, and so do copies of one example."""
    wanted = min(int(task.dev_share * min(len(examples), task.train_limit or len(examples))), MOST_HELD_OUT)
    groups: dict[tuple[str, ...], list[int]] = {}
    for index, example in enumerate(examples):
        groups.setdefault(tuple(example.texts[task.kind == "question_answering" :]), []).append(index)
    members, held = list(groups.values()), set[int]()
    for group in permutation(len(members), 0)[:-1]:
        if len(held) >= wanted:
            break
        held.update(members[group])
    return [one for at, one in enumerate(examples) if at not in held], [examples[at] for at in sorted(held)]
