"""Reads triples, tables of names, and the links of Wikipedia dumps."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator

from orchestrator.corpus.inputs import Input, opened, read_text
from orchestrator.corpus.sources.formats import FORMATS, Options, open_content, records_of
from orchestrator.corpus.sources.records import Damage, Drop
from orchestrator.corpus.sources.tables import find_layout, read_rows

_LINK = re.compile(r"\[\[([^\[\]|#:]+)(?:#[^\[\]|]*)?\|([^\[\]|]+)\]\]")
_LINE_END = re.compile(r"\r\n?|\n")
_NAMINGS = (("head", "relation", "tail"), ("subject", "predicate", "object"), ("name", "entity"), ("alias", "entity"))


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
        pages = (page.body.decode() for page in records_of(format, content) if not isinstance(page, Drop))
        return Counter((text.strip(), title) for page in pages for title, text in _LINK.findall(page))


def _rows(given: Input, text: str, columns: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    namings = [names for names in _NAMINGS if len(names) == len(columns)]

    def places_in(cells: list[str]) -> list[int]:
        folded = [cell.casefold() for cell in cells]
        return next(([folded.index(name) for name in names] for names in namings if set(names) <= set(folded)), [])

    lines = _LINE_END.split(text.removesuffix("\x1a"))
    if (layout := find_layout(lines, lambda cells: len(places_in(cells)), len(columns))) is None:
        return
    margin = layout.margin(len(columns))
    places = places_in(layout.first) or list(range(margin, margin + len(columns)))
    width = len(layout.first) if layout.is_known else places[-1] + 1
    for number, row in read_rows(lines, layout):
        if isinstance(row, Damage):
            raise given.error(f"line {number}: {row.cause}")
        cells = [cell.strip() for cell in row]
        if len(cells) <= max(places) or any(cells[width:]) or not all(cells[place] for place in places):
            raise given.error(f"line {number}: it should be {', '.join(columns)}, not {lines[number - 1]!r:.80}")
        if number > layout.line or not layout.is_known:
            yield tuple(cells[place] for place in places)
