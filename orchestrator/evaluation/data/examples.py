"""Turns a record into the example that a kind of task needs, or says what is wrong with it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from orchestrator.config.evaluate import TaskConfig
from orchestrator.evaluation.data.files import Record, Spot
from orchestrator.evaluation.data.formats import Format

_SURROGATE = re.compile("[\ud800-\udfff]")
_SPAN = re.compile(r"\s*\[\s*(\d{1,12})\s*,\s*(\d{1,12})\s*\]\s*")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


@dataclass
class Example:
    texts: list[str]
    """One text or a pair. For tagging, the words."""
    label: Any = None
    """A name, a list of names, a number, an option's index or a list of right answers."""
    options: list[str] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)
    """Of the mentions or the answers, in characters of the last text."""
    spot: Spot = field(default=Spot("", 0))
    lines: list[int] = field(default_factory=list)
    id: str | None = None


def example_of(record: Record, layout: Format, task: TaskConfig) -> Example:
    example = _MAKERS[task.kind](record, layout, task)
    example.spot, example.lines = record.spot, record.lines
    example.id = None if record.lines or record.find("id") is None else str(record["id"])
    return example


def _text(value: Any, record: Record, column: str) -> str:
    if isinstance(value, list):
        return " ".join(_text(part, record, column).strip() for part in value)
    if isinstance(value, dict) or value is None:
        raise record.spot.fault(f"'{column}' should be text, not {value!r:.40}")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if _SURROGATE.search(text):
        raise record.spot.fault(f"'{column}' holds half of a character (a lone surrogate)")
    return text


def _texts(record: Record, layout: Format, count: int | None = None) -> list[str]:
    if count and len(layout.text) != count:
        raise record.spot.fault(
            f"this kind of task reads {count} column(s) of text, not {list(layout.text)}: set `text`"
        )
    return [_text(record[column], record, column) for column in layout.text]


def _label(record: Record, layout: Format) -> Any:
    return record[next((name for name in layout.labels if record.find(name) is not None), layout.labels[0])]


def _name(value: Any, record: Record) -> str:
    if isinstance(value, list | dict):
        raise record.spot.fault(f"the label should be one name or number, not {value!r:.40}")
    if not (name := _text(value, record, "label").strip()):
        raise record.spot.fault("the label is empty")
    return name


def _classification(record: Record, layout: Format, task: TaskConfig) -> Example:
    return Example(_texts(record, layout), _name(_label(record, layout), record))


def _regression(record: Record, layout: Format, task: TaskConfig) -> Example:
    texts, spelling = _texts(record, layout), _name(_label(record, layout), record)
    try:
        # A decimal comma, unless it may as well part thousands.
        score = float(re.sub(r"^(-?\d+),(?!\d{3}$)(\d+)$", r"\1.\2", spelling))
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise record.spot.fault(f"the label {spelling!r:.40} is no number such as 2.5")
    return Example(texts, score)


def _choice(record: Record, layout: Format, texts: list[str]) -> Example:
    values = [record[column] for column in layout.options or ("options",)]
    listed = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    options = [_text(value, record, "options") for value in listed]
    if len(options) < 2:
        raise record.spot.fault("there should be two options or more: set `options`")
    name = _name(_label(record, layout), record)
    ways = {
        "the option itself": [option.strip() for option in options],
        "a letter": list("ABCDEFGHIJ"[: len(options)]),
        "an index from 0": list(map(str, range(len(options)))),
    }
    readings = {way: spellings.index(name) for way, spellings in ways.items() if name in spellings}
    if not readings:
        raise record.spot.fault(f"the label {name!r:.40} is no option, no letter of one, and no index from 0")
    return Example(texts, readings, options)


def settle_choices(examples: list[Example]) -> None:
    """Where options are numbers or letters, a label can be read in two ways. The whole split shows which is meant."""
    chosen = [example for example in examples if example.options]
    ways = list(chosen[0].label) if chosen else []
    for example in chosen:
        if not (left := [way for way in ways if way in example.label]):
            raise example.spot.fault(f"the label is {next(iter(example.label))}, and earlier ones are {ways[0]}")
        ways = left
    for example in chosen:
        if len({example.label[way] for way in ways}) > 1:
            raise example.spot.fault(f"every label may be {' or '.join(ways)}. Write them so that only one fits")
        example.label = example.label[ways[0]]


