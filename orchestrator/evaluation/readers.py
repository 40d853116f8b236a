"""Reads a task's files into records that know their line: tables, JSON, CoNLL and plain text."""

from __future__ import annotations

import bisect
import io
import json
import json.scanner
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import IO, Any

import pyarrow
from pyarrow import parquet

from orchestrator.corpus.sources.decoding import (
    codec_of,
    decompress,
    file_charset,
    is_binary,
    is_tar,
    is_zip,
    look_ahead,
    marked_charset,
    read_chunks,
    tar_members,
    zip_members,
)
from orchestrator.corpus.sources.formats.columnar import read_batches
from orchestrator.corpus.sources.records import Damage, Truncated, Unreadable
from orchestrator.corpus.sources.tables import Row, TableLayout, find_field, find_layout, read_rows
from orchestrator.errors import InputError
from orchestrator.evaluation.examples import RowLocation, TaskRow
from orchestrator.store.filesystem import without_secrets
from orchestrator.store.inputs import HELD_OUT, InputFile, choose_files, open_input, why_not_data

MOST_BYTES = 1 << 30
"""Of one file, once unpacked. A task is held in memory."""


@dataclass
class File:
    name: str
    data: bytes
    encoding: str | None = None

    @property
    def suffix(self) -> str:
        return re.sub(r"\.(gz|zst|bz2|xz)$", "", self.name.lower()).rpartition(".")[2]

    @property
    def is_story(self) -> bool:
        return bool(_HIGHLIGHT.search(self.text))

    @cached_property
    def text(self) -> str:
        """With every line ending as a line feed."""
        stated = marked_charset(self.data) or self.encoding
        if stated in (None, "utf-8") and is_binary(self.data):
            raise InputError(f"{self.name} is not text. Save a spreadsheet as CSV")
        try:
            encoding = stated or file_charset(self.data) or "utf-8"
            # Python's csv module ends lines with \r\r\n on Windows, unless it is told not to.
            return re.sub(r"\r{1,2}\n|\r", "\n", self.data.decode(encoding).removesuffix("\x1a"))
        except Unreadable as error:
            raise InputError(f"{self.name}: {error}") from None
        except UnicodeDecodeError as error:
            location = RowLocation(self.name, self.data.count(b"\n", 0, error.start) + 1)
            raise location.error(f"it is not in {encoding}. Set the task's `encoding`, such as iso-8859-1") from None

    @cached_property
    def lines(self) -> list[str]:
        """Without the blank ones at the end. Unicode's other line breaks are part of a line."""
        lines = self.text.split("\n")
        while lines and not lines[-1].strip():
            lines.pop()
        return lines


def read_files(source: InputFile, encoding: str | None) -> list[File]:
    """The file itself, or those in it if it is a ZIP or tar archive."""
    name = without_secrets(source.url)
    try:
        with open_input(source.url, wait=True) as stream:
            data = _unpacked(name, stream, MOST_BYTES)
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or error}") from None
    if not source.is_unchanged():
        raise InputError(f"{name} has changed since this run began")
    if not (is_zip(data) or is_tar(data)):
        return [File(name, data, encoding)]
    files, passed_over, room = {}, {}, MOST_BYTES
    try:
        for member, content in (zip_members if is_zip(data) else tar_members)(io.BytesIO(data)):
            if reason := why_not_data(member):
                passed_over[member] = reason
            if reason in (None, HELD_OUT):
                files[member] = File(f"{name}/{member}", _unpacked(name, content, room), encoding)
                room -= len(files[member].data)
    except (Truncated, Unreadable) as error:
        raise InputError(f"{name}: {getattr(error, 'cause', error)}") from None
    _check_one_split(name, passed_over, len(files))
    return [files[member] for member in sorted(files)]


def data_among(pattern: str, found: list[InputFile]) -> list[InputFile]:
    """Without a folder's README, licence and the like."""
    choice = choose_files(pattern, found)
    held_out = tuple(f"/{name}" for name, reason in choice.passed_over.items() if reason == HELD_OUT)
    _check_one_split(pattern, choice.passed_over, len(choice.files) + len(held_out))
    return choice.files or [file for file in found if file.url.endswith(held_out)]


