"""A list of links with scores, as WebText was made."""

import gzip

import pytest

from orchestrator.errors import InputError
from tests.corpus.sources.crawler.helpers import crawl, html
from tests.corpus.sources.web import redirect

ROWS = [("/good", 3), ("/moved", 12.5), ("/poor", 2), ("/wiki/x", 9), ("/good#again", 4), ("-", 7)]


def table(header, line, url):
    return header + "".join(line % (url + path if path != "-" else "self.post", score) for path, score in ROWS)


@pytest.mark.parametrize(
    "save",
    [
        lambda url: table("url,score\n", "%s,%s\n", url).encode(),
        lambda url: table("Links of May\r\n\r\nURL;Score;Note\r\n", "%s;%s;x\r\n", url).encode("utf-16"),
        lambda url: gzip.compress(table("", '{"url": "%s", "score": %s}\n', url).encode()),
        lambda url: table("", "%s\t%s\r\n\r\n", url).encode("utf-8-sig"),
    ],
    ids=["csv", "spreadsheet", "jsonl", "text"],
)
def test_only_the_listed_pages_that_score_enough_are_fetched(site, tmp_path, save):
    other = site({"/there": html()})
    server = site({"*": html("/unlisted"), "/moved": redirect(f"{other.url}/there"), "/robots.txt": b"Sitemap: /map"})
    (file := tmp_path / "links").write_bytes(save(server.url))
    crawled = crawl(links=str(file), min_score=3, exclude="/wiki/")
    assert crawled.paths == ["/good", "/there"] and server.paths == ["/robots.txt", "/good", "/moved"]
    assert crawled.skipped == {"low_score": 1, "excluded": 1, "invalid_url": 1, "redirect": 1}
    assert crawl(links=str(file)).paths == ["/good", "/poor", "/there", "/wiki/x"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("url,karma\nhttp://127.0.0.1/,3\nhttp://127.0.0.1/a,3\n", "no field 'score'; the fields are: url, karma"),
        ("url;score\nhttp://127.0.0.1/;3,5\n", "line 2: the score '3,5' is not a number"),
        ("http://127.0.0.1/ 3\nhttp://127.0.0.1/a\n", "line 2: it has no score"),
        ('{"link": "http://127.0.0.1/"}\n', "line 1: it is not a JSON object with the field 'url'"),
        ("", "links: it is empty"),
        ("<html><body></body></html>", "should be CSV, JSON or plain text"),
    ],
)
def test_a_wrong_list_is_named(tmp_path, content, message):
    (file := tmp_path / "links").write_text(content)
    with pytest.raises(InputError, match=message) as failure:
        crawl(links=str(file), min_score=3)
    assert str(file) in str(failure.value) and failure.value.key == "corpus.sources.0.crawl.links"
