"""The prose of a wiki page, without tables, references, images and categories.

A formula, or a template whose text is not known, leaves a gap. The sentence or the brackets round a gap go too.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import mwparserfromhell
import regex
from mwparserfromhell.nodes import ExternalLink, Heading, HTMLEntity, Tag, Template, Text, Wikilink
from mwparserfromhell.wikicode import Wikicode

from orchestrator.sources.markup.page import RUBY_NOTES
from orchestrator.sources.markup.wiki_templates import printed

_NOT_PROSE = {
    "ref",
    "references",
    "table",
    "gallery",
    "timeline",
    "imagemap",
    "score",
    "graph",
    "mapframe",
    *RUBY_NOTES,
}
_FORMULAS = {"math", "chem", "ce"}
# The name of a namespace differs by language, but a title in prose has a space after its colon.
_NAMESPACED = re.compile(r"[^:]{1,30}:(\S|.*\.\w{3,4}$)|(?i:category|file|image):")
_LEFTOVERS = re.compile(r"__[A-Z_]+__|'{2,5}| ?\([ ,;]*\)")

_GAP = "\ufffc"
_STOP = r"""\p{Sentence_Terminal}[\p{Pe}\p{Pf}"']*"""
# A footnote clings to a word or a mark, and a hatnote comes before a whole sentence.
_FOOTNOTE = regex.compile(rf"""(?<=[\p{{Cased}}\p{{Pe}}.,;!?"”»]){_GAP}++(?![\p{{L}}\p{{N}}])""")
_HATNOTE = regex.compile(rf"(?<=(?:^|{_STOP})\s?){_GAP}[\s{_GAP}]*+(?=\p{{Lu}})")
_BRACKETS_WITH_GAP = re.compile(rf" ?[(（](?=[^()（）]*{_GAP})[^()（）]*[)）]")
_SENTENCE_START = regex.compile(rf"(?<={_STOP}\s)(?<!\b\p{{Lu}}\.\s)(?!\p{{Ll}})|(?<=[。！？][」』”]?)(?![」』”])")


def extract(wikitext: str) -> str:
    text = _LEFTOVERS.sub("", _text(mwparserfromhell.parse(wikitext, skip_style_tags=True)))
    lines = (_without_gaps(" ".join(line.split())) for line in text.split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def _without_gaps(line: str) -> str:
    if _GAP not in line:
        return line
    line = _BRACKETS_WITH_GAP.sub("", _HATNOTE.sub("", _FOOTNOTE.sub("", line)))
    return "".join(sentence for sentence in _SENTENCE_START.split(line) if _GAP not in sentence).strip()


def _text(code: Wikicode) -> str:
    return "".join(_prose(code))


def _prose(code: Wikicode) -> Iterator[str]:
    for node in code.nodes:
        if isinstance(node, Text):
            yield node.value
        elif isinstance(node, HTMLEntity):
            yield node.normalize()
        elif isinstance(node, Template):
            yield _expanded(node)
        elif isinstance(node, Wikilink):
            # A link to another project, such as [[wikt:word|word]], is prose; a file's caption is not.
            title = str(node.title).strip()
            if not _NAMESPACED.match(title) or (title[0].islower() and node.text and "." not in title):
                yield from _prose(node.text or node.title)
        elif isinstance(node, Heading | ExternalLink) and node.title:
            yield from _prose(node.title)
        elif isinstance(node, Tag) and (name := str(node.tag).lower()) in _FORMULAS:
            yield _GAP
        elif isinstance(node, Tag) and name not in _NOT_PROSE:
            yield from ["\n"] if name == "br" else _prose(node.contents) if node.contents else []


def _expanded(template: Template) -> str:
    values = {str(parameter.name).strip(): _text(parameter.value).strip() for parameter in template.params}
    arguments = [value for name, value in values.items() if name.isdigit()]
    if (text := printed(_text(template.name), arguments, values)) is not None:
        return text
    # One that is spread over lines is a box, and no part of a sentence.
    return "" if "\n" in template else _GAP
