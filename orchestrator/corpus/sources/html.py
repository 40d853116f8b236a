"""Main text from HTML: the `precise` extractor, which is trafilatura, and the `fast` one, which has our own rules."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate, compress
from operator import or_

from lxml import etree
from lxml.html import HtmlElement

from orchestrator.corpus.sources.records import EMPTY, MAX_DEPTH, MAX_TAGS, TOO_LARGE, Drop

_OPTIONS = {"encoding": "utf-8", "remove_comments": True, "remove_pis": True, "collect_ids": False, "huge_tree": True}
PLAIN_PARSER = etree.HTMLParser(**_OPTIONS)
HTML_PARSER = etree.HTMLParser(**_OPTIONS)
# trafilatura expects lxml.html's elements. That module's own parser calls into Python to choose each one's class.
HTML_PARSER.set_element_class_lookup(etree.ElementDefaultClassLookup(element=HtmlElement))

RUBY_NOTES = ("rp", "rt", "rtc")
"""The readings that are printed above Chinese and Japanese words, and the brackets round them."""

_END_OF_PAGE = re.compile(rb"</(?:body|html|BODY|HTML)>")
_BULK = re.compile(r"<(?:!--|(?:script|style|svg|nav|select|footer|aside)(?=[\s>]))")
_TOO_DEEP = etree.XPath("boolean(" + "/*" * (MAX_DEPTH + 1) + ")")


def parse(html: str, parser: etree.HTMLParser, without: tuple[str, ...]) -> etree._Element:
    data = _without_bulk(html).encode().replace(b"\0", b"")
    if len(data) > MAX_TAGS and data.count(b"<") > MAX_TAGS:
        raise Drop(TOO_LARGE, f"it has more tags than the limit of {MAX_TAGS:,} for a page")
    # Browsers show what follows a premature end tag, and libxml2 would drop it.
    root = etree.fromstring(_END_OF_PAGE.sub(b"", data), parser) if data.strip() else None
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

    root = parse(html, HTML_PARSER, _UNREAD_TAGS)
    return trafilatura.extract(root, fast=True, include_comments=False) or ""


class Hint(IntEnum):
    """Within a name the strongest hint counts, as in `article-comments`."""

    NONE = 0
    BODY = 1
    CLUTTER = 2
    COMMENTS = 3


# fmt: off
_CLUTTER_WORDS = {
    "ad", "ads", "adv", "aside", "author", "authors", "banner", "bio", "complementary", "contentinfo", "credit",
    "credits", "cta", "date", "dialog", "foot", "hidden", "hide", "login", "menu", "meta", "metadata", "more", "nav",
    "navi", "next", "pager", "popular", "prev", "print", "rating", "search", "skip", "sr", "tags", "timestamp",
    "toc", "tools",
}
_CLUTTER_STEMS = re.compile(
    "advert|breadcrumb|byline|caption|consent|cookie|copyright|disclaimer|dropdown|footer|gdpr|modal|navbar|navigation|"
    "newsletter|offcanvas|overlay|pagination|popup|postmeta|promo|recommend|related|share|sharing|sidebar|signup|"
    "social|sponsor|subscri|teaser|toolbar|tooltip|trending|noprint"
)
# fmt: on
_COMMENTS = re.compile(r"comment(?!ary)|kommentar|disqus|^respond$")
_ARTICLE_WORDS = ("article", "entry", "post", "story", "blog", "news")
_BODY = re.compile(f"(?:^|-)(?:{'|'.join(_ARTICLE_WORDS)})-?(?:body|content|text)$")
# These say what a post is about, or what stands beside an element, not what the element is.
_DESCRIBES = re.compile(r"^(?:tag|category|type|format)-|(?:^|-)(?:has|with|no|not|without)-")
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@lru_cache(maxsize=1 << 16)
def hint_of(names: str) -> Hint:
    """`names` is the value of an attribute such as `class` or `id`."""
    # Every site has names of its own, but they are made of the same words, and most of those say nothing.
    if not any(map(_hint_of_word, _WORD.findall(names, 0, 1000))):
        return Hint.NONE
    hints = set(map(_hint_of_name, names[:1000].split()))
    return Hint.BODY if Hint.BODY in hints else max(hints)


@lru_cache(maxsize=1 << 16)
def _hint_of_name(name: str) -> Hint:
    words = _WORD.findall(name)
    hint, spelling = max(map(_hint_of_word, words), default=Hint.NONE), "-".join(words).lower()
    if not hint or _DESCRIBES.search(spelling) or ":" in name:
        return Hint.NONE
    return Hint.NONE if hint is Hint.BODY and not _BODY.search(spelling) else hint


@lru_cache(maxsize=1 << 16)
def _hint_of_word(word: str) -> Hint:
    word = word.lower()
    if _COMMENTS.search(word):
        return Hint.COMMENTS
    if word in _CLUTTER_WORDS or _CLUTTER_STEMS.search(word):
        return Hint.CLUTTER
    return Hint.BODY if word.startswith(_ARTICLE_WORDS) else Hint.NONE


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


class PageLayout:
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


# fmt: off
_NEVER_TEXT = (
    "audio", "button", "canvas", "iframe", "img", "label", "link", "meta", "nav", "noscript", "script", "select",
    "style", "svg", "template", "textarea", "title", "video",
)
# fmt: on
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")

# Tuned with benchmarks/extraction.py on half of its hosts. Sizes are in characters.
_PROSE_FROM = 35
"""A block counts as prose by what it has over this size."""
_MAX_LINK_SHARE = 0.6
_LINK_COST = 0.5
_SHORT_BLOCK_COST = 4
_WRAPPER_SHARE = 0.6
"""An element that is named as clutter and holds this share of the prose is a wrapper around the page."""
_MISNAMED_SHARE = 0.75
"""When names would remove this share of the prose, they do not mean on this page what they usually do."""
_NEARLY_AS_GOOD = 0.88
"""A smaller element with this share of the best score is preferred."""
_GOOD_FOR_A_BODY = 0.4
"""The same, for an element that is named as an article's body."""
_SECOND_BODY = 0.15
_LEAD_BLOCKS = 30
_LEAD_SIZE = 100
_LABEL_SIZE = 60


