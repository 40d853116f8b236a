"""The `precise` extractor of a page's main text, which is trafilatura."""

from __future__ import annotations

import re

from lxml import etree
from lxml.html import HtmlElement

from orchestrator.corpus.sources.records import EMPTY, MAX_DEPTH, MAX_TAGS, TOO_LARGE, Drop

_OPTIONS = {"encoding": "utf-8", "remove_comments": True, "remove_pis": True, "collect_ids": False, "huge_tree": True}
HTML_PARSER = etree.HTMLParser(**_OPTIONS)
# trafilatura expects lxml.html's elements. That module's own parser calls into Python to choose each one's class.
HTML_PARSER.set_element_class_lookup(etree.ElementDefaultClassLookup(element=HtmlElement))

RUBY_NOTES = ("rp", "rt", "rtc")
"""The readings that are printed above Chinese and Japanese words, and the brackets round them."""

_END_OF_PAGE = re.compile(rb"</(?:body|html|BODY|HTML)>")
_BULK = re.compile(r"<(?:!--|(?:script|style|svg|nav|select|footer|aside)(?=[\s>]))")
_TOO_DEEP = etree.XPath("boolean(" + "/*" * (MAX_DEPTH + 1) + ")")


def parse(html: str, without: tuple[str, ...]) -> etree._Element:
    data = _without_bulk(html).encode().replace(b"\0", b"")
    if len(data) > MAX_TAGS and data.count(b"<") > MAX_TAGS:
        raise Drop(TOO_LARGE, f"it has more tags than the limit of {MAX_TAGS:,} for a page")
    # Browsers show what follows a premature end tag, and libxml2 would drop it.
    root = etree.fromstring(_END_OF_PAGE.sub(b"", data), HTML_PARSER) if data.strip() else None
    if root is None:
        raise Drop(EMPTY)
    etree.strip_elements(root, *without, with_tail=False)
    _remove_readings(root)
    if _TOO_DEEP(root):
        raise Drop(TOO_LARGE, f"it is nested deeper than the limit of {MAX_DEPTH} elements")
    return root


def _remove_readings(root: etree._Element) -> None:
    # A reading's end tag may be left out, and libxml2 then takes the next base for a part of it.
    for base in reversed(list(root.iter("rb"))):
        if notes := list(base.iterancestors(*RUBY_NOTES)):
            notes[-1].addnext(base)
    etree.strip_elements(root, *RUBY_NOTES, with_tail=False)
    etree.strip_tags(root, "ruby", "rb")


def _without_bulk(html: str) -> str:
    """Cuts out code, drawings, menus and margins where their ends are plain to see, which is faster than parsing."""
    kept, start, at = [], 0, 0
    while opening := _BULK.search(html, at):
        closing = "-->" if opening[0] == "<!--" else f"</{opening[0][1:]}>"
        if (at := html.find(closing, opening.end() - 2)) < 0:
            break
        # trafilatura reads JSON-LD, to tell a forum from an article and as a last resort.
        is_data = closing == "</script>" and "ld+json" in html[opening.end() : min(at, opening.end() + 200)]
        if not is_data and html.find(opening[0], opening.end(), at) < 0:
            kept.append(html[start : opening.start()])
            start = at + len(closing)
    return "".join([*kept, html[start:]])


_UNREAD_TAGS = ("button", "iframe", "img", "input", "link", "meta", "nav", "select", "source", "style", "svg")


def extract_precise(html: str) -> str:
    """trafilatura, whose time grows with the number of elements, on a page rid of those that it would drop."""
    import trafilatura

    root = parse(html, _UNREAD_TAGS)
    return trafilatura.extract(root, fast=True, include_comments=False) or ""