def _answers(record: Record, layout: Format) -> list[tuple[str, Any]]:
    """Each answer with its offset, from SQuAD's list of objects, an object of lists, or plain text."""
    value = _label(record, layout)
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        starts = value.get("answer_start")
        starts = starts if isinstance(starts, list) else []
        value = [{"text": text, "answer_start": (starts[at:] or [None])[0]} for at, text in enumerate(value["text"])]
    entries = value if isinstance(value, list) else [value]
    start = record.find("answer_start")
    pairs = [(one.get("text"), one.get("answer_start")) if isinstance(one, dict) else (one, start) for one in entries]
    return [(_text(text, record, "answers"), start) for text, start in pairs if text != ""]


def _offset(given: Any) -> int:
    """-1 for what is none. A spreadsheet or pandas may have made 7 into 7.0."""
    whole = re.fullmatch(r"(\d{1,12})(\.0*)?", str(given))
    return int(whole[1]) if whole else -1


def _question(record: Record, layout: Format, task: TaskConfig) -> Example:
    (question, passage), answers, spans = _texts(record, layout, 2), _answers(record, layout), []
    if answers and record.find("is_impossible") is True:
        raise record.spot.fault("the question is marked as impossible, and has an answer too")
    for text, given in answers:
        start = passage.find(text) if given is None else _offset(given)
        if start < 0 or passage[start : start + len(text)] != text:
            there = f"is not at offset {given}, where the passage has {passage[max(start, 0) :][: len(text)]!r:.60}"
            raise record.spot.fault(f"the answer {text!r:.60} {'is not in the passage' if given is None else there}")
        spans.append((start, start + len(text)))
    return Example([question, passage], [text for text, _ in answers], spans=spans)


def _tagging(record: Record, layout: Format, task: TaskConfig) -> Example:
    words, tags = record[layout.text[0]], _label(record, layout)
    if not (isinstance(words, list) and isinstance(tags, list) and len(words) == len(tags) > 0):
        raise record.spot.fault("the words and the tags should be two lists of one length")
    is_unnamed = "ner_tags" in record.fields and tags is record.fields["ner_tags"] and isinstance(tags[0], int)
    if is_unnamed and task.trains and not (task.label_names or task.metrics):
        raise record.spot.fault("the tags are numbers, in which no entity can be seen: set `label_names`")
    return Example([_text(word, record, "word") for word in words], [_name(tag, record) for tag in tags])


def _relation(record: Record, layout: Format, task: TaskConfig) -> Example:
    (text,), label, spans = _texts(record, layout, 1), _label(record, layout), []
    for column in layout.mentions or ("head", "tail"):
        mention = record[column]
        if isinstance(mention, str) and mention not in text and (spelt := _SPAN.fullmatch(mention)):
            mention = [int(spelt[1]), int(spelt[2])]
        elif isinstance(mention, str):
            whole = [found.span() for found in re.finditer(rf"(?<!\w){re.escape(mention)}(?!\w)", text)]
            places = whole or [found.span() for found in re.finditer(re.escape(mention), text)]
            if len(places) != 1:
                raise record.spot.fault(f"{mention!r:.40} is in the text {len(places)} times: give its [start, end]")
            mention = list(places[0])
        is_span = isinstance(mention, list) and list(map(type, mention)) == [int, int]
        if not (is_span and 0 <= mention[0] < mention[1] <= len(text)):
            raise record.spot.fault(f"'{column}' is {mention!r:.40}, which is no span of {len(text)} characters")
        spans.append((mention[0], mention[1]))
    names = [_name(one, record) for one in label] if isinstance(label, list) else _name(label, record)
    return Example([text], names, spans=spans)


def _document(record: Record, layout: Format, task: TaskConfig) -> Example:
    return Example([" ".join(_texts(record, layout))])


def _last_word(record: Record, layout: Format, task: TaskConfig) -> Example:
    context, _, word = " ".join(_texts(record, layout)).rstrip().rpartition(" ")
    if not context.strip():
        raise record.spot.fault("there is no text before the last word")
    return Example([context], word)


def _prompt(record: Record, layout: Format, task: TaskConfig) -> Example:
    def fill(match: re.Match[str]) -> str:
        return _text(record[match[1]], record, match[1]) if match[1] else match[0][0]

    prompt = _PLACEHOLDER.sub(fill, layout.template) if layout.template else " ".join(_texts(record, layout))
    if task.choices:
        return Example([prompt], _name(_label(record, layout), record))
    if layout.options:
        return _choice(record, layout, [prompt])
    return Example([prompt], [text.strip() for text, _ in _answers(record, layout)] or [""])


_MAKERS: dict[str, Callable[[Record, Format, TaskConfig], Example]] = {
    "classification": _classification,
    "regression": _regression,
    "multiple_choice": lambda record, layout, task: _choice(record, layout, _texts(record, layout)),
    "question_answering": _question,
    "tagging": _tagging,
    "relation": _relation,
    "perplexity": _document,
    "last_word": _last_word,
    "prompt": _prompt,
}
