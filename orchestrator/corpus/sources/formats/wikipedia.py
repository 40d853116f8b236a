"""MediaWiki XML dumps. Pages are cut at their tags, which a dump escapes everywhere else, and parsed one by one."""

from __future__ import annotations

import re
from urllib.parse import quote
from xml.etree import ElementTree

from orchestrator.corpus.sources.formats.base import Content, Format, Options, Records
from orchestrator.corpus.sources.records import (
    MAX_RECORD_BYTES,
    OVER_RECORD_LIMIT,
    TOO_LARGE,
    Damage,
    Drop,
    Record,
    Truncated,
)
from orchestrator.corpus.sources.tables import pick

_ROOT = re.compile(rb"\s*(<\?xml[^>]*>\s*)?<mediawiki\b")
_BASE = re.compile(rb"<base>([^<]*/)[^</]*</base>")
_FIELDS = {"id": "id", "title": "title", "timestamp": "revision[last()]/timestamp"}


def _read(content: Content) -> Records:
    site = base[1].decode(errors="replace") if (base := _BASE.search(content.head)) else None
    buffer, number, ended = b"", 0, False
    while not ended:
        try:
            line = content.stream.readline()
            parts, length = [buffer, line], len(buffer) + len(line)
            while line and b"</page>" not in line:
                line = content.stream.readline()
                length += len(line)
                parts += [line] if length <= MAX_RECORD_BYTES else []
        except Damage as damage:
            buffer, number = b"", number + 1
            yield Damage(damage.cause, f"page {number}")
            continue
        *pages, buffer = b"".join(parts).split(b"</page>")
        ended = not line
        if length > MAX_RECORD_BYTES:
            buffer, number = b"", number + 1
            yield Drop(TOO_LARGE, OVER_RECORD_LIMIT, f"page {number}")
        for page in pages:
            number += 1
            yield _record(page[max(page.find(b"<page>"), 0) :] + b"</page>", f"page {number}", site, content.options)
    if b"</mediawiki>" not in buffer:
        raise Truncated("the file is cut off: it ends before the dump does", f"page {number + 1}")


def _record(page: bytes, place: str, site: str | None, options: Options) -> Record | Drop:
    try:
        element = ElementTree.fromstring(page)
    except ElementTree.ParseError as error:
        return Damage(f"it is not valid XML ({error})", place)
    if element.findtext("ns", "0") != "0" or element.find("redirect") is not None:
        return Drop("not_article")
    title = element.findtext("title", "").replace(" ", "_")
    url = site + quote(title, safe="/:(),") if site else None
    fields = pick({name: element.findtext(path) for name, path in _FIELDS.items()}, options.metadata)
    return Record("wikitext", element.findtext("revision[last()]/text", "").encode(), place, url, fields=fields)


FORMAT = Format(lambda head, options: bool(_ROOT.match(head)), _read)
