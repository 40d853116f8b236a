"""JSON and JSON Lines. The data sets that nest their examples are known by their shape, and laid out flat."""

from __future__ import annotations

import bisect
import json
import json.scanner
import re
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.corpus.sources.tables import find_field
from orchestrator.evaluation.data.files import File, Record, Spot

_WRAPPERS = ("data", "examples", "records", "rows", "items")


class _Located(dict[str, Any]):
    line = 0


def read_json(file: File) -> Iterator[Record]:
    for value, spot in _values(file):
        for number, entry in enumerate(value if isinstance(value, list) else [value], 1):
            where = _spot_of(entry, spot, f"entry {number}" if isinstance(value, list) else "")
            if not isinstance(entry, dict):
                raise where.fault(f"an example should be a JSON object, not {entry!r:.40}")
            shape, unfold = next(((name, unfold) for name, fits, unfold in _SHAPES if fits(entry)), ("", None))
            try:
                yield from unfold(entry, where) if unfold else [Record(entry, where)]
            except KeyError as error:
                raise where.fault(f"it looks like {shape}, but lacks {error}") from None
            except (TypeError, ValueError, IndexError, AttributeError) as error:
                raise where.fault(f"it looks like {shape}, but is laid out otherwise: {error}") from None


def parse(file: File) -> Any:
    """A whole file, whose objects know their lines."""
    decoder: Any = json.JSONDecoder()
    breaks = [match.start() for match in re.finditer("\n", file.text.rstrip())]

    def parse_object(start: tuple[str, int], *options: Any) -> tuple[_Located, int]:
        fields, end = plain_object(start, *options)
        located = _Located(fields)
        located.line = bisect.bisect_left(breaks, start[1] - 1) + 1
        return located, end

    if breaks:  # Only the slower scanner, in Python, can be told to keep places.
        plain_object, decoder.parse_object = decoder.parse_object, parse_object
        decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return _decode(decoder.decode, file.text, Spot(file.name, 1))


def _values(file: File) -> Iterator[tuple[Any, Spot]]:
    lines = [(Spot(file.name, number), line) for number, line in enumerate(file.lines, 1) if line.strip()]
    if len(lines) > 1 and re.fullmatch(r"\s*\{.*\}\s*", lines[0][1]):
        yield from ((_decode(json.loads, line, spot), spot) for spot, line in lines)
    elif lines:
        yield _unwrapped(parse(file)), lines[0][0]


def _unwrapped(document: Any) -> Any:
    """The examples in an object such as `{"data": [...]}`."""
    if not isinstance(document, dict) or any(fits(document) for _, fits, _ in _SHAPES):
        return document
    lists = (find_field(document, name) for name in _WRAPPERS)
    return next((entries for entries in lists if _first_has(entries)), document)


