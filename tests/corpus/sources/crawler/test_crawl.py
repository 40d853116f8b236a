import gzip
import threading
import time
from contextlib import suppress
from itertools import repeat

import brotli
import pytest
from pydantic import ValidationError

import orchestrator
from orchestrator.errors import InputError
from orchestrator.steps.step import Result
from tests.corpus.sources.crawler.helpers import crawl, endless, html, read_archives
from tests.corpus.sources.helpers import Dying, configure, extract, sentence
from tests.corpus.sources.web import Reply, in_turn, redirect
from tests.support.command import Started
from tests.support.command import orchestrator as command
from tests.support.training import execute


def test_every_url_is_stored_once_or_counted(site):
    other = site({"*": html()})
    pages = {
        "/a": html("/", "a#top", "./a?utm_source=x", "/%61", "mailto:a@example.org", other.url, "/photo.jpg"),
        "/deep/b": html("c", head="<base href='/else/'>"),
        "/else/c": Reply(b"Plain words.", headers={"Content-Type": "text/plain"}),
        "/moved": redirect("/new", 301),
        "/loop": redirect("/loop"),
        "/away": redirect(other.url),
        "/odd": redirect("ftp://example.org/"),
        "/broken": Reply(status=500),
        "/image": Reply(b"GIF89a", headers={"Content-Type": "image/gif"}),
        "/cut": Reply(html(), cut_at=20),
        "/flaky": in_turn(Reply(html(), cut_at=20), html()),
    }
    server = site(pages | {"/": html(*pages, "/gone"), "/new": html()})
    crawled = crawl(server)
    assert crawled.paths == ["/", "/a", "/deep/b", "/else/c", "/flaky", "/new"]
    once = ("out_of_scope", "invalid_url", "http_500", "http_404", "not_text", "connection_failed")
    assert crawled.skipped == {"redirect": 2} | dict.fromkeys(once, 1)
    assert {path for path in server.paths if server.paths.count(path) > 1} == {"/cut", "/flaky"}
    assert crawled.summary["requests"] == len(server.log) and not other.log


def test_any_coding_gives_standard_warc_and_the_same_text(site):
    body = html("/end", text=sentence("één"))
    pages = {
        "/plain": Reply(body),
        "/gzip": Reply(gzip.compress(body), headers={"Content-Encoding": "gzip"}),
        "/chunked": Reply((body[:30], body[30:])),
        "/latin": Reply(body.decode().encode("cp1252"), headers={"Content-Type": "text/html; charset=windows-1252"}),
        "/brotli": Reply(brotli.compress(body), headers={"Content-Encoding": "br"}),
    }
    url = site(pages).url
    assert list(crawl(*(url + path for path in list(pages)[:3])).pages.values()) == [body] * 3
    extracted = extract({"crawl": {"seeds": [url + path for path in pages], "allow_private": True}})
    assert [(row["url"], row["text"]) for row in extracted.rows] == [(url + path, sentence("één")) for path in pages]


def test_sitemaps(site):
    server = site({"*": html()})
    url = server.url
    listed = f"<urlset><url><loc> {url}/a?x=1&amp;y=2 </loc></url><url><loc><![CDATA[{url}/b]]></loc></url></urlset>"
    index = "".join(f"<sitemap><loc>{url}/{name}</loc></sitemap>" for name in ("map.xml.gz", "map.txt", "index.xml"))
    server.pages |= {
        "/robots.txt": f"Sitemap: {url}/index.xml".encode(),
        "/index.xml": Reply(f"<sitemapindex>{index}</sitemapindex>".encode(), headers={"Content-Type": "text/xml"}),
        "/map.xml.gz": Reply(gzip.compress(listed.encode()), headers={"Content-Type": "application/gzip"}),
        "/map.txt": f"{url}/c\r\n{site({}).url}/elsewhere\r\n".encode(),
    }
    crawled = crawl(server)
    assert (crawled.paths, crawled.skipped) == (["/", "/a?x=1&y=2", "/b", "/c"], {"sitemap": 3})
    assert crawl(server, max_depth=0).paths == ["/"]
    del server.pages["/robots.txt"]
    assert crawl(f"{url}/index.xml").paths == ["/a?x=1&y=2", "/b", "/c"]


