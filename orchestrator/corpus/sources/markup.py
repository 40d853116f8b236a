"""What the `fast` extractor knows of HTML's tags and entities, and of the names that sites give their elements.

It is all tables, so that compiled code can look it up.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cache, reduce
from html.entities import html5
from string import ascii_lowercase
from typing import NamedTuple

import numpy as np

# A tag's traits, as bits.
BLOCK, VOID, RAW, SKIPPED, BULK, MARGIN, IGNORED = (1 << bit for bit in range(7))
P, ITEM, TERM, CELL, ROW, LINK, HEADING, NOTE, STYLED, LIST, PRE, BREAK, TITLE = (1 << bit for bit in range(7, 20))

_TRAITS = {
    BLOCK: "address article aside blockquote caption center dd details div dl dt fieldset figcaption figure footer "
    "form h1 h2 h3 h4 h5 h6 header hr li main ol p pre section summary table tbody tr ul",
    VOID: "area base br col embed hr img input link meta param source track wbr",
    RAW: "iframe script style textarea title",
    SKIPPED: "audio button canvas label nav noscript rp rt rtc select svg template video",
    BULK: "aside footer nav select svg",  # Passed over unread where their ends are plain to see.
    MARGIN: "aside figcaption footer form",
    IGNORED: "body head html",  # Browsers show what follows a premature end tag.
    P: "p",
    ITEM: "li",
    TERM: "dd dt",
    CELL: "td th",
    ROW: "tr",
    LINK: "a",
    HEADING: "h1 h2 h3 h4 h5 h6",
    NOTE: "rb rp rt",
    STYLED: "b font i span u",
    LIST: "ul",
    PRE: "pre",
    BREAK: "br",
    TITLE: "h1",
}
_ENDED_BY = {
    P: "address blockquote center dd div dl dt fieldset form h1 h2 h3 h4 h5 h6 hr li ol p pre table td th tr ul",
    ITEM: "li",
    TERM: "dd dt",
    CELL: "tbody td tfoot th tr",
    ROW: "tbody tfoot tr",
    LINK: "a table td th",
    HEADING: "li p table",
    NOTE: "rb rp rt rtc",
    STYLED: "td th",
}
"""An open element with the trait ends where one of these starts."""
_RANKS = {"div": 1, "td": 2, "th": 2, "tr": 3, "thead": 4, "tbody": 4, "tfoot": 4, "table": 5}
"""An end tag closes no element of a higher rank, as in libxml2."""

NONE, BODY, CLUTTER, COMMENTS = range(4)
"""What an element's names hint at. Within a name the strongest counts, as in `article-comments`."""
DESCRIBES = 4

_CLUTTER_WORDS = (
    "ad ads adv aside author authors banner bio complementary contentinfo credit credits cta date dialog foot hidden "
    "hide login menu meta metadata more nav navi next pager popular prev print rating search skip sr tags timestamp "
    "toc tools"
)
_CLUTTER_STEMS = (
    "advert breadcrumb byline caption consent cookie copyright disclaimer dropdown footer gdpr modal navbar navigation "
    "newsletter offcanvas overlay pagination popup postmeta promo recommend related share sharing sidebar signup "
    "social sponsor subscri teaser toolbar tooltip trending noprint"
)
SPELLING = f"{ascii_lowercase}-^$"
"""A name is read as its words in lower case: `mainNav_2` is `^-main-nav-$`."""
_NAMES = {
    BODY: [
        f"-{article}{gap}{body}-$"
        for article in ("article", "entry", "post", "story", "blog", "news")
        for gap in ("", "-")
        for body in ("body", "content", "text")
    ],
    CLUTTER: [f"-{word}-" for word in _CLUTTER_WORDS.split()] + _CLUTTER_STEMS.split(),
    COMMENTS: [
        "kommentar",
        "disqus",
        "-respond-",
        *(f"comment{then}" for then in SPELLING if then != "a"),
        "commentai",
    ],
    # These say what a post is about, or what stands beside an element, not what the element is.
    DESCRIBES: ["^-tag-", "^-category-", "^-type-", "^-format-", "-has-", "-with-", "-no-", "-not-", "-without-"],
}

FACTOR, MASK = 131, (1 << 48) - 1


def key_of(name: str) -> int:
    return reduce(lambda key, byte: (key * FACTOR + byte) & MASK, name.encode(), 0)


class Tables(NamedTuple):
    tags: np.ndarray
    """Rows of sorted keys, traits, the traits that each ends, and ranks."""
    entities: np.ndarray
    """Rows of sorted keys and code points."""
    names: np.ndarray
    """An automaton: by state, the next state for each symbol, and at last the highest hint that ends there."""


@cache
def tables() -> Tables:
    tags: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
    for column, table in enumerate((_TRAITS, _ENDED_BY)):
        for trait, names in table.items():
            for name in names.split():
                tags[name][column] |= trait
    for name, rank in _RANKS.items():
        tags[name][2] = rank
    entities = {name: [ord(text[0])] for name, text in html5.items()}
    # Browsers read these numbers as Windows-1252.
    entities |= {f"#{byte}": [ord(bytes([byte]).decode("cp1252", "replace"))] for byte in range(128, 160)}
    return Tables(_by_key(tags), _by_key(entities), _automaton())


def _by_key(table: Mapping[str, list[int]]) -> np.ndarray:
    return np.array(sorted([key_of(name), *values] for name, values in table.items()), np.int64).T.copy()


def _automaton() -> np.ndarray:
    hints = {pattern: hint for hint, patterns in _NAMES.items() for pattern in patterns}
    prefixes = sorted(
        {pattern[:end] for pattern in hints for end in range(len(pattern) + 1)}, key=lambda one: (len(one), one)
    )
    states = {prefix: number for number, prefix in enumerate(prefixes)}
    table = np.zeros((len(states), len(SPELLING) + 1), np.int16)
    for prefix, state in states.items():
        table[state] = table[next((states[prefix[at:]] for at in range(1, len(prefix)) if prefix[at:] in states), 0)]
        table[state, -1] = max(table[state, -1], hints.get(prefix, NONE))
        for symbol, letter in enumerate(SPELLING):
            table[state, symbol] = states.get(prefix + letter, table[state, symbol])
    return table