def _check_one_split(place: str, passed_over: dict[str, str], files: int) -> None:
    held_out = [name for name, reason in passed_over.items() if reason == HELD_OUT]
    splits = {re.sub(r"\d+-of-.*", "", name) for name in held_out}
    if held_out and (len(splits) > 1 or files > len(held_out)):
        raise InputError(
            f"{place} holds several splits, of which one is {held_out[0]}: name one split's folder or files"
        )


def _unpacked(name: str, stream: IO[bytes], room: int) -> bytes:
    magic, blocks = look_ahead(read_chunks(stream), 16)
    data = bytearray()
    for block in decompress(blocks, codec) if (codec := codec_of(magic)) else blocks:
        if not isinstance(block, bytes):
            raise InputError(f"{name} is damaged: {block.cause}")
        data += block
        if len(data) > room:
            raise InputError(f"{name} holds more than {MOST_BYTES >> 30} GiB, the most that a task's file may")
    return bytes(data)


# Tables: CSV, TSV, Parquet and Arrow.

MORE_COLUMNS = "..."
"""As the last of `columns`, it lets a row have more cells than are named."""

_DIGITS = re.compile(r"\d+")
_NO_QUOTES = "If quotes are part of the text, set `quotes: false`"

Rows = list[Row]


def read_table(
    file: File, columns: Sequence[str], wanted: Sequence[str], usual: Collection[str], quotes: bool | None
) -> Iterator[TaskRow]:
    """`columns` names the cells, unless there is a header: one with those names, or with all that are `wanted`.

    `usual` are further names by which a header is told from the title rows above it.
    """
    open_ended = list(columns[-1:]) == [MORE_COLUMNS]
    names = list(columns[: len(columns) - open_ended])
    expected = {name.casefold() for name in (*usual, *wanted, *names)} - {"_"}

    def known_names(cells: list[str]) -> int:
        folded = {cell.casefold() for cell in cells}
        is_header = any(group and {name.casefold() for name in group} - {"_"} <= folded for group in (wanted, names))
        return len(folded & expected) if is_header or not names else 0

    if (layout := find_layout(file.lines, known_names, len(names) or None)) is None:
        return
    rows = _rows(file, layout, quotes)
    if layout.is_known or not names:
        names, open_ended, header = list(layout.first), False, RowLocation(file.name, rows.pop(0)[0])
        if twice := [name for name in names if name.casefold() in expected and names.count(name) > 1]:
            raise header.error(f"two columns are called '{twice[0]}'")
        TaskRow(dict.fromkeys(names, ""), header).require(wanted)
        while not names[-1]:  # A spreadsheet's empty columns.
            names.pop()
    else:
        names = [""] * layout.margin(len(names)) + names
    for line, cells in rows:
        location = RowLocation(file.name, line)
        if len(cells) < len(names) or (not open_ended and any(map(str.strip, cells[len(names) :]))):
            hint = f". End `columns` with '{MORE_COLUMNS}' to allow more" * (bool(columns) and len(cells) > len(names))
            raise location.error(f"the row has {len(cells)} cells, and the table has {len(names)} columns{hint}")
        yield TaskRow(dict(zip(names, cells, strict=False)), location)


def read_parquet(file: File) -> Iterator[TaskRow]:
    try:
        return _numbered(file, parquet.read_table(pyarrow.BufferReader(file.data)).to_pylist())
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{file.name} cannot be read as Parquet: {error}") from None


def read_arrow(file: File) -> Iterator[TaskRow]:
    try:
        return _numbered(
            file, [row for batch in read_batches(io.BytesIO(file.data), file.data) for row in batch.to_pylist()]
        )
    except Truncated as error:
        raise InputError(f"{file.name}: {error.cause}") from None


def _numbered(file: File, rows: list[dict[str, Any]]) -> Iterator[TaskRow]:
    return (TaskRow(row, RowLocation(file.name, number)) for number, row in enumerate(rows, 1))


def _rows(file: File, layout: TableLayout, quotes: bool | None) -> Rows:
    rows = []
    for line, cells in read_rows(file.lines, layout, quotes):
        if isinstance(cells, Damage):
            raise RowLocation(file.name, line).error(f"{cells.cause}. {_NO_QUOTES}")
        rows.append((line, cells))
    if quotes is None:
        plain = [(number, line.split(layout.delimiter)) for number, line in enumerate(file.lines, 1)]
        _refuse_swallowed_rows(file, rows, plain)
    return rows


