"""Joins the Ray cluster that this process belongs to, or starts a private one for as long as it is needed."""

from __future__ import annotations

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import psutil

from orchestrator.compute import reaper
from orchestrator.steps.job import Capacity
from orchestrator.steps.stopping import uninterruptible

# A socket's path may have 107 bytes, and Ray adds over 60 to its temporary folder's.
_LONGEST_TEMPORARY_FOLDER = 20
# Only handles on files pass through the object store. Ray's default would claim 30% of the memory.
_OBJECT_STORE_BYTES = 256 << 20

# Ray reads the token once in a process's life, so every cluster that this process starts has the same one.
_TOKEN = secrets.token_hex(32)

_PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on the loopback interface.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",  # Only the dashboard reads it.
    "RAY_TRAIN_ENABLE_STATE_ACTOR_RECONCILIATION": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class RayCompute:
    def __init__(self, private: bool) -> None:
        from orchestrator.compute.pool import Pool

        self._private = private
        self._pool = Pool()

    def cpus(self) -> int:
        from orchestrator.compute.nodes import staying_nodes

        return sum(node.cpus for node in staying_nodes())

    def capacity(self) -> Capacity:
        from orchestrator.compute.nodes import capacity

        return replace(capacity(), can_grow=not self._private)

    def map(
        self, function: Callable[[Any], Any], tasks: Sequence[Any], workers: int | None = None
    ) -> Iterator[tuple[int, Any]]:
        return self._pool.map(function, tasks, workers or max(1, self.cpus()))

    def run_ranks(self, function: Callable[[], None], workers: int, poll: Callable[[], None], timeout: float) -> None:
        from orchestrator.compute.ranks import run_ranks

        self._pool.shrink(0)  # The ranks need those CPUs.
        run_ranks(function, workers, poll, timeout)

    def close(self) -> None:
        self._pool.shrink(0)


@contextmanager
def connect() -> Iterator[RayCompute]:
    """Uses the cluster that is already connected or that `RAY_ADDRESS` names, as under `ray job submit`."""
    with ExitStack() as stack:
        connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        private = not connected and not os.environ.get("RAY_ADDRESS")
        if not connected:
            stack.enter_context(_private_cluster() if private else _joined_cluster())
        compute = RayCompute(private)
        stack.callback(compute.close)
        yield compute


@contextmanager
def _joined_cluster() -> Iterator[None]:
    import ray

    ray.init(logging_level=logging.WARNING)
    try:
        yield
    finally:
        with uninterruptible():
            ray.shutdown()


@contextmanager
def _private_cluster() -> Iterator[None]:
    short_enough = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER
    folder = tempfile.mkdtemp(prefix="ray-", dir=None if short_enough else "/tmp")
    # A token of its own keeps the machine's other users out, and leaves nothing in the home folder.
    environment = _PRIVATE_ENVIRONMENT | {"RAY_AUTH_TOKEN": _TOKEN}
    others = set(psutil.Process().children(recursive=True))
    watcher = None

    def ours() -> set[psutil.Process]:
        return set(psutil.Process().children(recursive=True)) - others

    with mock.patch.dict(os.environ, environment):
        import ray
        from ray._private import node, ray_constants

        try:
            # The API server asks cloud metadata addresses at start-up, even with the dashboard and usage stats off.
            with (
                mock.patch.object(node.Node, "start_api_server"),
                mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            ):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.WARNING,
                    _temp_dir=folder,
                )
            watcher = reaper.watch(ours(), folder)
            yield
        finally:
            with uninterruptible():
                before_shutdown = ours()
                ray.shutdown()
                reaper.clean_up(before_shutdown | ours(), folder)
                if watcher:
                    watcher.communicate()
