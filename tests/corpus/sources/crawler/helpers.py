"""Runs the crawl step in process, and reads what it leaves with an independent WARC reader."""

import tempfile
from dataclasses import dataclass
from urllib.parse import urlsplit

from warcio.archiveiterator import ArchiveIterator

from orchestrator.corpus.steps import source_steps
from tests.corpus.sources.helpers import configure, sentence
from tests.support.jobs import build


@dataclass
class Crawled:
    summary: dict
    pages: dict
    """The content, by URL."""

    @property
    def paths(self):
        return sorted(urlsplit(url)._replace(scheme="", netloc="").geturl() for url in self.pages)

    @property
    def skipped(self):
        return self.summary["skipped"]


def html(*links, head="", text=None):
    anchors = "".join(f'<a href="{link}">link</a>' for link in links)
    article = f"<article><p>{text or sentence(len(links))}</p></article>"
    return f"<html><head>{head}</head><body><nav>{anchors}</nav>{article}</body></html>".encode()


def endless(request):
    """A calendar: every page links to two new ones."""
    number = int(request.path.strip("/")) if request.path.strip("/").isdigit() else 0
    return html(f"/{2 * number + 1}", f"/{2 * number + 2}", text=sentence(f"{request.headers['Host']}/{number}"))


def read_archives(paths):
    pages = {}
    for path in paths:
        with open(path, "rb") as stream:
            for number, record in enumerate(ArchiveIterator(stream, check_digests="raise")):
                content, url = record.content_stream().read(), record.rec_headers["WARC-Target-URI"]
                record.raw_stream.read()
                assert record.digest_checker.passed
                assert record.rec_type == ("response" if number else "warcinfo")
                assert record.rec_headers["WARC-Record-ID"] and record.rec_headers["WARC-Date"]
                if number:
                    assert url not in pages
                    pages[url] = content
    return pages


def crawl(*seeds, store=None, compute=None, **settings):
    config = configure({"crawl": {"seeds": [getattr(s, "url", s) for s in seeds], "allow_private": True} | settings})
    with tempfile.TemporaryDirectory() as scratch:
        result = build(source_steps(config)[0].needs[0], config, store or scratch, compute)
        pages = read_archives(file.url for file in result.files.values())
    assert len(pages) == result.summary["pages"]
    return Crawled(result.summary, pages)
