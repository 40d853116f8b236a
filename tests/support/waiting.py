"""Waiting for an event, with a deadline so that a test fails instead of hanging."""

import time


def until(condition, seconds=300, what=lambda: "", every=0.25):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"it never got there:\n{what()}"
        time.sleep(every)
    return value
