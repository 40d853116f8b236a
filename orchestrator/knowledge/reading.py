"""Reads triples, tables of names, and the links of Wikipedia dumps."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator

from orchestrator.corpus.inputs import Input
from orchestrator.corpus.reading import opened, read_text
from orchestrator.sources.formats import FORMATS, Options, open_content
from orchestrator.sources.records import Drop

_LINK = re.compile(r"\[\[([^\[\]|#:]+)(?:#[^\[\]|]*)?\|([^\[\]|]+)\]\]")
_LINE_END = re.compile(r"\r\n?|\n")
_NAMINGS = (("head", "relation", "tail"), ("subject", "predicate", "object"), ("name", "entity"), ("alias", "entity"))
_HEADERS = {tuple(sorted(names)): names for names in _NAMINGS}


def read_triples(given: Input) -> Iterator[tuple[str, ...]]:
    return _rows(given, read_text(given), ("head", "relation", "tail"))


def read_aliases(given: Input) -> Iterator[tuple[str, ...]]:
    text = read_text(given)
    if not re.match(r'\s*\{\s*"', text):
        yield from _rows(given, text, ("name", "entity"))
        return
    try:
        examples = [example for relation in json.loads(text).values() for example in relation]
        yield from [(str(example[end][0]), str(example[end][1])) for example in examples for end in "ht"]
    except json.JSONDecodeError as error:
        raise given.error(f"line {error.lineno}: it is not valid JSON: {error.msg}") from None
    except (KeyError, TypeError, IndexError):
        raise given.error("it is JSON, but not FewRel's, in which each example has an `h` and a `t`") from None


def count_anchors(given: Input) -> Counter[tuple[str, str]]:
    """How often each text links to each title. A link whose text is its title says nothing new, and is left out."""
    with opened(given) as stream:
        format, content = open_content(stream, Options())
        if format is not FORMATS["wikipedia"]:
            raise given.error("it is no MediaWiki XML dump")
        pages = (page.body.decode() for page in format.read(content) if not isinstance(page, Drop))
        return Counter((text.strip(), title) for page in pages for title, text in _LINK.findall(page))


def _rows(given: Input, text: str, columns: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    order = list(range(len(columns)))
    for number, line in enumerate(_LINE_END.split(text), 1):
        if not line.strip():
            continue
        cells = tuple(_unquoted(cell.strip()) for cell in line.rstrip().split("\t"))
        if len(cells) != len(columns) or not all(cells):
            raise given.error(f"line {number}: it should be {', '.join(columns)}, parted by tabs, not {line!r:.80}")
        names = [cell.lower() for cell in cells]
        if header := _HEADERS.get(tuple(sorted(names))):
            order = [names.index(name) for name in header]
        else:
            yield tuple(cells[place] for place in order)


def _unquoted(cell: str) -> str:
    """A spreadsheet quotes what it saves."""
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell
