"""Checks a cluster before a run is trusted to it, and says how to mend what fails."""

from __future__ import annotations

import os
import platform
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestrator.compute.cluster import OBJECT_STORE_BYTES, is_supported
from orchestrator.errors import OrchestratorError
from orchestrator.steps.process import heavy_imports, release_of
from orchestrator.store.filesystem import first_contact
from orchestrator.store.folder import Folder
from orchestrator.store.reachability import Probe, marked
from orchestrator.training.preflight import GPU_REMEDY, NETWORK_REMEDY, SECONDS_FOR_ALL_REDUCE

if TYPE_CHECKING:
    from orchestrator.compute.ray_compute import RayCompute

_LIBRARIES = ("ray", "torch", "deepspeed", "transformers")
_SHARED_MEMORY = "/dev/shm"
_SECONDS_FOR_GPUS, _SECONDS_FOR_TRAINING = 900, 1200
_FINDINGS = "findings.json"

Nodes = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Finding:
    check: str
    found: str
    remedy: str | None = None
    """None when all is well."""


def examine(compute: RayCompute, store: str, gpu: bool = False) -> Iterator[Finding]:
    """With `gpu`, it also trains on every device."""
    try:
        _wait_for_workers(compute)
        nodes: Nodes = compute.on_every_node(_facts)
        yield check_versions(nodes)
        yield check_devices(nodes, compute.capacity().promised)
        yield (of_store := _check_store(compute, store))
        yield check_shared_memory(nodes)
        scratch = None if of_store.remedy else Folder(store) / f"doctor-{uuid.uuid4().hex}"
        yield from (of_ranks := _check_all_reduce(compute, scratch))
        if gpu and scratch and not any(finding.remedy for finding in of_ranks):
            capacity = compute.capacity()
            ranks = capacity.ranks if capacity.gpus else min(2, capacity.ranks)
            yield from _on_ranks(compute, "training", _train, ranks, scratch, "Send us this table")
    finally:
        compute.make_room(0)


def _wait_for_workers(compute: RayCompute) -> None:
    from orchestrator.compute.nodes import promised

    capacity = compute.capacity()
    wanted = capacity.promised or (1 if capacity.gpus else promised("CPUS") or 0)
    compute.make_room(wanted)
    deadline = time.monotonic() + _SECONDS_FOR_GPUS
    while compute.capacity().ranks < wanted and time.monotonic() < deadline:
        time.sleep(1)


def _facts() -> dict[str, Any]:
    from orchestrator.compute.nodes import own_gpus_and_fault

    versions = {"python": platform.python_version()} | {name: release_of(name) for name in _LIBRARIES}
    gpus, cuda_fault = own_gpus_and_fault()
    return {
        "versions": {name: version.partition("+")[0] for name, version in versions.items()},
        "gpus": gpus,
        "cuda_fault": cuda_fault,
        "shared_memory": shutil.disk_usage(_SHARED_MEMORY).total if os.path.isdir(_SHARED_MEMORY) else None,
    }


def check_versions(nodes: Nodes) -> Finding:
    by_versions = defaultdict(list)
    for name, facts in nodes.items():
        by_versions[", ".join(" ".join(pair) for pair in facts["versions"].items())].append(name)
    if len(by_versions) > 1:
        found = "; ".join(f"{names[0]} has {versions}" for versions, names in by_versions.items())
        return Finding("versions", found, "Give every node the same environment or image")
    (found,) = by_versions
    wrong = "not installed" in found or not is_supported(found.partition("ray ")[2])
    return Finding("versions", found, "Install this package, with its dependencies, on every node" if wrong else None)


def check_devices(nodes: Nodes, promised: int) -> Finding:
    gpus = sum(facts["gpus"] for facts in nodes.values())
    found = f"{gpus or 'no'} GPUs on {len(nodes)} node{'s' * (len(nodes) > 1)}"
    if blind := [name for name, facts in nodes.items() if facts["cuda_fault"]]:
        return Finding("devices", f"{found}, but torch on {blind[0]} says: {nodes[blind[0]]['cuda_fault']}", GPU_REMEDY)
    if gpus < promised:
        remedy = "Look at why the GPU workers do not start: quota, node selectors, tolerations or the image"
        return Finding("devices", f"{found}, where {promised} were asked for", remedy)
    return Finding("devices", found if gpus else f"{found}, so training will use CPUs")


