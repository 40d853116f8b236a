"""What the cluster's machines can hold right now."""

from __future__ import annotations

from typing import NamedTuple

import ray
from ray._private.state import state

from orchestrator.steps.job import Capacity


class Node(NamedTuple):
    cpus: int
    gpus: int


def staying_nodes() -> list[Node]:
    """The nodes that are alive and not being drained."""
    draining = state.get_draining_nodes()
    return [
        Node(int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0)))
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] not in draining
    ]


def capacity() -> Capacity:
    nodes = staying_nodes()
    # Dead nodes count here: a run that has lost its GPUs must wait for them, not carry on at a crawl on CPUs.
    has_gpus = any(node["Resources"].get("GPU") for node in ray.nodes())
    ranks = sum(node.gpus if has_gpus else node.cpus for node in nodes)
    leaving = set(state.get_draining_nodes())
    if leaving:
        job, table = ray.get_runtime_context().get_job_id(), ray.util.placement_group_table()
        groups = [group for name, group in table.items() if name.endswith(job) and group["state"] == "CREATED"]
        leaving &= {node for group in groups for node in group["bundles_to_node_id"].values()}
    return Capacity(ranks, has_gpus, frozenset(leaving))
