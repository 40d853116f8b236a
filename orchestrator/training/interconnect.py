"""Times an all-reduce over all ranks and between neighbouring nodes, which singles out a node with a slow link."""

from __future__ import annotations

import glob
import socket
import time
from collections.abc import Mapping
from statistics import median
from typing import Any

import torch
from torch import distributed

from orchestrator.errors import OrchestratorError
from orchestrator.training.devices import ProcessGroup
from orchestrator.training.status import Finding

_FASTEST_TCP = 4e9
"""In bytes per second. InfiniBand of 100 Gb/s reaches three times as much."""
_SLOW_LINK_SHARE = 1 / 3


def check(group: ProcessGroup, device: torch.device) -> tuple[float, list[Finding]]:
    """The bus bandwidth in bytes per second, and what is wrong with it. All ranks take part."""
    own = socket.gethostname(), device.type == "cuda" and bool(glob.glob("/sys/class/infiniband/*"))
    node_of_rank, has_infiniband = zip(*group.gather(own), strict=True)
    nodes, rate = list(dict.fromkeys(node_of_rank)), _bus_bandwidth(device)
    # Each node meets both its neighbours in a ring. Every second pair goes first, so that half of them run at once.
    best = 0.0
    for first in [*range(0, len(nodes), 2), *range(1, len(nodes), 2)] if len(nodes) > 2 else ():
        pair = nodes[first], nodes[(first + 1) % len(nodes)]
        channel = distributed.new_group([rank for rank, node in enumerate(node_of_rank) if node in pair])
        if own[0] in pair:
            best = max(best, _bus_bandwidth(device, channel))
            distributed.destroy_process_group(channel)
    rates, bests = zip(*group.gather((rate, best)), strict=True)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    by_node = dict(zip(node_of_rank, bests, strict=True))
    return min(rates), judge(min(rates), by_node, len(nodes) > 1 and all(has_infiniband))


def judge(rate: float, best_by_node: Mapping[str, float], has_infiniband: bool) -> list[Finding]:
    usual = median(best_by_node.values())
    findings = [
        Finding(f"{node} reaches its neighbours at {own / 1e9:.3g} GB/s, and other nodes at {usual / 1e9:.3g}", node)
        for node, own in best_by_node.items()
        if own < _SLOW_LINK_SHARE * usual
    ]
    if has_infiniband and rate < _FASTEST_TCP and not findings:
        return [Finding("the nodes have InfiniBand, and this is the speed of TCP. NCCL_DEBUG=INFO tells why")]
    return findings


def report(group: ProcessGroup, device: torch.device) -> list[Finding]:
    """For the log of a run: the speed, and then what is wrong."""
    rate, faults = check(group, device)
    return [Finding(f"an all-reduce over {group.size} ranks reaches {rate / 1e9:.3g} GB/s"), *faults]


def _bus_bandwidth(device: torch.device, channel: Any = None) -> float:
    """As NCCL's own tests count it, so that it does not depend on the number of ranks."""
    rank, size = distributed.get_rank(channel), distributed.get_world_size(channel)
    values, seconds = torch.empty(1 << (26 if device.type == "cuda" else 20), device=device), []
    for _ in range(4):
        started = time.perf_counter()
        distributed.all_reduce(values.fill_(rank % 2 + 1), group=channel)
        values[0].item()  # Reading a value waits for the device.
        seconds.append(time.perf_counter() - started)
    if not (values == size + size // 2).all():
        raise OrchestratorError(f"an all-reduce gives a wrong sum on {socket.gethostname()}")
    return 2 * (size - 1) / size * values.nbytes / min(seconds)