def _decode(decode: Callable[[str], Any], text: str, start: Spot) -> Any:
    try:
        return decode(text)
    except json.JSONDecodeError as error:
        spot = start._replace(line=start.line + error.lineno - 1)
        raise spot.fault(f"it is not valid JSON, at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError):
        raise start.fault("the JSON is nested too deeply, or has a number that is too long") from None


def _spot_of(entry: Any, outer: Spot, part: str) -> Spot:
    return Spot(outer.file, getattr(entry, "line", outer.line), part)


def _squad(document: dict[str, Any], spot: Spot) -> Iterator[Record]:
    for article in document["data"]:
        for paragraph in article["paragraphs"]:
            for entry in paragraph["qas"]:
                fields = {"title": article.get("title"), "context": paragraph["context"], **entry}
                yield Record(fields, _spot_of(entry, spot, f"question {entry.get('id', '')}".strip()))


def _coqa(document: dict[str, Any], spot: Spot) -> Iterator[Record]:
    for story in document["data"]:
        dialogue = ""
        answer_sets = [story["answers"], *story.get("additional_answers", {}).values()]
        for turn, (question, *answers) in enumerate(zip(story["questions"], *answer_sets, strict=True), 1):
            name, texts = f"{story.get('id', '')}/{turn}", [answer["input_text"] for answer in answers]
            fields = {"id": name, "story": story["story"], "dialogue": dialogue, "question": question["input_text"]}
            yield Record(fields | {"answers": texts}, _spot_of(question, spot, f"turn {name}"))
            dialogue += f"Q: {question['input_text']}\nA: {texts[0]}\n"


def _race(passage: dict[str, Any], spot: Spot) -> Iterator[Record]:
    for row in zip(passage["questions"], passage["options"], passage["answers"], strict=True):
        yield Record(dict(zip(("question", "options", "answer"), row, strict=True), article=passage["article"]), spot)


def _commonsenseqa(entry: dict[str, Any], spot: Spot) -> Iterator[Record]:
    choices = {choice["label"]: choice["text"] for choice in entry["question"]["choices"]}
    if entry["answerKey"] not in choices:
        raise spot.fault(f"the answer {entry['answerKey']!r:.20} is none of {', '.join(choices)}")
    fields = {"stem": entry["question"]["stem"], "options": list(choices.values())}
    yield Record(entry | fields | {"label": list(choices).index(entry["answerKey"])}, spot)


def _fewrel(document: dict[str, Any], spot: Spot) -> Iterator[Record]:
    for relation, entries in document.items():
        for number, entry in enumerate(entries, 1):
            head, tail = ((entry[role][2][0][0], entry[role][2][0][-1]) for role in "ht")
            where = _spot_of(entry, spot, f"example {number} of {relation}")
            yield _between_words(entry["tokens"], head, tail, {"relation": relation}, where)


def _tacred(entry: dict[str, Any], spot: Spot) -> Iterator[Record]:
    head, tail = ((entry[f"{role}_start"], entry[f"{role}_end"]) for role in ("subj", "obj"))
    yield _between_words(entry["token"], head, tail, entry, spot)


def _between_words(words: list[str], head: Any, tail: Any, fields: dict[str, Any], spot: Spot) -> Record:
    """`head` and `tail` are each a mention's first and last word."""
    spans = {}
    for role, (first, last) in {"head": head, "tail": tail}.items():
        if not 0 <= first <= last < len(words):
            raise spot.fault(f"the {role} is at words {first} to {last}, and the sentence has {len(words)}")
        spans[role] = [len(" ".join([*words[:first], ""])), len(" ".join(words[: last + 1]))]
    return Record(fields | spans | {"text": " ".join(words)}, spot)


def _openentity(entry: dict[str, Any], spot: Spot) -> Iterator[Record]:
    yield Record(entry | {"entity": [entry["start"], entry["end"]]}, spot)


def _first_has(entries: Any, *keys: str) -> bool:
    return isinstance(entries, list) and bool(entries) and _has(entries[0], *keys)


def _has(entry: Any, *keys: str) -> bool:
    return isinstance(entry, dict) and all(key in entry for key in keys)


_SHAPES: list[tuple[str, Callable[[Any], bool], Callable[[Any, Spot], Iterator[Record]]]] = [
    ("SQuAD", lambda entry: _first_has(entry.get("data"), "paragraphs"), _squad),
    ("CoQA", lambda entry: _first_has(entry.get("data"), "story", "questions"), _coqa),
    ("RACE", lambda entry: _has(entry, "article", "questions", "options"), _race),
    ("CommonsenseQA", lambda entry: _has(entry.get("question"), "stem", "choices"), _commonsenseqa),
    ("FewRel", lambda entry: _first_has(next(iter(entry.values()), None), "tokens", "h", "t"), _fewrel),
    ("TACRED", lambda entry: _has(entry, "token", "subj_start", "obj_start"), _tacred),
    ("Open Entity", lambda entry: _has(entry, "sent", "start", "end"), _openentity),
]