def test_depth_and_exclude(site):
    server = site({"*": endless})
    assert crawl(server, max_depth=2).paths == ["/", "/1", "/2", "/3", "/4", "/5", "/6"]
    assert crawl(server, max_depth=2, exclude="/[23]$").paths == ["/", "/1", "/4"]


def test_links_cross_partitions(site):
    servers = [site({}) for _ in range(12)]
    for server, following in zip(servers, [*servers[1:], servers[0]], strict=True):
        server.pages["/"] = html(following.url, servers[3].url)
    assert len(crawl(servers[0], scope="any").pages) == 12
    assert all(server.paths == ["/robots.txt", "/"] for server in servers)


@pytest.mark.parametrize("limit", [1, 7, 60])
def test_max_pages_holds_exactly_against_endless_calendars(site, limit):
    servers = [site({"*": endless, "/robots.txt": b""}) for _ in range(5)] + [site({"/": html(), "/robots.txt": b""})]
    crawled = crawl(*servers, max_pages=limit)
    assert len(crawled.pages) == limit and crawled.summary["ended_by"] == "max_pages"
    assert sum(path != "/robots.txt" for server in servers for path in server.paths) == limit
    found = len(servers) + 2 * sum(path != "/robots.txt" for server in servers[:-1] for path in server.paths)
    assert crawled.skipped == {"not_reached": found - limit}


def test_every_url_left_is_counted_once_whichever_partition_has_it(site):
    others = [site({}) for _ in range(24)]
    first = site({"/": html(*(other.url for other in others * 2))})
    assert crawl(first, scope="any", max_pages=1).skipped == {"not_reached": len(others)}


@pytest.mark.slow
def test_limits_per_host_and_on_time(site):
    crawled = crawl(site({"*": endless}), site({"*": endless}), max_pages_per_host=3)
    assert (crawled.paths, crawled.skipped) == (["/", "/", "/1", "/1", "/2", "/2"], {"max_pages_per_host": 8})
    assert crawl(site({"*": endless}), max_seconds=2, delay=0.02).summary["ended_by"] == "max_seconds"


def test_endless_runs_that_store_nothing_end(site, monkeypatch):
    monkeypatch.setattr("orchestrator.corpus.sources.crawler.fetching.SPARE_REQUESTS", 30)
    hidden = site({"*": lambda request: Reply(endless(request), headers={"X-Robots-Tag": "noindex"})})
    bouncing = site({"/robots.txt": b"", "*": lambda request: redirect(f"{request.path}x")})
    with pytest.raises(InputError, match=r"30 host_fruitless, 29 noindex, 10 redirect, 1 too_many_redirects"):
        crawl(hidden, bouncing)


def test_bombs_and_endless_bodies_are_counted(site):
    pages = {
        "/gzip": Reply(gzip.compress(bytes(1 << 20)) * 4000, headers={"Content-Encoding": "gzip"}),
        "/brotli": Reply(brotli.compress(bytes(50 << 20), quality=1), headers={"Content-Encoding": "br"}),
        "/members": Reply(gzip.compress(b"<p>" * 50) * 200_000, headers={"Content-Encoding": "gzip"}),
        "/endless": Reply(repeat(b"<p>" * 100_000)),
    }
    crawled = crawl(site(pages | {"/": html(*pages)}))
    assert (crawled.paths, crawled.skipped) == (["/"], {"too_large": 4})


def test_an_answer_that_breaks_a_parser_costs_only_itself(site, monkeypatch):
    odd = site({"/robots.txt": b"User-agent: *\nRequest-rate: 1/" + b"9" * 400, "/": html()})
    assert crawl(odd, site({"/": html()})).skipped == {"wait_too_long": 1}
    monkeypatch.setattr("orchestrator.corpus.sources.crawler.robots._delay", lambda field, value: float(int(value[2:])))
    crawled = crawl(odd, site({"/": html()}))
    assert crawled.skipped == {"robots_unreachable": 1} and "OverflowError" in str(crawled.summary["examples"])


@pytest.mark.slow
def test_a_dripping_host_times_out(site, monkeypatch):
    monkeypatch.setattr("orchestrator.corpus.sources.crawler.fetching.TIMEOUT_SECONDS", 1.5)
    server = site({"/": html("/drip")})
    server.pages["/drip"] = lambda request: Reply(time.sleep(0.01) or b"." for _ in repeat(0))
    assert crawl(server).skipped == {"timeout": 1}


