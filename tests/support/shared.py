"""Real data that is kept outside the repository, and other things that a machine may lack."""

import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"


def unavailable(reason):
    """Skips the test, except in CI, where everything must be there."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def shared_data(relative):
    path = SHARED / "data" / relative
    if not path.exists():
        unavailable(f"needs ../shared/data/{relative}")
    return path
