"""One node of a Ray cluster that lives for one batch job. It shares no port, folder or process with another job."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from orchestrator.compute.cluster import OBJECT_STORE_BYTES, own_processes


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
        from ray._private import node, parameter, services

        memory = share.memory_bytes and max(share.memory_bytes - OBJECT_STORE_BYTES, OBJECT_STORE_BYTES)
        settings = parameter.RayParams(
            node_ip_address=share.ip or services.get_node_ip_address(head_address),
            gcs_address=head_address,
            num_cpus=share.cpus,
            num_gpus=share.gpus,
            memory=memory,
            object_store_memory=OBJECT_STORE_BYTES,
            temp_dir=own.folder,
            include_dashboard=False,
            # With these, as with the ports that are not named, the system picks a free one.
            min_worker_port=0,
            max_worker_port=0,
            dashboard_agent_listen_port=None,
        )
        with _deaf_to_the_scheduler():
            started = node.Node(settings, head=head_address is None, shutdown_at_exit=False, spawn_reaper=False)
        own.watch()
        raylet = started.all_processes["raylet"][0].process
        yield StartedNode(started.gcs_address, lambda: raylet.poll() is None)


def count_nodes() -> int:
    from orchestrator.compute.nodes import staying_nodes

    return len(staying_nodes())


@contextmanager
def _deaf_to_the_scheduler() -> Iterator[None]:
    """A scheduler's warning goes to every process of the job, and Ray must outlive it for the ranks to save.

    Processes inherit the blocked signals. They are ended with SIGKILL.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
