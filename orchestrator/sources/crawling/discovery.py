"""Finds the links in pages and sitemaps. No tree is built, so the time is linear in the size whatever the nesting."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from html import unescape

MAX_SITEMAP_BYTES = 50 << 20
MAX_LINKS = 50_000

_TAG = re.compile(
    r"""<(?=[abfmst!])(?:(a|area|base|frame|meta)\s((?:[^<>"']++|"[^"]{0,4096}+"|'[^']{0,4096}+'|["'])*+)>"""
    r"|!--.*?(?:-->|\Z)|(script|style|textarea)[\s>].*?(?:</\3|\Z))",
    re.I | re.S | re.A,
)
_PLAIN_LINK = re.compile(
    r"""<a (?:(?!rel=|href=)[a-z-]++="[^"]*+" )*+href="([^"&]++)"(?: (?!rel=)[a-z-]++="[^"]*+")*+>"""
)
_ATTRIBUTE = re.compile(r"""([^\s="'/]++)(?:\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|(\S*+)))?""")
# Only with its semicolon: in a URL, `&copy=1` is a parameter.
_ENTITY = re.compile(r"&#?\w{1,32};")
_REFRESH = re.compile(r"""url\s*=\s*['"]?([^'"]+)""", re.I)
_SITEMAP = re.compile(r"<(?:\w{1,20}:)?(urlset|sitemapindex)[\s>]")
_LOCATION = re.compile(r"<(?:\w{1,20}:)?loc>\s*+(?:<!\[CDATA\[([^<>]*)\]\]>|([^<]*+))")


@dataclass
class Markup:
    links: list[str] = field(default_factory=list)
    base: str | None = None
    robots: list[str] = field(default_factory=list)
    """The content of the meta tags that address all crawlers, or ours."""


def read_markup(page: str, crawler: str) -> Markup:
    markup = Markup()
    for match in _TAG.finditer(page):
        if not match[1]:
            continue
        if plain := _PLAIN_LINK.fullmatch(match[0]):  # Most are, and need no closer look.
            markup.links.append(plain[1])
            continue
        tag, found = match[1].lower(), reversed(_ATTRIBUTE.findall(match[2]))
        attributes = {name.lower(): double or single or bare for name, double, single, bare in found}
        target = attributes.get("src" if tag == "frame" else "href")
        if tag == "meta":
            content = attributes.get("content", "")
            if attributes.get("name", "").strip().lower() in ("robots", crawler):
                markup.robots.append(content)
            refresh = attributes.get("http-equiv", "").lower() == "refresh" and _REFRESH.search(content)
            target = refresh[1] if refresh else None
        if not target:
            continue
        if tag == "base":
            markup.base = markup.base or _unescape(target)
        elif "nofollow" not in attributes.get("rel", "").lower():
            markup.links.append(_unescape(target))
    del markup.links[MAX_LINKS:]
    return markup


def is_sitemap(text: str) -> bool:
    return bool(_SITEMAP.search(text, 0, 4096))


def read_sitemap(text: str) -> tuple[list[str], bool]:
    """The URLs in a sitemap of XML or plain text, and whether they are sitemaps themselves."""
    if not (root := _SITEMAP.search(text, 0, 4096)):
        return [line for line in text.split("\n", MAX_LINKS)[:MAX_LINKS] if line.startswith("http")], False
    matches = zip(range(MAX_LINKS), _LOCATION.finditer(text), strict=False)
    return [match[1] or _unescape(match[2] or "") for _, match in matches], root[1] == "sitemapindex"


def _unescape(value: str) -> str:
    return _ENTITY.sub(lambda entity: unescape(entity[0]), value) if "&" in value else value
