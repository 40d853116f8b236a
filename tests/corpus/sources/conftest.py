import pytest

from tests.corpus.sources.web import Site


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