def check_shared_memory(nodes: Nodes) -> Finding:
    sizes = {name: facts["shared_memory"] for name, facts in nodes.items() if facts["shared_memory"] is not None}
    if not sizes:
        return Finding("shared memory", f"this system has no {_SHARED_MEMORY}, and needs none")
    name = min(sizes, key=sizes.__getitem__)
    remedy = "Give it 1 GB or more: `shared_memory` in a Kubernetes profile, or --shm-size for Docker"
    found = f"the smallest {_SHARED_MEMORY} has {sizes[name] / 1e9:.2f} GB, on {name}"
    return Finding("shared memory", found, remedy if sizes[name] < 2 * OBJECT_STORE_BYTES else None)


def _check_store(compute: RayCompute, store: str) -> Finding:
    folder = Folder(store)
    try:
        with first_contact(f"{store} cannot be written"), marked(folder) as mark:
            faults = {node: found[0] for node, found in compute.on_every_node(Probe(mark)).items() if found}
            try:
                folder.write(mark.url.rpartition("/")[2], b"a rival", exclusive=True)
                remedy = "Leases need conditional writes (If-None-Match). Upgrade the server, or use another"
                return Finding("store", f"{store} lets two writers create the same file", remedy)
            except FileExistsError:
                pass
    except OrchestratorError as error:
        return Finding("store", str(error), "Check the address, AWS_ENDPOINT_URL and this machine's credentials")
    if faults:
        found, _, remedy = next(iter(faults.values())).explain(store, list(faults)).rpartition(". ")
        return Finding("store", found or remedy, remedy if found else "Give every node the right to write there")
    return Finding("store", f"every node reads and writes {store}")


def _check_all_reduce(compute: RayCompute, scratch: Folder | None) -> list[Finding]:
    from orchestrator.compute.nodes import room

    capacity = compute.capacity()
    nodes = sum(bool(node.gpus if capacity.gpus else node.cpus) for node in room(capacity.can_grow))
    ranks = capacity.ranks if capacity.gpus else nodes if nodes > 1 else min(2, capacity.ranks)
    if not ranks:
        return [Finding("all-reduce", "no node has a free device", "Start the workers, or wait for other jobs to end")]
    found = f"{ranks} ranks on {nodes} node{'s' * (nodes > 1)}, over {'NCCL' if capacity.gpus else 'gloo'}"
    check, spread = partial(_all_reduce, found), ranks == nodes
    findings = _on_ranks(compute, "all-reduce", check, ranks, scratch, NETWORK_REMEDY, SECONDS_FOR_ALL_REDUCE, spread)
    return findings or [Finding("all-reduce", found)]


def _on_ranks(
    compute: RayCompute,
    name: str,
    check: Callable[[Any], Iterable[Finding]],
    ranks: int,
    scratch: Folder | None,
    remedy: str,
    timeout: float = _SECONDS_FOR_TRAINING,
    spread: bool = False,
) -> list[Finding]:
    """The findings come back through the store. Those before a failure are kept."""
    failures = []
    try:
        compute.run_ranks(partial(_record, check, scratch), ranks, lambda: None, timeout, spread=spread)
    except OrchestratorError as error:
        failures.append(Finding(name, f"on {ranks} ranks: {error}", remedy))
    finally:
        recorded = scratch and scratch.read_json(_FINDINGS)
        if scratch:
            scratch.remove("")
    return [*(Finding(**finding) for finding in recorded or ()), *failures]


def _record(check: Callable[[Any], Iterable[Finding]], scratch: Folder | None) -> None:
    findings = []
    for finding in check(scratch):
        findings.append(asdict(finding))
        if scratch and os.environ["RANK"] == "0":
            scratch.write_json(_FINDINGS, findings)


def _train(scratch: Folder) -> Iterable[Finding]:
    with heavy_imports():
        from orchestrator.launch.gpu_checks import GpuChecks

    return GpuChecks(scratch)


def _all_reduce(found: str, scratch: Folder | None) -> Iterator[Finding]:
    from orchestrator.training import devices, interconnect

    devices.prepare(device := devices.own_device())
    rate, faults = interconnect.check(devices.ProcessGroup(SECONDS_FOR_ALL_REDUCE), device)
    remedy = "; ".join(fault.text for fault in faults) or None
    yield Finding("all-reduce", found + (f", at {rate / 1e9:.3g} GB/s" if rate else ""), remedy)
