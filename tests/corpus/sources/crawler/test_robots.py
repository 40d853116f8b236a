import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.corpus.sources.crawler.robots import RobotsRules
from tests.corpus.sources.crawler.helpers import crawl, html


def rules(text):
    return RobotsRules(text.replace("|", "\n"), "mybot")


@pytest.mark.parametrize(
    "robots",
    [
        b"User-agent: my|Allow: /||User-agent: *|Disallow: /a",
        b"User-agent: mybot|Crawl-delay: 0|User-agent: b|Disallow: /a",
        b"User-agent: mybot|Unknown: record|User-agent: b|Disallow: /a",
        b"User-agent: MyBot/1.0|Disallow: /a",
        b"User-agent: *|Disallow: /a|Allow: /a/index.html",
        "User-agent: *|Disallow: /a # Formerly:\u2028Allow: /a/".encode(),
        "User-agent:\xa0*|Disallow:\xa0/a\xa0".encode(),
        b"User-agent: *|Disallow: /a/?caf\xe9|Disallow: /a/$",
    ],
)
def test_a_forbidden_page_is_never_asked_for(site, robots):
    server = site({"/robots.txt": robots.replace(b"|", b"\n"), "/": html("/a/", "/a/?caf%E9", "/b"), "*": html()})
    crawl(server, user_agent="mybot/1.0")
    assert server.paths == ["/robots.txt", "/", "/b"]


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        ("", "abc"),
        ("Disallow: /a|User-agent: *|Disallow: /b", "ac"),
        ("User-agent: *|Disallow: /|User-agent: mybot", "abc"),
        ("User-agent: *|Disallow: /|User-agent: mybot|Disallow:|User-agent: b|Disallow: /", "abc"),
        ("User-agent: mybot|Disallow: /a|User-agent: b|Disallow: /b|User-agent: mybot|Disallow: /c", "b"),
        ("User-agent: mybot2|User-agent: bot|Disallow: /a|User-agent: *|Disallow: /b", "ac"),
        ("User-agent: mybot||Sitemap: /map|User-agent: b|Disallow: /a", "bc"),
        ("useragent : b, mybot*|dissallow /a|  DISALLOW:b#c|Disallow: https://example.org/c|Allowed: /a", ""),
    ],
)
def test_the_groups_that_name_us_count_or_else_those_for_all(text, allowed):
    assert "".join(page for page in "abc" if rules(text).allow(f"https://example.org/{page}")) == allowed


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("User-agent: *|Crawl-delay: 2|User-agent: slow|Crawl-delay: 900|Disallow: /a", 2),
        ("User-agent: mybot|User-agent: b|Disallow: /a|Crawl-delay: 1.5|Request-rate: 2/1m 0100-0200", 30),
        ("User-agent: *|Crawl-delay: 9|Allow: /|User-agent: mybot|Crawl-delay: soon|Request-rate: 0/5", 0),
    ],
)
def test_a_delay_is_for_the_names_above_it(text, seconds):
    assert rules(text).delay == seconds


@pytest.mark.parametrize(
    ("pattern", "path"),
    [("/é", "/%c3%a9"), ("/%7Ea", "/~a"), ("/a%2A%24", "/a*$"), ("/?u=a://b", "/?u=a%3A%2F%2Fb"), ("/*%", "/a%20b")],
)
def test_two_spellings_of_a_path_are_one(pattern, path):
    found = rules(f"User-agent: *|Disallow: {pattern}")
    assert not found.allow(f"https://example.org{path}") and found.allow("https://example.org/a")


@given(
    st.lists(st.tuples(st.from_regex(r"/[ab?*]{0,5}\$?", fullmatch=True), st.booleans()), max_size=5),
    st.lists(st.from_regex(r"/[ab?]{0,6}", fullmatch=True), min_size=20, max_size=20),
)
def test_the_longest_match_decides_and_a_tie_allows(patterns, paths):
    found = rules(
        "|".join(["User-agent: *", *(f"{'Allow' if allows else 'Disallow'}: {one}" for one, allows in patterns)])
    )
    for path in paths:
        matches = [
            (len(pattern), allows)
            for pattern, allows in patterns
            if re.match(pattern.replace("?", "[?]").replace("*", ".*"), path)
        ]
        assert found.allow(f"https://example.org{path}") == max(matches, default=(0, True))[1]
