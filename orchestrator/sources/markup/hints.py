"""What the names that authors give to elements say about them. They are conventions of the web, never of one site."""

from __future__ import annotations

import re
from enum import IntEnum
from functools import lru_cache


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
