import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.corpus.sources.crawler import CrawlSettings
from orchestrator.corpus.sources.crawler.fetching import directives, read_markup, read_sitemap
from orchestrator.corpus.sources.crawler.frontier import Scope, host_of, looks_like_a_page, normalise
from orchestrator.corpus.sources.crawler.rounds import share_out

BASE = "https://example.org/a/b?x=1"


@pytest.mark.parametrize(
    ("reference", "url"),
    [
        ("HTTP://Example.ORG:80", "http://example.org/"),
        ("https://example.org.:443/a/./b/../c#top", "https://example.org/a/c"),
        ("//example.org:8443/", "https://example.org:8443/"),
        ("../%7euser/a%2fb c", "https://example.org/~user/a%2Fb%20c"),
        ("café?q=é", "https://example.org/a/caf%C3%A9?q=%C3%A9"),
        ("http://bücher.example/", "http://xn--bcher-kva.example/"),
        ("?utm_source=x&b=2&a=1&fbclid=y", "https://example.org/a/b?b=2&a=1"),
        ("/p;jsessionid=1F?PHPSESSID=2", "https://example.org/p"),
        (" \\c\n/d ", "https://example.org/c/d"),
        ("#top", BASE),
        ("http://user:secret@example.org/", "http://example.org/"),
        ("http://[2001:DB8::1]:81", "http://[2001:db8::1]:81/"),
        *((bad, None) for bad in ("mailto:a@example.org", "javascript:go()", "file:///x", "http://[", "http://a b/")),
        ("http://example.org:99999/", None),
        ("http://1]=[@/a", None),
        pytest.param("/" + "x" * 2000, None, id="long"),
    ],
)
def test_normalise(reference, url):
    assert normalise(reference, BASE) == url


@given(
    st.lists(st.sampled_from([*"/.?&#%:@[]\\ =é\0\ud800a1", "..", "%2e", "%2F", "//", "http://", "xn--"])).map("".join)
)
def test_any_reference_gives_nothing_or_a_stable_ascii_url(reference):
    if url := normalise(reference, BASE):
        assert url.isascii() and url.isprintable() and " " not in url and host_of(url)
        assert normalise(url) == url


@given(st.from_regex(r"(https?://[aB1.:-]{1,6})?(/[aZ1_.~-]{0,3}){1,4}", fullmatch=True))
def test_the_short_cut_for_plain_paths_changes_nothing(reference):
    assert normalise(reference, BASE) == normalise(f"{reference}?", BASE)


@pytest.mark.parametrize(("scope", "inside"), [("prefix", 2), ("host", 3), ("subdomains", 4), ("any", 6)])
def test_scope(scope, inside):
    rules = Scope(CrawlSettings(seeds=["https://example.org/docs/start"], scope=scope))
    hosts = ["example.org/docs/a", "www.example.org/docs/", "example.org/docs2", "a.example.org/", "anexample.org/"]
    urls = [f"http://{rest}" for rest in (*hosts, "example.org:81/docs/")]
    assert [url for url in urls if rules.has(url)] == urls[:inside]


def test_media_and_repeating_paths_are_no_pages():
    paths = ["a/b/a/b/a/b/a/b", "x.JPG", "2024/01/01/01", "view?file=x.jpg"]
    assert [looks_like_a_page(f"http://example.org/{path}") for path in paths] == [False, False, True, True]


def test_links_are_found_as_a_browser_would():
    markup = read_markup(
        """<BASE href=/root/><A title="a > b" HREF='one?a=1&amp;b=2&copy=3'><a id="x" href="two">
        <a href="paid" rel="nofollow"><a rel="nofollow" href="paid">
        <!-- <a href=hidden> --><script>"<a href=code>"</script><a data-href=no name=x><a rel="ugc nofollow" href=paid>
        <a title=it's href=three><meta http-equiv=Refresh content="0; URL=four"><frame src=five>
        <meta name=ROBOTS content=noindex><meta name=otherbot content=nofollow><meta name=ours content=noarchive>""",
        "ours",
    )
    assert markup.links == ["one?a=1&b=2&copy=3", "two", "three", "four", "five"]
    assert (markup.base, markup.robots) == ("/root/", ["noindex", "noarchive"])


@pytest.mark.parametrize("piece", ["<!--", "<script>", "<a ", '<a "', "<a x='\"", "<div>", "<loc> ", "<a href=&"])
def test_unclosed_markup_does_not_hang(piece):
    text = "<urlset>" + piece * 100_000
    assert not read_markup(text, "ours").links and not any(read_sitemap(text)[0])


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("NoIndex,nofollow", {"noindex", "nofollow"}),
        ("none", {"none", "noindex", "nofollow"}),
        ("otherbot: noindex, nofollow", set()),
        ("otherbot: noindex, ours: nofollow", {"nofollow"}),
        ("max-image-preview:none, noindex", {"noindex"}),
        ("max-image-preview: none", set()),
    ],
)
def test_directives(value, words):
    assert directives([value], "ours") == words


@given(st.integers(1, 10**6), st.lists(st.integers(1, 10**4), min_size=1, max_size=40))
def test_shares_add_up_and_the_first_has_one(total, weights):
    shares = share_out(total, weights)
    assert sum(shares) == total and shares[0] > 0 and min(shares) >= 0
