"""What the cluster's machines can hold right now, and what is still to come."""

from __future__ import annotations

import os
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray

from orchestrator.compute import ray_internals
from orchestrator.errors import InputError
from orchestrator.steps.job import Capacity

suspects: set[str] = set()
"""The nodes that this driver has found slow or faulty."""


class Node(NamedTuple):
    cpus: int
    gpus: int


def staying_nodes() -> list[dict[str, Any]]:
    """Ray's entries for the nodes that are alive and not being drained."""
    draining = ray_internals.draining_nodes()
    return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining]


def total_cpus() -> int:
    return sum(int(node["Resources"].get("CPU", 0)) for node in staying_nodes())


def own_gpus_and_fault() -> tuple[int, str | None]:
    """On a worker: the GPUs that Ray has on this node, and why torch cannot use them all."""
    here = ray.get_runtime_context().get_node_id()
    gpus = next(int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["NodeID"] == here)
    if not gpus:
        return 0, None
    # In a process of its own, so that this worker holds no GPU. Ray may have hidden them all, since it reserved none.
    variables = {name: value for name, value in os.environ.items() if (name, value) != ("CUDA_VISIBLE_DEVICES", "")}
    script = f"from torch import cuda; cuda.init(); n = cuda.device_count(); exit(n < {gpus} and f'only {{n}} found')"
    tried = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    return gpus, (tried.stderr.strip() or "it crashed").splitlines()[-1][:300] if tried.returncode else None


def oom_kills() -> int:
    """The processes that this machine's kernel has killed for their memory, also at the limit of a container."""
    with suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def room(shared: bool) -> list[Node]:
    """What each staying node has for our ranks. On a `shared` cluster that is what is free, and what they hold."""
    free: dict[str, Any] = ray_internals.free_resources() if shared else {}
    held: dict[str, Any] = _held_by_our_ranks() if shared else {}

    def count(node: dict[str, Any], resource: str) -> int:
        total, name = node["Resources"].get(resource, 0), node["NodeID"]
        ours = free.get(name, {}).get(resource, 0) + held.get(name, {}).get(resource, 0)
        return int(min(total, ours) if shared else total)

    return [Node(count(node, "CPU"), count(node, "GPU")) for node in staying_nodes()]


def capacity(shared: bool) -> Capacity:
    expected = promised("GPUS") if shared else None
    coming = shared and (bool(expected) if expected is not None else bool(ray_internals.autoscaler_limits().get("GPU")))
    # Dead nodes count here: a run that has lost its GPUs must wait for them, not carry on at a crawl on CPUs.
    has_gpus = coming or any(node["Resources"].get("GPU") for node in ray.nodes())
    ranks = sum(node.gpus if has_gpus else node.cpus for node in room(shared))
    leaving = ray_internals.draining_nodes()
    if leaving:
        leaving &= set(_held_by_our_ranks())
    cpus = promised("CPUS") if shared and not has_gpus else None
    coming_cpus = max(0, cpus - total_cpus()) if cpus else 0
    return Capacity(ranks, has_gpus, frozenset(leaving), shared, expected or 0, coming_cpus)


def promised(resource: str) -> int | None:
    """The `CPUS` or `GPUS` that the cluster will have once all its workers have started, if the launcher has said."""
    name = f"ORCHESTRATOR_{resource}"
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise InputError(f"{name} should be a whole number, not {text!r:.60}")
    return int(text) if text else None


def _held_by_our_ranks() -> dict[str, Counter[str]]:
    job, held = ray.get_runtime_context().get_job_id(), defaultdict[str, Counter[str]](Counter)
    for name, group in ray.util.placement_group_table().items():
        if name.endswith(job) and group["state"] == "CREATED":
            for index, node in group["bundles_to_node_id"].items():
                held[node].update(group["bundles"][index])
    return held