def extract_fast(html: str) -> str:
    return main_text(PageLayout(parse(_without_head(html), PLAIN_PARSER, _NEVER_TEXT)))


def _without_head(html: str) -> str:
    """The head is often half of a page, and not parsing it is the cheapest way to drop it."""
    head, end, rest = html.partition("</head>")
    quoted = head.rfind("<script") > head.rfind("</script") or head.rfind("<!--") > head.rfind("-->")
    return rest if end and not quoted and "<body" not in head and "<body" in rest else html


def main_text(layout: PageLayout) -> str:
    if not layout.blocks:
        return ""
    prose = [_prose_in(block) for block in layout.blocks]
    # Comments go first: they can be longer than the article, which would then not look like most of the page.
    comments = _named(layout, Hint.COMMENTS, prose, 0.97)
    prose = [0 if dropped else value for value, dropped in zip(prose, comments, strict=True)]
    named = _named(layout, Hint.CLUTTER, prose, _WRAPPER_SHARE)
    misnamed = sum(compress(prose, named)) > _MISNAMED_SHARE * sum(prose)
    clutter = comments if misnamed else list(map(or_, comments, named))
    main = _main_region(layout, prose, clutter)
    candidates = zip(layout.blocks[main.start : main.stop], clutter[main.start : main.stop], strict=True)
    blocks = [block for block, is_clutter in candidates if not is_clutter and not _is_link(block)]
    return "\n".join(block.text for block in _lead(layout, main, clutter) + _without_loose_ends(blocks))


def _is_link(block: Block) -> bool:
    if block.link_share <= _MAX_LINK_SHARE:
        return False
    return block.size * (1 - block.link_share) < (_PROSE_FROM if _is_sentence(block) else 2 * _PROSE_FROM)


def _is_sentence(block: Block) -> bool:
    return block.text[-1] in '.!?。！？؟"”'


def _prose_in(block: Block) -> float:
    # In a paragraph links are words of its sentences, as in an encyclopedia.
    linked = 0 if block.tag == "p" and _is_sentence(block) else block.link_share
    return 0 if _is_link(block) else max(block.size * (1 - linked) - _PROSE_FROM, 0)


def _cost_of(block: Block) -> float:
    """What a block without prose says against the element that holds it. A table of data says nothing."""
    return 0 if block.tag == "tr" else _SHORT_BLOCK_COST + _LINK_COST * block.size * _is_link(block)


def _named(layout: PageLayout, hint: Hint, prose: list[float], most: float) -> list[bool]:
    """Marks the blocks in elements with this hint, unless one holds the article's body or `most` of the prose."""
    before = [0, *accumulate(prose)]

    def prose_in(region: Region) -> float:
        return before[region.stop] - before[region.start]

    body = max((region for region in layout.regions if region.hint is Hint.BODY), key=prose_in, default=None)
    body = body if body and prose_in(body) > 5 * _PROSE_FROM else None
    marks = [False] * len(prose)
    for region in layout.regions:
        if region.hint is hint and prose_in(region) < most * before[-1] and not (body and region.holds(body)):
            marks[region.start : region.stop] = [True] * (region.stop - region.start)
    return marks


def _main_region(layout: PageLayout, prose: list[float], clutter: list[bool]) -> Region:
    values = (
        0 if is_clutter else value or -_cost_of(block)
        for block, value, is_clutter in zip(layout.blocks, prose, clutter, strict=True)
    )
    before = [0, *accumulate(values)]
    scored = [(before[region.stop] - before[region.start], region) for region in layout.regions]
    best, main = max(scored, key=lambda pair: pair[0])
    if best <= 0:
        return layout.regions[-1]
    # An article that advertisements cut into several bodies must not be reduced to one of them.
    bodies = [region for score, region in scored if region.hint is Hint.BODY and score > _SECOND_BODY * best]
    for score, region in scored:
        is_whole_body = region.hint is Hint.BODY and all(region.holds(body) or body.holds(region) for body in bodies)
        enough = _GOOD_FOR_A_BODY if is_whole_body else _NEARLY_AS_GOOD
        if score >= enough * best and main.holds(region) and region.stop - region.start > 1:
            return region
    return main


def _lead(layout: PageLayout, main: Region, clutter: list[bool]) -> list[Block]:
    """The paragraphs between the headline and the main region, such as a summary."""
    lead: list[Block] = []
    for index in reversed(range(max(main.start - _LEAD_BLOCKS, 0), main.start)):
        block = layout.blocks[index]
        if block.tag == "h1":
            return lead
        if block.size >= _LEAD_SIZE and not clutter[index] and not _is_link(block):
            lead.insert(0, block)
    return []


def _without_loose_ends(blocks: list[Block]) -> list[Block]:
    """Labels after the last sentence, and headings of what was dropped."""
    stop = len(blocks)
    while stop and (blocks[stop - 1].tag in _HEADINGS or _is_label(blocks[stop - 1])):
        stop -= 1
    return blocks[:stop] or blocks


def _is_label(block: Block) -> bool:
    return block.size < _LABEL_SIZE and block.tag not in ("li", "tr", "pre") and not _is_sentence(block)
