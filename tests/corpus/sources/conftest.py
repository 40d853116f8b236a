from contextlib import ExitStack

import pytest

from tests.corpus.sources.web import Site
from tests.support.proxy import FaultyProxy


@pytest.fixture
def site():
    """Starts a `Site`, which lasts as long as the test."""
    started = []

    def start(pages, address="127.0.0.1"):
        started.append(Site(pages, address))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def behind_proxy(site, short_pauses):
    """Starts a `Site`, and returns the proxy that stands before it."""

    def start(pages):
        proxy = proxies.enter_context(FaultyProxy(site(pages).url))
        proxy.stall_seconds = 0.4
        return proxy

    with ExitStack() as proxies:
        yield start
