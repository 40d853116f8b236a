"""The `fast` extractor: finds the element with the most prose and the least else, and drops the clutter in it."""

from __future__ import annotations

from itertools import accumulate, compress
from operator import or_

from orchestrator.sources.markup.blocks import Block, Layout, Region
from orchestrator.sources.markup.hints import Hint
from orchestrator.sources.markup.page import PLAIN_PARSER, parse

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


def extract(html: str) -> str:
    return main_text(Layout(parse(_without_head(html), PLAIN_PARSER, _NEVER_TEXT)))


def _without_head(html: str) -> str:
    """The head is often half of a page, and not parsing it is the cheapest way to drop it."""
    head, end, rest = html.partition("</head>")
    quoted = head.rfind("<script") > head.rfind("</script") or head.rfind("<!--") > head.rfind("-->")
    return rest if end and not quoted and "<body" not in head and "<body" in rest else html


def main_text(layout: Layout) -> str:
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


def _named(layout: Layout, hint: Hint, prose: list[float], most: float) -> list[bool]:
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


def _main_region(layout: Layout, prose: list[float], clutter: list[bool]) -> Region:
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


def _lead(layout: Layout, main: Region, clutter: list[bool]) -> list[Block]:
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