def _refuse_swallowed_rows(file: File, rows: Rows, plain: Rows) -> None:
    """Two stray quotes make one cell of all that lies between them. Its lines give it away: each has a row's edge."""

    @cache
    def values_at(edge: int) -> set[str]:
        return {_DIGITS.sub("0", cells[edge]) for _, cells in rows if cells}

    for line, cells in rows:
        spanned = [own for _, own in plain[line - 1 : line + sum(cell.count("\n") for cell in cells)]]
        filled = [own for own in spanned if any(map(str.strip, own))]
        if len(filled) > 1 and all(len(own) >= len(cells) > 1 for own in filled):
            edges = [edge for edge in (0, -1) if "\n" not in cells[edge]]
            if any(all(_DIGITS.sub("0", own[edge]) in values_at(edge) for own in filled) for edge in edges):
                message = f"a quote joins this line to line {line + len(spanned) - 1}, though each looks like a row"
                remedy = f"{_NO_QUOTES}; if they are one row, `quotes: true`"
                raise RowLocation(file.name, line).error(f"{message}. {remedy}")


# JSON and JSON Lines. Data sets that nest their examples are recognised by their shape, and flattened.

_WRAPPERS = ("data", "examples", "records", "rows", "items")


class _Located(dict[str, Any]):
    line = 0


def read_json(file: File) -> Iterator[TaskRow]:
    for value, location in _values(file):
        for number, entry in enumerate(value if isinstance(value, list) else [value], 1):
            where = _location_of(entry, location, f"entry {number}" if isinstance(value, list) else "")
            if not isinstance(entry, dict):
                raise where.error(f"an example should be a JSON object, not {entry!r:.40}")
            shape, unfold = next(((name, unfold) for name, fits, unfold in _SHAPES if fits(entry)), ("", None))
            try:
                yield from unfold(entry, where) if unfold else [TaskRow(entry, where)]
            except KeyError as error:
                raise where.error(f"it looks like {shape}, but lacks {error}") from None
            except (TypeError, ValueError, IndexError, AttributeError) as error:
                raise where.error(f"it looks like {shape}, but is laid out otherwise: {error}") from None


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
    return _decode(decoder.decode, file.text, RowLocation(file.name, 1))


def _values(file: File) -> Iterator[tuple[Any, RowLocation]]:
    lines = [(RowLocation(file.name, number), line) for number, line in enumerate(file.lines, 1) if line.strip()]
    if len(lines) > 1 and re.fullmatch(r"\s*\{.*\}\s*", lines[0][1]):
        yield from ((_decode(json.loads, line, location), location) for location, line in lines)
    elif lines:
        yield _unwrapped(parse(file)), lines[0][0]


def _unwrapped(document: Any) -> Any:
    """The examples in an object such as `{"data": [...]}`."""
    if not isinstance(document, dict) or any(fits(document) for _, fits, _ in _SHAPES):
        return document
    lists = (find_field(document, name) for name in _WRAPPERS)
    return next((entries for entries in lists if _first_has(entries)), document)


