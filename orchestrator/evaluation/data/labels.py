"""The labels of a task: their order, their renaming, and their match with those of a model."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from orchestrator.errors import InputError
from orchestrator.evaluation.data.examples import Example
from orchestrator.evaluation.data.files import File, Spot
from orchestrator.evaluation.data.nested import parse
from orchestrator.evaluation.metrics import are_entity_tags, is_entity_tag

_SHOWN = 12


def names_in(example: Example) -> list[str]:
    return example.label if isinstance(example.label, list) else [example.label]


def _occurrences(examples: Iterable[Example]) -> Iterator[tuple[str, Spot]]:
    for example in examples:
        for index, name in enumerate(names_in(example)):
            yield name, example.spot._replace(line=example.lines[index]) if example.lines else example.spot


def labels_of(examples: Iterable[Example]) -> list[str]:
    """Integers come in their own order, so that label 10 is a model's output 10."""
    names = {name for example in examples for name in names_in(example)}
    return sorted(names, key=lambda name: (0, int(name), name) if _is_index(name.removeprefix("-")) else (1, 0, name))


def check_known(examples: Sequence[Example], known: Collection[str], whose: str, remedy: str = "") -> None:
    if set(labels_of(examples)) <= set(known):
        return
    name, spot = next((name, spot) for name, spot in _occurrences(examples) if name not in known)
    shown = ", ".join(f"{label:.30}" for label in list(known)[:_SHOWN]) + ", …" * (len(known) > _SHOWN)
    raise spot.fault(f"the label {name!r:.40} is not among those of {whose} ({shown}){remedy}")


def check_not_a_header(examples: Sequence[Example]) -> None:
    """With `columns`, a title or a header that has other names would pass for an example of a class of its own."""
    counts = Counter(name for example in examples for name in names_in(example))
    first = examples[0]
    once = [name for name, count in counts.items() if count == 1]
    if once and once == [one.label for one in examples[: len(once)]] and len(examples) > 5 * len(counts):
        remedy = "If it is a title or a header, leave out `columns` and use its names; if not, move the row down"
        raise first.spot.fault(f"only this first row has the label {first.label!r:.40}. {remedy}")


def check_one_scheme(examples: Sequence[Example]) -> None:
    """One slip among entity tags would turn their F1 into an accuracy, which all the `O` flatter."""
    counts = Counter(name for example in examples for name in names_in(example))
    odd = [name for name in counts if not is_entity_tag(name)]
    if odd and are_entity_tags(list(counts.keys() - odd)) and 2 * sum(map(counts.__getitem__, odd)) < counts.total():
        name, spot = next((name, spot) for name, spot in _occurrences(examples) if name in odd)
        remedy = "Mend it or rename it in `label_names`; if these are no entities, set `metrics: accuracy`"
        raise spot.fault(f"the tag {name!r:.40} is unlike the others, such as O, B-X and I-X. {remedy}")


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


def read_names(file: File) -> dict[str, str]:
    """A JSON mapping from labels to names, or to lists that start with the name, as FewRel's is."""
    stored = parse(file)
    if isinstance(stored, dict):
        names = {label: value[0] if isinstance(value, list) and value else value for label, value in stored.items()}
        if all(isinstance(name, str) for name in names.values()):
            return names
    raise InputError(f"{file.name} should hold one JSON object that maps labels to names")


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
        spot = next(spot for name, spot in _occurrences(examples) if name == spellings[-1])
        raise spot.fault(f"the labels {spellings} would all be the model's '{twice}'. Say so with `label_names`")
    return found


def _is_index(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 19
