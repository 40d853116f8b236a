"""Joins a Ray cluster, starts a private one, or starts one node of a batch job's."""

from __future__ import annotations

import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from orchestrator.compute import ray_internals, reaper
from orchestrator.compute.ray_internals import add_ray_train_defaults, with_variables
from orchestrator.errors import InputError, StoppedError
from orchestrator.steps.process import uninterruptible

if TYPE_CHECKING:
    from orchestrator.compute.ray_compute import RayCompute


SUPPORTED_RAY = ("2.60", "2.61")
"""The releases that `ray_internals` is tested with."""
TOKEN_REMEDY = "Put the cluster's token in RAY_AUTH_TOKEN, or in ~/.ray/auth_token"
OBJECT_STORE_BYTES = 256 << 20
"""Only handles on files pass through the object store. Ray's default would claim 30% of the memory."""

# A socket's path may have 107 bytes, and Ray adds over 60 to its temporary folder's.
_LONGEST_TEMPORARY_FOLDER = 20

# Ray reads the token once in a process's life, so every cluster that this process starts has the same one.
_TOKEN = secrets.token_hex(32)

_WITHOUT_DASHBOARD = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",  # Only the dashboard reads it.
    "RAY_TRAIN_ENABLE_STATE_ACTOR_RECONCILIATION": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def is_supported(ray_version: str) -> bool:
    return ray_version.startswith(tuple(f"{release}." for release in SUPPORTED_RAY))


@contextmanager
def connect(address: str | None = None) -> Iterator[RayCompute]:
    """Uses the cluster that is already connected, or at `address`, or at `RAY_ADDRESS` as under `ray job submit`."""
    add_ray_train_defaults()
    address = address or os.environ.get("RAY_ADDRESS")
    with ExitStack() as stack:
        connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        private = not connected and not address
        if not connected:
            stack.enter_context(_joined_cluster(address) if address else _private_cluster())
        from orchestrator.compute.ray_compute import RayCompute  # Only now, since Ray reads its settings on import.

        compute = RayCompute(shared=not private)
        stack.callback(compute.close)
        yield compute


@contextmanager
def _joined_cluster(address: str) -> Iterator[None]:
    import ray

    cluster = f"the cluster at {address}"
    if not is_supported(ray.__version__):
        remedy = f"Start it with: pip install 'ray[default,train]~={SUPPORTED_RAY[-1]}.0'"
        wanted = " or ".join(SUPPORTED_RAY)
        raise InputError(f"{cluster} is joined with Ray {ray.__version__}, and we need {wanted}. {remedy}")
    try:
        ray.init(address, logging_level=logging.WARNING)
    except ray.exceptions.AuthenticationError:
        raise InputError(f"{cluster} refuses this machine's token. {TOKEN_REMEDY}") from None
    except ConnectionError as error:
        raise StoppedError(f"{cluster} does not answer: {error}") from None
    except RuntimeError as error:
        if "Version mismatch" not in str(error):
            raise
        raise InputError(f"{cluster} and this process need the same Ray and Python. {error}") from None
    try:
        yield
    finally:
        with uninterruptible():
            ray.shutdown()


@contextmanager
def _private_cluster() -> Iterator[None]:
    environment = {
        # A token of its own keeps the machine's other users out, and leaves nothing in the home folder.
        "RAY_AUTH_TOKEN": _TOKEN,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on the loopback interface.
    }
    with with_variables(environment), own_processes() as own:
        import ray

        with ray_internals.on_loopback_only():
            ray.init(
                address="local",
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                logging_level=logging.WARNING,
                _temp_dir=own.folder,
            )
        own.watch()
        yield


class OwnProcesses:
    """The processes that are started from now on, and a temporary folder for them."""

    def __init__(self) -> None:
        short_enough = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER
        self.folder = tempfile.mkdtemp(prefix="ray-", dir=None if short_enough else "/tmp")
        self.watcher: subprocess.Popen[bytes] | None = None
        self._others = set(psutil.Process().children(recursive=True))

    def now(self) -> set[psutil.Process]:
        return set(psutil.Process().children(recursive=True)) - self._others

    def watch(self) -> None:
        """Has them ended even if this process is killed."""
        self.watcher = reaper.watch(self.now(), self.folder)


@contextmanager
def own_processes() -> Iterator[OwnProcesses]:
    """For starting Ray. It ends what was started within it, and nothing else on the machine."""
    with with_variables(_WITHOUT_DASHBOARD):
        import ray

        own = OwnProcesses()
        try:
            with ray_internals.without_api_server():
                yield own
        finally:
            with uninterruptible():
                before_shutdown = own.now()
                ray.shutdown()
                reaper.clean_up(before_shutdown | own.now(), own.folder)
                if own.watcher:
                    own.watcher.communicate()


@dataclass(frozen=True)
class Share:
    """What the scheduler has given the job on this machine. Left alone, Ray would claim all of it."""

    cpus: int
    gpus: int
    memory_bytes: int | None
    ip: str | None
    """By default, the address by which this machine reaches the head."""


@dataclass(frozen=True)
class StartedNode:
    head_address: str
    is_alive: Callable[[], bool]


@contextmanager
def started_node(share: Share, head_address: str | None = None) -> Iterator[StartedNode]:
    """Starts the head, or a worker that joins `head_address`."""
    with own_processes() as own:
        memory = share.memory_bytes and max(share.memory_bytes - OBJECT_STORE_BYTES, OBJECT_STORE_BYTES)
        sizes = {"num_cpus": share.cpus, "num_gpus": share.gpus, "memory": memory}
        with _ignoring_scheduler_signals():
            started = ray_internals.start_node(
                head_address, share.ip, object_store_memory=OBJECT_STORE_BYTES, temp_dir=own.folder, **sizes
            )
        own.watch()
        yield StartedNode(*started)


def count_nodes() -> int:
    from orchestrator.compute.nodes import staying_nodes

    return len(staying_nodes())


def suspect_nodes() -> set[str]:
    """Those that the run has found slow or faulty, and those that have died."""
    import ray

    from orchestrator.compute.nodes import suspects

    return suspects | {node["NodeManagerHostname"] for node in ray.nodes() if not node["Alive"]}


@contextmanager
def _ignoring_scheduler_signals() -> Iterator[None]:
    """A scheduler's warning goes to every process of the job, and Ray must outlive it for the ranks to save.

    Processes inherit the blocked signals. They are ended with SIGKILL.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
