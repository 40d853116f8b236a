"""Parses a page within the limits, and removes what is never main text."""

from __future__ import annotations

import re

from lxml import etree
from lxml.html import HTMLParser

from orchestrator.sources.markup.limits import MAX_DEPTH, MAX_TAGS
from orchestrator.sources.records import EMPTY, TOO_LARGE, Drop

_OPTIONS = {"encoding": "utf-8", "remove_comments": True, "remove_pis": True, "collect_ids": False, "huge_tree": True}
PLAIN_PARSER = etree.HTMLParser(**_OPTIONS)
HTML_PARSER = HTMLParser(**_OPTIONS)
"""Slower to walk, but its elements are the ones that trafilatura expects."""

_END_OF_PAGE = re.compile(rb"</(?:body|html|BODY|HTML)>")
_TOO_DEEP = etree.XPath("boolean(" + "/*" * (MAX_DEPTH + 1) + ")")


def parse(html: str, parser: etree.HTMLParser, without: tuple[str, ...]) -> etree._Element:
    data = html.encode().replace(b"\0", b"")
    if len(data) > MAX_TAGS and data.count(b"<") > MAX_TAGS:
        raise Drop(TOO_LARGE, f"it has more tags than the limit of {MAX_TAGS:,} for a page")
    # Browsers show what follows a premature end tag, and libxml2 would drop it.
    root = etree.fromstring(_END_OF_PAGE.sub(b"", data), parser) if data.strip() else None
    if root is None:
        raise Drop(EMPTY)
    etree.strip_elements(root, *without, with_tail=False)
    if _TOO_DEEP(root):
        raise Drop(TOO_LARGE, f"it is nested deeper than the limit of {MAX_DEPTH} elements")
    return root
