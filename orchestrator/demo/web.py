"""Speeches as a crawl would find them: inside menus, among copies and beside junk."""

from __future__ import annotations

import html
from collections.abc import Iterator

from orchestrator.demo.text import speeches

_PAGE = """<!doctype html><html lang="en"><head><meta charset="utf-8"><title>{title}</title></head><body>
<nav><a href="/">Home</a> <a href="/years">By year</a> <a href="/join">Sign in</a></nav>
<main><article>{body}</article></main>
<footer><p>This site uses cookies. <a href="/terms">Terms of use</a></p></footer></body></html>"""
_NOTE = "This copy was made for the reading room, and may be passed on."


def crawl() -> bytes:
    return b"".join(_record(url, title, paragraphs) for url, title, paragraphs in _pages())


def _pages() -> Iterator[tuple[str, str, list[str]]]:
    passages = [(speech, *numbered) for speech in speeches("pages") for numbered in enumerate(speech.passages())]
    for index, (speech, number, passage) in enumerate(passages):
        path, title = f"{speech.id}/{number}", f"{speech.president}, {speech.year}"
        words = " ".join(passage).split()
        yield f"https://speeches.example/{path}", title, passage
        match index % 40:
            case 0 | 10 | 20 | 30:
                yield f"https://mirror.example/{path}", title, passage
            case 5 | 25:
                yield f"https://reprints.example/{path}", title, [*passage, _NOTE]
            case 7:
                keywords = sorted({word.lower() for word in words if word.isalpha() and len(word) > 5})
                yield f"https://keywords.example/{path}", title, [" ".join(keywords)]
            case 17:
                yield f"https://spam.example/{path}", title, [f"Buy the best essay on {' '.join(words[:9])} now!"] * 40
            case 27:
                yield f"https://speeches.example/{path}/teaser", title, [f"{' '.join(words[:25])} ... Read more."]


def _record(url: str, title: str, paragraphs: list[str]) -> bytes:
    page = _PAGE.format(title=html.escape(title), body="\n".join(f"<p>{html.escape(text)}</p>" for text in paragraphs))
    response = f"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n{page}".encode()
    headers = (
        f"WARC/1.1\r\nWARC-Type: response\r\nWARC-Target-URI: {url}\r\n"
        f"Content-Type: application/http; msgtype=response\r\nContent-Length: {len(response)}\r\n\r\n"
    )
    return headers.encode() + response + b"\r\n\r\n"