def _decode(decode: Callable[[str], Any], text: str, start: RowLocation) -> Any:
    try:
        return decode(text)
    except json.JSONDecodeError as error:
        location = start._replace(line=start.line + error.lineno - 1)
        raise location.error(f"it is not valid JSON, at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError):
        raise start.error("the JSON is nested too deeply, or has a number that is too long") from None


def _location_of(entry: Any, outer: RowLocation, part: str) -> RowLocation:
    return RowLocation(outer.file, getattr(entry, "line", outer.line), part)


def _squad(document: dict[str, Any], location: RowLocation) -> Iterator[TaskRow]:
    for article in document["data"]:
        for paragraph in article["paragraphs"]:
            for entry in paragraph["qas"]:
                fields = {"title": article.get("title"), "context": paragraph["context"], **entry}
                yield TaskRow(fields, _location_of(entry, location, f"question {entry.get('id', '')}".strip()))


def _coqa(document: dict[str, Any], location: RowLocation) -> Iterator[TaskRow]:
    for story in document["data"]:
        dialogue = ""
        answer_sets = [story["answers"], *story.get("additional_answers", {}).values()]
        for turn, (question, *answers) in enumerate(zip(story["questions"], *answer_sets, strict=True), 1):
            name, texts = f"{story.get('id', '')}/{turn}", [answer["input_text"] for answer in answers]
            fields = {"id": name, "story": story["story"], "dialogue": dialogue, "question": question["input_text"]}
            yield TaskRow(fields | {"answers": texts}, _location_of(question, location, f"turn {name}"))
            dialogue += f"Q: {question['input_text']}\nA: {texts[0]}\n"


def _race(passage: dict[str, Any], location: RowLocation) -> Iterator[TaskRow]:
    for question, options, answer in zip(passage["questions"], passage["options"], passage["answers"], strict=True):
        fields = {"question": question, "options": options, "answer": answer, "article": passage["article"]}
        yield TaskRow(fields, location)


def _commonsenseqa(entry: dict[str, Any], location: RowLocation) -> Iterator[TaskRow]:
    choices = {choice["label"]: choice["text"] for choice in entry["question"]["choices"]}
    if entry["answerKey"] not in choices:
        raise location.error(f"the answer {entry['answerKey']!r:.20} is none of {', '.join(choices)}")
    fields = {"stem": entry["question"]["stem"], "options": list(choices.values())}
    yield TaskRow(entry | fields | {"label": list(choices).index(entry["answerKey"])}, location)


def _fewrel(document: dict[str, Any], location: RowLocation) -> Iterator[TaskRow]:
    for relation, entries in document.items():
        for number, entry in enumerate(entries, 1):
            head, tail = ((entry[role][2][0][0], entry[role][2][0][-1]) for role in "ht")
            where = _location_of(entry, location, f"example {number} of {relation}")
            yield _between_words(entry["tokens"], head, tail, {"relation": relation}, where)


def _tacred(entry: dict[str, Any], location: RowLocation) -> Iterator[TaskRow]:
    head, tail = ((entry[f"{role}_start"], entry[f"{role}_end"]) for role in ("subj", "obj"))
    yield _between_words(entry["token"], head, tail, entry, location)


def _between_words(words: list[str], head: Any, tail: Any, fields: dict[str, Any], location: RowLocation) -> TaskRow:
    """`head` and `tail` are each a mention's first and last word."""
    spans = {}
    for role, (first, last) in {"head": head, "tail": tail}.items():
        if not 0 <= first <= last < len(words):
            raise location.error(f"the {role} is at words {first} to {last}, and the sentence has {len(words)}")
        spans[role] = [len(" ".join([*words[:first], ""])), len(" ".join(words[: last + 1]))]
    return TaskRow(fields | spans | {"text": " ".join(words)}, location)


def _openentity(entry: dict[str, Any], location: RowLocation) -> Iterator[TaskRow]:
    yield TaskRow(entry | {"entity": [entry["start"], entry["end"]]}, location)


def _first_has(entries: Any, *keys: str) -> bool:
    return isinstance(entries, list) and bool(entries) and _has(entries[0], *keys)


def _has(entry: Any, *keys: str) -> bool:
    return isinstance(entry, dict) and all(key in entry for key in keys)


_SHAPES: list[tuple[str, Callable[[Any], bool], Callable[[Any, RowLocation], Iterator[TaskRow]]]] = [
    ("SQuAD", lambda entry: _first_has(entry.get("data"), "paragraphs"), _squad),
    ("CoQA", lambda entry: _first_has(entry.get("data"), "story", "questions"), _coqa),
    ("RACE", lambda entry: _has(entry, "article", "questions", "options"), _race),
    ("CommonsenseQA", lambda entry: _has(entry.get("question"), "stem", "choices"), _commonsenseqa),
    ("FewRel", lambda entry: _first_has(next(iter(entry.values()), None), "tokens", "h", "t"), _fewrel),
    ("TACRED", lambda entry: _has(entry, "token", "subj_start", "obj_start"), _tacred),
    ("Open Entity", lambda entry: _has(entry, "sent", "start", "end"), _openentity),
]


def read_names(file: File) -> dict[str, str]:
    """A JSON mapping from labels to names, or to lists that start with the name, as FewRel's is."""
    stored = parse(file)
    if isinstance(stored, dict):
        names = {label: value[0] if isinstance(value, list) and value else value for label, value in stored.items()}
        if all(isinstance(name, str) for name in names.values()):
            return names
    raise InputError(f"{file.name} should hold one JSON object that maps labels to names")


# Plain lines: CoNLL, CoNLL-U, running text, line-aligned pairs and news stories.

_HIGHLIGHT = re.compile(r"^@highlight *$", re.MULTILINE)
CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")

_COMMENT = re.compile(r"# ?\w+( \w+)? = ")


def read_conll(file: File, columns: Sequence[str]) -> Iterator[TaskRow]:
    """Without `columns`, the first is called `word` and the last `tag`."""
    width = len(columns)
    for block in _blocks(file):
        rows: list[tuple[int, list[str]]] = []
        for number, line in block:
            if not rows and _COMMENT.match(line):
                continue
            cells = line.rstrip("\t ").split("\t") if "\t" in line else [cell for cell in line.split(" ") if cell]
            width = width or max(len(cells), 2)
            if len(cells) != width:
                raise RowLocation(file.name, number).error(
                    f"the line has {len(cells)} columns, and should have {width}"
                )
            rows.append((number, cells))
        if rows:
            yield _sentence(file, rows, columns or ["word", *["_"] * (width - 2), "tag"])


def read_conllu(file: File) -> Iterator[TaskRow]:
    """The syntactic words. A multi-word token (`1-2`) only spells them together, and an empty node (`8.1`) is none."""
    for block in _blocks(file):
        rows: list[tuple[int, list[str]]] = []
        for number, line in block:
            cells, location = line.rstrip().split("\t"), RowLocation(file.name, number)
            if line.startswith("#") or re.fullmatch(r"\d+[-.]\d+", cells[0]):
                continue
            if len(cells) != len(CONLLU_COLUMNS):
                raise location.error(f"the line has {len(cells)} columns between tabs, and CoNLL-U has 10")
            if cells[0] != str(len(rows) + 1):
                raise location.error(f"word {len(rows) + 1} should come here, not '{cells[0]:.20}'")
            rows.append((number, cells))
        if rows:
            yield _sentence(file, rows, CONLLU_COLUMNS)


def _blocks(file: File) -> Iterator[list[tuple[int, str]]]:
    block: list[tuple[int, str]] = []
    for number, line in enumerate([*file.lines, ""], 1):
        if line.strip() and not line.startswith("-DOCSTART-"):
            block.append((number, line))
        elif block:
            yield block
            block = []


def _sentence(file: File, rows: list[tuple[int, list[str]]], names: Sequence[str]) -> TaskRow:
    lines = [number for number, _ in rows]
    fields = {name: [cells[index] for _, cells in rows] for index, name in enumerate(names)}
    return TaskRow(fields, RowLocation(file.name, lines[0]), lines)


def read_text(file: File) -> Iterator[TaskRow]:
    if file.lines:
        yield TaskRow({"text": "\n".join(file.lines)}, RowLocation(file.name, 1))


def read_lines(file: File, references: File | None = None) -> Iterator[TaskRow]:
    if references and len(references.lines) != len(file.lines):
        shorter, longer = sorted((file, references), key=lambda either: len(either.lines))
        location = RowLocation(longer.name, len(shorter.lines) + 1)
        raise location.error(f"it has no partner, since {shorter.name} has only {len(shorter.lines)} lines")
    for number, line in enumerate(file.lines, 1):
        fields = {"text": line}
        if references:
            fields["reference"] = _without_sentence_marks(references.lines[number - 1])
        if any(map(str.strip, fields.values())):
            yield TaskRow(fields, RowLocation(file.name, number))


def _without_sentence_marks(line: str) -> str:
    return " ".join(re.sub("</?t>", " ", line).split()) if line.startswith("<t>") else line


def read_story(file: File) -> Iterator[TaskRow]:
    article, *highlights = (part.strip() for part in _HIGHLIGHT.split(file.text))
    if not highlights:
        raise RowLocation(file.name, 1).error("the story has no @highlight. For line-aligned files, give `references`")
    summary = " ".join(line if line.endswith(tuple(".!?")) else f"{line}." for line in highlights)
    yield TaskRow({"text": article, "reference": summary}, RowLocation(file.name, 1))
