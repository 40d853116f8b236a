"""Flattens a page into blocks of text, as a browser would break its lines, and the regions that hold them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from lxml import etree

from orchestrator.sources.markup.hints import Hint, hint_of

# fmt: off
_BLOCK_TAGS = {
    "address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details", "div", "dl", "dt",
    "fieldset", "figcaption", "figure", "footer", "form", "h1", "h2", "h3", "h4", "h5", "h6", "header", "hr", "html",
    "li", "main", "nav", "ol", "p", "pre", "section", "summary", "table", "tbody", "tr", "ul",
}
# fmt: on
_TAG_HINTS = dict.fromkeys(("aside", "figcaption", "footer", "form", "nav"), Hint.CLUTTER)
_NAMING_ATTRIBUTES = {"class", "id", "itemprop", "role"}
_INVISIBLE = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden")
_UNWANTED = (Hint.CLUTTER, Hint.COMMENTS)
_HAS_PROSE = etree.XPath("boolean(descendant::text()[string-length(normalize-space()) > 60][1])", regexp=False)
_ONLY_LINKS = etree.XPath("not(descendant::text()[normalize-space()][not(ancestor::a)][1])", regexp=False)
_LINE_BREAK = "\0"
_SEPARATORS = {"br": _LINE_BREAK, "td": " ", "th": " "}
_PAGE = ("html", "body")
_WIDE = re.compile("[\u2e80-\ud7ff]+")


@dataclass(slots=True)
class Block:
    text: str
    tag: str
    size: int
    """Characters, of which Chinese, Japanese and Korean ones count for three."""
    link_share: float


@dataclass(slots=True)
class Region:
    """An element, as the range of blocks in it."""

    start: int
    stop: int
    hint: Hint | None

    def holds(self, other: Region) -> bool:
        return self.start <= other.start and other.stop <= self.stop


class Layout:
    def __init__(self, root: etree._Element) -> None:
        self.blocks: list[Block] = []
        self.regions: list[Region] = []
        """Each comes after those inside it."""
        self._parts: list[str] = []
        self._linked: list[str] = []
        self._visit(root, "html", False)

    def _visit(self, element: etree._Element, within: str, in_link: bool) -> None:
        """Runs for every element, so it stays one function: calls are what takes the time here."""
        tag, parts, linked, blocks = element.tag, self._parts, self._linked, self.blocks
        hint, in_code = _TAG_HINTS.get(tag), within == "pre"
        for name, value in () if in_code else element.items():  # Highlighted code has `comment` spans.
            if name in _NAMING_ATTRIBUTES:
                if (named := hint_of(value)) and (not hint or named is Hint.BODY or hint is Hint.CLUTTER):
                    hint = named
            elif name == "href":
                in_link = in_link or tag == "a"
            elif name == "hidden" or (name == "style" and _INVISIBLE.search(value)):
                hint = hint or Hint.CLUTTER
        # A cell that lays out the page is a block, and one that holds data is part of its row.
        is_block = not in_code and (tag in _BLOCK_TAGS or (tag == "td" and (hint or len(element) > 2)))
        if is_block:
            if parts:
                self._finish_block(within)
            # Most elements of a page are in menus. Asking libxml2 about them costs far less than visiting each.
            if (hint in _UNWANTED and tag not in _PAGE and not _HAS_PROSE(element)) or (
                tag == "ul" and _ONLY_LINKS(element)
            ):
                return
            within, in_code = tag, tag == "pre"
        elif tag in _SEPARATORS:
            parts.append(_SEPARATORS[tag])
        start, first_part, first_link = len(blocks), len(parts), len(linked)
        if (text := element.text) and (parts or in_code or not text.isspace()):
            parts.append(text)
            if in_link:
                linked.append(text)
        for child in element[:]:
            self._visit(child, within, in_link)
            if (text := child.tail) and (parts or in_code or not text.isspace()):
                parts.append(text)
                if in_link:
                    linked.append(text)
        if is_block and parts:
            self._finish_block(within)
        if len(blocks) > start:
            self.regions.append(Region(start, len(blocks), hint))
        elif hint in _UNWANTED and not first_part:  # A label such as a date, and not a phrase within a sentence.
            del parts[:], linked[first_link:]

    def _finish_block(self, tag: str) -> None:
        text = "".join(self._parts)
        if tag == "pre":
            text = text.replace(_LINE_BREAK, "\n").replace("\r\n", "\n").strip("\n").rstrip()
        elif _LINE_BREAK in text:
            text = "\n".join(filter(None, (" ".join(line.split()) for line in text.split(_LINE_BREAK))))
        else:
            text = " ".join(text.split())
        if text:
            size = len(text) if text.isascii() else len(text) + 2 * sum(map(len, _WIDE.findall(text)))
            linked = len(" ".join("".join(self._linked).split())) if self._linked else 0
            self.blocks.append(Block(text, tag, size, linked / len(text)))
        self._parts.clear()
        self._linked.clear()
