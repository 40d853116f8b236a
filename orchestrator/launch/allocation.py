"""What runs on the nodes of a SLURM job: Ray, with what SLURM has granted and no more."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import psutil

from orchestrator.compute.cluster import connect
from orchestrator.compute.environment import add_ray_train_defaults
from orchestrator.compute.node import Share, count_nodes, started_node
from orchestrator.errors import InputError, OrchestratorError, StoppedError
from orchestrator.steps.stopping import interruptible, uninterruptible

INTERFACE = "ORCHESTRATOR_INTERFACE"
ANNOUNCEMENT = "RAY_HEAD="
"""The batch script waits for a line that starts with this, and then starts the other nodes."""
_SECONDS_FOR_NODES_TO_JOIN = 600


def share_of(environment: Mapping[str, str]) -> Share:
    cpus = int(environment.get("SLURM_CPUS_PER_TASK") or environment["SLURM_CPUS_ON_NODE"])
    visible = [name for name in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    granted = "SLURM_STEP_GPUS" in environment or "SLURM_JOB_GPUS" in environment
    gpus = int(environment.get("SLURM_GPUS_ON_NODE") or len(visible) * granted)
    mebibytes = (
        int(environment.get("SLURM_MEM_PER_NODE", 0))
        or cpus * int(environment.get("SLURM_MEM_PER_CPU", 0))
        or gpus * int(environment.get("SLURM_MEM_PER_GPU", 0))
    )
    interface = environment.get(INTERFACE)
    return Share(cpus, gpus, mebibytes << 20 or None, _address_of(interface) if interface else None)


@contextmanager
def as_head() -> Iterator[None]:
    """Within this block, this process is connected to a cluster of all the job's nodes."""
    share, nodes = share_of(os.environ), int(os.environ["SLURM_JOB_NUM_NODES"])
    add_ray_train_defaults()  # `connect` would add them too late, since the node starts Ray first.
    with started_node(share) as head:
        print(f"{ANNOUNCEMENT}{head.head_address}", flush=True)
        with connect(head.head_address), interruptible():
            deadline = time.monotonic() + _SECONDS_FOR_NODES_TO_JOIN
            while (joined := count_nodes()) < nodes:
                if time.monotonic() > deadline:
                    raise StoppedError(f"only {joined} of {nodes} nodes have joined Ray at {head.head_address}")
                time.sleep(0.25)
            print(f"Ray is up on {nodes} × {share.cpus} CPUs and {share.gpus} GPUs", file=sys.stderr, flush=True)
            yield


def as_worker(head_address: str) -> None:
    """Serves until the head is gone. A signal is for the head to act on, which needs this node to save."""
    with uninterruptible():
        if _answers(head_address):
            with started_node(share_of(os.environ), head_address) as worker:
                while _answers(head_address):
                    if not worker.is_alive():
                        raise OrchestratorError(f"Ray has died on {socket.gethostname()}")
                    time.sleep(1)


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except ConnectionRefusedError:
        return False
    except OSError:  # A busy or unreachable head is for Ray to judge.
        pass
    return True


def _address_of(interface: str) -> str:
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET
    }
    if interface not in addresses:
        known = ", ".join(addresses)
        raise InputError(f"the profile's `interface` is {interface}, but {socket.gethostname()} has only {known}")
    return addresses[interface]
