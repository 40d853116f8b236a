"""The prose of a wiki page, without templates, tables, references, images and categories."""

from __future__ import annotations

import re
from collections.abc import Iterator

import mwparserfromhell
from mwparserfromhell.nodes import ExternalLink, Heading, HTMLEntity, Tag, Text, Wikilink
from mwparserfromhell.wikicode import Wikicode

_NOT_PROSE = {"ref", "references", "table", "gallery", "math", "timeline", "imagemap", "score", "graph", "mapframe"}
# The name of a namespace differs by language, but a title in prose has a space after its colon.
_NAMESPACED = re.compile(r"[^:]{1,30}:(\S|.*\.\w{3,4}$)|(?i:category|file|image):")
_LEFTOVERS = re.compile(r"__[A-Z_]+__|'{2,5}|\([ ,;]*\)")


def extract(wikitext: str) -> str:
    text = _LEFTOVERS.sub("", "".join(_prose(mwparserfromhell.parse(wikitext, skip_style_tags=True))))
    lines = (" ".join(line.split()) for line in text.split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def _prose(code: Wikicode) -> Iterator[str]:
    for node in code.nodes:
        if isinstance(node, Text):
            yield node.value
        elif isinstance(node, HTMLEntity):
            yield node.normalize()
        elif isinstance(node, Wikilink):
            # A link to another project, such as [[wikt:word|word]], is prose; a file's caption is not.
            title = str(node.title).strip()
            if not _NAMESPACED.match(title) or (title[0].islower() and node.text and "." not in title):
                yield from _prose(node.text or node.title)
        elif isinstance(node, Heading | ExternalLink) and node.title:
            yield from _prose(node.title)
        elif isinstance(node, Tag) and (name := str(node.tag).lower()) not in _NOT_PROSE:
            yield from ["\n"] if name == "br" else _prose(node.contents) if node.contents else []
