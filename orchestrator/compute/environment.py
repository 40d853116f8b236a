"""The driver's environment variables, which Ray's native threads read at any time, even after `ray.shutdown`.

Adding a variable can free the table under a thread in glibc's `getenv`, which crashes the process. Changing or
removing one cannot. So ours are added before Ray starts.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

RANK_TIMEOUT = "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S"

_RAY_TRAIN_DEFAULTS = {
    RANK_TIMEOUT: "600",  # Each attempt replaces it with the config's.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "120",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # The driver watches for draining nodes.
}


def add_ray_train_defaults() -> None:
    for name, value in _RAY_TRAIN_DEFAULTS.items():
        os.environ.setdefault(name, value)


@contextmanager
def with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Afterwards the environment is as it was, whatever the block itself has set."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        # Only what differs: emptying the environment would add every variable again.
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})
