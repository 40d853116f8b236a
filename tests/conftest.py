from tests.support.network import isolate

# First of all, while this process still has one thread.
ISOLATED = isolate()

import gc  # noqa: E402
import os  # noqa: E402

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from tests.support.shared import unavailable  # noqa: E402

pytest_plugins = ["tests.support.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every combination of layouts, not a covering few")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_collection_finish():
    gc.freeze()  # The libraries that the tests have imported hold no garbage, and take long to search.


def pytest_sessionstart():
    if os.environ.get("CI") and not ISOLATED:
        pytest.exit("CI must run the tests in a network namespace of their own", returncode=1)


@pytest.fixture
def private_network():
    """For tests that start a Ray head with its API server, which asks cloud metadata addresses."""
    if not ISOLATED:
        unavailable("needs a private network namespace")
