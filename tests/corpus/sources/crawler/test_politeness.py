import gzip
import time
from email.utils import formatdate

import pytest

from orchestrator.errors import InputError
from orchestrator.store.remote import seconds_to_wait
from tests.corpus.sources.crawler.helpers import crawl, endless, html
from tests.corpus.sources.web import Reply, in_turn, redirect

PAGES = {"/": html("/open", "/private/a", "/private/open"), "*": html()}
RULES = b"User-agent: *\nDisallow: /private\nAllow: /private/open$\n"
ALL = ["/", "/open", "/private/a", "/private/open"]


@pytest.mark.parametrize(
    "robots",
    [
        RULES,
        b"\xef\xbb\xbf" + RULES.replace(b"\n", b"\r") + b"# caf\xe9",
        b"User-agent: *\nDisallow: /\n\n" + RULES.replace(b"*", b"Orchestrator"),
        Reply(gzip.compress(RULES), headers={"Content-Encoding": "gzip"}),
        b"#" * 499_000 + b"\n" + RULES + b"#" * 50_000 + b"\nDisallow: /open\n",
        RULES.ljust((500 << 10) - len(b"\nAllow: /private/a")) + b"\nAllow: /private/another\n",
        in_turn(Reply(status=503), RULES),
        redirect("/moved/4"),
    ],
    ids=["plain", "saved", "named", "gzip", "long", "cut-line", "busy", "five-redirects"],
)
def test_robots_txt_is_obeyed(site, robots):
    moved = {f"/moved/{hop}": redirect(f"/moved/{hop - 1}") for hop in range(1, 5)} | {"/moved/0": RULES}
    server = site(PAGES | moved | {"/robots.txt": robots})
    crawled = crawl(server)
    assert (crawled.paths, crawled.skipped) == (["/", "/open", "/private/open"], {"robots": 1})
    assert server.paths[0] == "/robots.txt" and "/private/a" not in server.paths


@pytest.mark.parametrize("robots", [Reply(RULES, 404), Reply(RULES, 403), redirect("/robots.txt")])
def test_an_unavailable_robots_txt_allows_all(site, robots):
    assert crawl(site(PAGES | {"/robots.txt": robots})).paths == ALL


@pytest.mark.parametrize("robots", [Reply(status=500), Reply(status=503), Reply(status=429), Reply(RULES, cut_at=5)])
def test_an_unreachable_robots_txt_forbids_all_until_the_next_run(site, robots, tmp_path):
    server = site(PAGES | {"/robots.txt": robots})
    with pytest.raises(InputError, match=r"stored no page.*robots.txt cannot be read"):
        crawl(server, store=tmp_path)
    assert server.paths == ["/robots.txt"] * 3
    del server.pages["/robots.txt"]
    assert crawl(server, store=tmp_path).paths == ALL


def test_robots_txt_is_kept_across_rounds_until_it_is_old(site, short_rounds, monkeypatch):
    fresh, stale = site({"*": endless}), site({"*": endless})
    crawl(fresh, max_pages=8, delay=0.03)
    monkeypatch.setattr("orchestrator.corpus.sources.crawler.fetching.MAX_AGE_SECONDS", 0)
    crawl(stale, max_pages=8, delay=0.03)
    assert fresh.paths.count("/robots.txt") == 1 < stale.paths.count("/robots.txt")


def test_it_names_itself(site):
    server = site(PAGES | {"/robots.txt": RULES.replace(b"*", b"mybot")})
    assert crawl(server).paths == ALL
    assert all(request.headers["User-Agent"].startswith("orchestrator/") for request in server.log)
    assert crawl(server, user_agent="MyBot/2 (+https://example.org/)").skipped == {"robots": 1}
    assert server.log[-1].headers["User-Agent"] == "MyBot/2 (+https://example.org/)"


@pytest.mark.parametrize(("asked", "set"), [(0.13, 0.01), (0.01, 0.13)])
def test_the_longer_delay_holds_across_rounds(site, short_rounds, asked, set):
    server = site({"*": endless, "/robots.txt": b"User-agent: *\nCrawl-delay: %f" % asked})
    crawl(server, max_pages=4, delay=set)
    assert len(server.gaps) == 4 and min(server.gaps) >= 0.13


def test_retry_after_holds_across_rounds(site, short_rounds):
    server = site({"/": html("/a", "/b"), "/a": in_turn(Reply(b"", 429, {"Retry-After": "1"}), html()), "/b": html()})
    assert crawl(server).paths == ["/", "/a", "/b"]
    assert server.paths[2:] == ["/a", "/a", "/b"] and server.gaps[2] >= 1


def test_retry_after_may_be_a_date_or_nonsense():
    assert 50 < seconds_to_wait(formatdate(time.time() + 60, usegmt=True)) <= 60
    assert [seconds_to_wait(value) for value in ("", "soon", "-5", "nan", formatdate(0))] == [0] * 5


def test_a_host_that_asks_for_too_long_a_wait_is_left_alone(site):
    busy = site({"/": html("/a", "/b"), "/a": Reply(b"", 503, {"Retry-After": "86400"})})
    slow = site({"/robots.txt": b"User-agent: *\nCrawl-delay: 86400", "/": html()})
    assert crawl(busy, slow).skipped == {"wait_too_long": 3}
    assert (busy.paths, slow.paths) == (["/robots.txt", "/", "/a"], ["/robots.txt"])


def test_a_failing_host_is_given_up(site):
    server = site({"/robots.txt": b"", "/": html(*map(str, range(50))), "*": Reply(status=503)})
    assert crawl(server).skipped == {"http_503": 3, "host_failing": 47}
    assert len(server.log) == 12


def test_nofollow_and_noindex(site):
    server = site(
        {
            "/": html("/a", "/b", "/c", "/d") + b"<a rel=nofollow href=/never>",
            "/a": html("/from-a", head='<meta name="robots" content="noindex">'),
            "/b": html("/never", head='<meta name="robots" content="nofollow">'),
            "/c": Reply(html("/never"), headers={"X-Robots-Tag": "none"}),
            "/d": Reply(html(), headers={"X-Robots-Tag": "otherbot: noindex"}),
            "/from-a": html(),
        }
    )
    crawled = crawl(server)
    assert (crawled.paths, crawled.skipped) == (["/", "/b", "/d", "/from-a"], {"noindex": 2})


def test_hosts_are_asked_at_once_but_each_one_request_at_a_time(site):
    def slowly(request):
        time.sleep(0.05)
        return endless(request)

    servers = [site({"*": slowly}) for _ in range(6)]
    crawl(*servers, max_pages_per_host=3)
    assert all(min(server.gaps) >= 0.05 for server in servers)
    assert any(b.log[0].time < a.log[-1].time < b.log[-1].time for a in servers for b in servers)
