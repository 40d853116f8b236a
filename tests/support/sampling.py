import pytest


def usually(chosen, cases):
    """All `cases` of a test whose every case starts ranks. Only the `chosen` run without `--exhaustive`."""
    cases = list(cases)
    assert set(chosen) <= set(cases)
    return [pytest.param(*case, marks=() if case in chosen else pytest.mark.exhaustive) for case in cases]
