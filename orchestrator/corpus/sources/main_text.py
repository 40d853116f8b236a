"""The `fast` extractor: of a page's elements it takes the one with the most prose and the fewest links."""

from __future__ import annotations

import numpy as np

from orchestrator.corpus.sources import markup
from orchestrator.corpus.sources.layout import Layout, lay_out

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
_LITTLE, _MANY_TIMES = 500, 4
"""With less text than this, another reading of the page wins if it finds so many times as much."""
_THREAD = b"DiscussionForumPosting"
"""A forum says so in schema.org's words. Its comments are its content."""
_LEAD_BLOCKS = 30
_LEAD_SIZE = 100
_LABEL_SIZE = 60
_ENDS_SENTENCE = np.isin(np.arange(0x10000), [*map(ord, '.!?。！？؟"”')])


def extract_fast(page: str | bytes) -> str:
    """Bytes need no decoding first, which would take as long as all this. They raise UnicodeError unless UTF-8."""
    page = page.encode(errors="replace") if isinstance(page, str) else page
    layout = lay_out(page)
    if _size(layout) < _LITTLE and b"<noscript" in page:  # An application may keep its content there for crawlers.
        shown = lay_out(page.replace(b"<noscript", b"<section").replace(b"</noscript", b"</section"))
        layout = shown if _size(shown) > _MANY_TIMES * max(_size(layout), _LABEL_SIZE) else layout
    if not len(layout.blocks):
        return ""
    is_thread = bool((layout.regions[:, 2] == markup.COMMENTS).any()) and _THREAD in page
    text = layout.text.tobytes().decode("utf-32-le")
    return "\n".join([text[start:stop] for start, stop in layout.blocks[_main_blocks(layout, is_thread), :2].tolist()])


def _size(layout: Layout) -> int:
    return layout.blocks[:, 4].sum()


def _main_blocks(layout: Layout, is_thread: bool) -> np.ndarray:
    starts, stops, traits, linked, size = layout.blocks.T
    link_share, is_sentence = linked / (stops - starts), _ENDS_SENTENCE.take(layout.text[stops - 1], mode="clip")
    is_link = (link_share > _MAX_LINK_SHARE) & (size * (1 - link_share) < _PROSE_FROM * (2 - is_sentence))
    # In a paragraph links are words of its sentences, as in an encyclopedia.
    own_words = np.where((traits & markup.P > 0) & is_sentence, size, size * (1 - link_share))
    prose = np.maximum(own_words - _PROSE_FROM, 0) * ~is_link
    # Comments go first: they can be longer than the article, which would then not look like most of the page.
    clutter = _named(layout.regions, markup.COMMENTS, prose, 0 if is_thread else 0.97)
    prose[clutter] = 0
    named = _named(layout.regions, markup.CLUTTER, prose, _WRAPPER_SHARE)
    if prose[named].sum() <= _MISNAMED_SHARE * prose.sum():
        clutter |= named
    # A block without prose speaks against the element that holds it. A table of data says nothing.
    cost = (_SHORT_BLOCK_COST + _LINK_COST * size * is_link) * (traits & markup.ROW == 0)
    start, stop = _main_region(layout.regions, np.where(prose > 0, prose, -cost) * ~clutter)

    wanted = ~(clutter | is_link)
    if (found := size[start:stop] @ wanted[start:stop]) < _LITTLE and size @ wanted > _MANY_TIMES * found:
        start, stop = 0, len(size)  # The page has no article, and its text is spread over many small elements.
    body = start + np.flatnonzero(wanted[start:stop])
    # Labels after the last sentence go, and so do the headings of what was dropped.
    is_label = (size < _LABEL_SIZE) & (traits & (markup.ITEM | markup.ROW | markup.PRE) == 0) & ~is_sentence
    if len(solid := np.flatnonzero(~(is_label | (traits & markup.HEADING > 0))[body])):
        body = body[: solid[-1] + 1]
    # The paragraphs between the headline and the main region, such as a summary, join it.
    first = max(start - _LEAD_BLOCKS, 0)
    if not len(headlines := first + np.flatnonzero(traits[first:start] & markup.TITLE)):
        return body
    lead = np.arange(headlines[-1] + 1, start)
    return np.concatenate([lead[wanted[lead] & (size[lead] >= _LEAD_SIZE)], body])


def _sums(regions: np.ndarray, values: np.ndarray) -> np.ndarray:
    before = np.zeros(len(values) + 1)
    values.cumsum(out=before[1:])
    return before[regions[:, 1]] - before[regions[:, 0]]


def _holds(regions: np.ndarray, inner: np.ndarray) -> np.ndarray:
    return (regions[..., 0] <= inner[..., 0]) & (inner[..., 1] <= regions[..., 1])


def _named(regions: np.ndarray, hint: int, prose: np.ndarray, most: float) -> np.ndarray:
    """Marks the blocks in elements with this hint, unless one holds the article's body or `most` of the prose."""
    marks, chosen = np.zeros(len(prose), bool), regions[:, 2] == hint
    if chosen.any():
        held = _sums(regions, prose)
        chosen &= held < most * held[-1]
        bodies = held * (regions[:, 2] == markup.BODY)
        if bodies.max() > 5 * _PROSE_FROM:
            chosen &= ~_holds(regions, regions[bodies.argmax()])
        for start, stop, _ in regions[chosen].tolist():
            marks[start:stop] = True
    return marks


def _main_region(regions: np.ndarray, values: np.ndarray) -> list[int]:
    scores = _sums(regions, values)
    best, main = scores.max(), regions[scores.argmax()]
    if best <= 0:
        return regions[-1, :2].tolist()
    # An article that advertisements cut into several bodies must not be reduced to one of them.
    is_whole_body = regions[:, 2] == markup.BODY
    for body in (
        np.unique(regions[is_whole_body & (scores > _SECOND_BODY * best)], axis=0) if is_whole_body.any() else ()
    ):
        is_whole_body = is_whole_body & (_holds(regions, body) | _holds(body, regions))
    is_enough = scores >= np.where(is_whole_body, _GOOD_FOR_A_BODY, _NEARLY_AS_GOOD) * best
    fitting = regions[is_enough & _holds(main, regions) & (regions[:, 1] - regions[:, 0] > 1)]
    return (fitting[0] if len(fitting) else main)[:2].tolist()
