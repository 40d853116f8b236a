"""Files of plain lines: CoNLL, CoNLL-U, running text, line-aligned pairs and news stories."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from orchestrator.evaluation.data.files import File, Record, Spot

HIGHLIGHT = re.compile(r"^@highlight *$", re.MULTILINE)
CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")

_COMMENT = re.compile(r"# ?\w+( \w+)? = ")


def read_conll(file: File, columns: Sequence[str]) -> Iterator[Record]:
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
                raise Spot(file.name, number).fault(f"the line has {len(cells)} columns, and should have {width}")
            rows.append((number, cells))
        if rows:
            yield _sentence(file, rows, columns or ["word", *["_"] * (width - 2), "tag"])


def read_conllu(file: File) -> Iterator[Record]:
    """The syntactic words. A multi-word token (`1-2`) only spells them together, and an empty node (`8.1`) is none."""
    for block in _blocks(file):
        rows: list[tuple[int, list[str]]] = []
        for number, line in block:
            cells, spot = line.rstrip().split("\t"), Spot(file.name, number)
            if line.startswith("#") or re.fullmatch(r"\d+[-.]\d+", cells[0]):
                continue
            if len(cells) != len(CONLLU_COLUMNS):
                raise spot.fault(f"the line has {len(cells)} columns between tabs, and CoNLL-U has 10")
            if cells[0] != str(len(rows) + 1):
                raise spot.fault(f"word {len(rows) + 1} should come here, not '{cells[0]:.20}'")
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


def _sentence(file: File, rows: list[tuple[int, list[str]]], names: Sequence[str]) -> Record:
    lines = [number for number, _ in rows]
    fields = {name: [cells[index] for _, cells in rows] for index, name in enumerate(names)}
    return Record(fields, Spot(file.name, lines[0]), lines)


def read_text(file: File) -> Iterator[Record]:
    if file.lines:
        yield Record({"text": "\n".join(file.lines)}, Spot(file.name, 1))


def read_lines(file: File, references: File | None = None) -> Iterator[Record]:
    if references and len(references.lines) != len(file.lines):
        shorter, longer = sorted((file, references), key=lambda either: len(either.lines))
        spot = Spot(longer.name, len(shorter.lines) + 1)
        raise spot.fault(f"it has no partner, since {shorter.name} has only {len(shorter.lines)} lines")
    for number, line in enumerate(file.lines, 1):
        fields = {"text": line}
        if references:
            fields["reference"] = _without_sentence_marks(references.lines[number - 1])
        if any(map(str.strip, fields.values())):
            yield Record(fields, Spot(file.name, number))


def _without_sentence_marks(line: str) -> str:
    return " ".join(re.sub("</?t>", " ", line).split()) if line.startswith("<t>") else line


def read_story(file: File) -> Iterator[Record]:
    article, *highlights = (part.strip() for part in HIGHLIGHT.split(file.text))
    if not highlights:
        raise Spot(file.name, 1).fault("the story has no @highlight. For line-aligned files, give `references`")
    summary = " ".join(line if line.endswith(tuple(".!?")) else f"{line}." for line in highlights)
    yield Record({"text": article, "reference": summary}, Spot(file.name, 1))