def test_a_request_that_outlasts_its_round_is_cut_off_and_tried_again(site, monkeypatch):
    monkeypatch.setattr("orchestrator.corpus.sources.crawler.rounds.ROUND_SECONDS", (1, 20))
    monkeypatch.setattr("orchestrator.corpus.sources.crawler.rounds.GRACE_SECONDS", 0.05)
    monkeypatch.setattr("tests.support.jobs.InProcess.cpus", lambda compute: 1)  # Its tasks run one after another.
    released = threading.Event()
    slow = site({"/": lambda request: released.wait(20) and html()})
    quick = site({"*": endless, "/10": lambda request: released.set() or html()})
    crawled = crawl(slow, quick, max_pages_per_host=12, delay=0.12)
    assert released.is_set() and slow.paths.count("/") == 2
    assert len(crawled.pages) == 13 and "timeout" not in crawled.skipped


def test_it_resumes_after_any_task_and_on_any_cluster_without_fetching_again(site, short_rounds, tmp_path):
    servers, crawled, compute = [site({"*": endless}) for _ in range(4)], None, Dying()
    while not crawled:
        with suppress(KeyboardInterrupt):
            crawled = crawl(*servers, store=tmp_path, compute=compute, max_pages=40, delay=0.04)
    assert len(compute.deaths) > 3 and len(crawled.pages) == 40
    assert all(len(set(server.paths)) == len(server.paths) and min(server.gaps) >= 0.04 for server in servers)


@pytest.mark.slow
def test_a_new_extractor_or_filter_does_not_crawl_again(site, tmp_path, any_store):
    server, file = site({"*": endless}), tmp_path / "crawl.yaml"
    file.write_text(f"corpus: {{sources: [crawl: {{seeds: [{server.url!r}], max_pages: 3, allow_private: true}}]}}")
    plain = [f"store={any_store}", "corpus.filters=[]", "corpus.dedup=[]", "corpus.extractor=fast"]
    first = execute(orchestrator.load(file, plain))
    assert first.result("corpus").summary["documents_out"] == 3 and "Crawled 3 pages" in first.notes[0]
    second = execute(orchestrator.load(file, [*plain, "corpus.extractor=precise", "corpus.languages=[en]"]))
    assert not second.stages["corpus"]["cached"] and len(server.log) == 4


@pytest.mark.cluster
@pytest.mark.ray
@pytest.mark.slow
def test_on_ray_a_killed_worker_costs_at_most_its_round(site, tmp_path):
    servers = [site({"*": endless}) for _ in range(8)]
    source = {"seeds": [server.url for server in servers], "max_pages": 80, "delay": 0.2, "allow_private": "true"}
    (tmp_path / "crawl.yaml").write_text(
        f"corpus: {{sources: [crawl: {source}], extractor: fast, filters: [], dedup: [], workers: 2}}"
    )
    with Started("run", "crawl.yaml", "--json", cwd=tmp_path) as run:
        run.wait_until(lambda: sum(len(server.log) for server in servers) > 20)
        run.processes("_Worker.run")[0].kill()
        run.wait()
        assert Result.open(run.json["stages"]["corpus"]["url"]).summary["documents_out"] == 80
    assert len(read_archives(tmp_path.glob("store/crawl/*/warc/*"))) == 80
    assert all(min(server.gaps) >= 0.2 for server in servers)
    assert command("run", "crawl.yaml", "--json", cwd=tmp_path).json["stages"]["corpus"]["cached"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs `seeds` or `links`"),
        ({"seeds": ["example.org"]}, "whole web address"),
        ({"seeds": "https://me:secret@example.org"}, "does not log in"),
        ({"seeds": "https://example.org", "min_score": 3}, "without `links`"),
        ({"seeds": "https://example.org", "exclude": ["("]}, "not a regular expression"),
        ({"seeds": "https://example.org", "user_agent": "a\nb"}, "should be ASCII"),
    ],
)
def test_config_errors(settings, message):
    with pytest.raises(ValidationError, match=message):
        configure({"crawl": settings})
