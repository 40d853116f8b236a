"""Only the pure function meets addresses other than loopback, and names are resolved by a stub."""

import socket

import pytest

from orchestrator.corpus.sources.crawler.fetching import is_public
from orchestrator.errors import InputError
from tests.corpus.sources.crawler.helpers import crawl, html
from tests.corpus.sources.web import redirect

PRIVATE = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 255.255.255.255 :: ::1
fe80::1 fe80::1%lo fd00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1:: 2130706433 127.1"""


def test_which_addresses_are_public():
    assert [address for address in PRIVATE.split() if is_public(address)] == []
    assert all(map(is_public, ["93.184.216.34", "2606:2800::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"]))


@pytest.fixture
def names(monkeypatch):
    table = {}

    def resolve(host, port, *arguments, **keywords):
        if host not in table:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port)) for address in table[host]]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return table


@pytest.mark.parametrize("host", ["127.0.0.1", "inside.test", "2130706433", "[::ffff:127.0.0.1]"])
def test_a_private_seed_is_refused_with_the_remedy(site, names, host):
    names["inside.test"] = ["127.0.0.1"]
    inside = site({"/": html()})
    with pytest.raises(InputError, match=r"1 private_address.*set `allow_private`") as failure:
        crawl(f"http://{host}:{inside.server_port}/", allow_private=False)
    assert failure.value.key == "corpus.sources.0.crawl" and not inside.log


def test_no_link_redirect_sitemap_or_name_leads_inside(site, names, monkeypatch):
    monkeypatch.setattr(
        "orchestrator.corpus.sources.crawler.fetching.is_public", lambda address: address == "127.0.0.1"
    )
    names.update({"outside.test": ["127.0.0.1"], "inside.test": ["127.0.0.2"], "both.test": ["127.0.0.1", "127.0.0.2"]})
    inside = site({"*": html()}, "127.0.0.2")
    by_name = [f"http://{name}.test:{inside.server_port}/" for name in ("inside", "both")]
    sly = site({"/robots.txt": redirect(f"{inside.url}/rules"), "/": html()})
    outside = site(
        {
            "/robots.txt": f"Sitemap: {inside.url}/map.xml".encode(),
            "/": html(f"{inside.url}/linked", "/away", *by_name, sly.url),
            "/away": redirect(f"{inside.url}/redirected"),
        }
    )
    crawled = crawl(f"http://outside.test:{outside.server_port}/", allow_private=False, scope="any", delay=0)
    assert (crawled.paths, crawled.skipped) == (["/"], {"private_address": 6, "redirect": 1})
    assert not inside.log


def test_an_unknown_name_is_the_cause(names):
    with pytest.raises(InputError, match=r"robots_unreachable.*nowhere\.test.*not known"):
        crawl("http://nowhere.test/", delay=0)


def test_a_host_that_is_not_loopback_gets_a_second_between_requests(site, names):
    names["outside.test"] = ["127.0.0.1"]
    outside = site({"/": html()})
    crawl(f"http://outside.test:{outside.server_port}/")
    assert outside.gaps[0] >= 1
