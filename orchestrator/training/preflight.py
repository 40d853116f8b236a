"""Checks the GPUs and the interconnect when a run starts, which may be hours before training needs them."""

from __future__ import annotations

from functools import partial

from orchestrator.errors import BadNodesError, InputError, OrchestratorError, some_of
from orchestrator.steps.job import Compute, Progress, RanksLostError, RanksNotPlacedError
from orchestrator.steps.process import heavy_imports
from orchestrator.store.folder import Folder
from orchestrator.training.status import Finding

GPU_REMEDY = "Install torch with CUDA and a driver that is new enough for it, and let containers see the driver"
NETWORK_REMEDY = (
    "Open all ports between the nodes, and name the interface that joins them: `interface` in a SLURM "
    "profile, or else NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. NCCL_DEBUG=INFO tells more"
)
SECONDS_FOR_ALL_REDUCE = 120
_FINDINGS = "all-reduce.json"


def check_gpus(compute: Compute) -> None:
    if not compute.capacity().gpus:
        return
    from orchestrator.compute.nodes import own_gpus_and_fault

    faults = {node: fault for node, (gpus, fault) in compute.on_every_node(own_gpus_and_fault).items() if gpus}
    if bad := [node for node, fault in faults.items() if fault]:
        message = f"the GPUs of {some_of(bad)} do not work: {faults[bad[0]]}"
        raise BadNodesError(message, bad) if len(bad) < len(faults) else InputError(f"{message}. {GPU_REMEDY}")


def check_interconnect(compute: Compute, workers: int, scratch: Folder, progress: Progress) -> None:
    for is_last_try in (False, True):
        try:
            compute.run_ranks(partial(_time_all_reduce, scratch), workers, lambda: None, SECONDS_FOR_ALL_REDUCE)
            break
        except RanksNotPlacedError:
            return  # Others' work has taken the room. Training makes the same check when it starts.
        except RanksLostError as error:
            if is_last_try:
                raise OrchestratorError(
                    f"an all-reduce over {workers} ranks fails: {error}. {NETWORK_REMEDY}"
                ) from None
    for text, node, _ in scratch.read_json(_FINDINGS):
        progress.note(f"preflight: {text}")
        if node:
            compute.suspect(node)
    scratch.remove(_FINDINGS)


def _time_all_reduce(scratch: Folder) -> None:
    with heavy_imports():
        from orchestrator.training import devices, interconnect

    group, device = devices.ProcessGroup(SECONDS_FOR_ALL_REDUCE), devices.own_device()
    devices.prepare(device)
    findings: list[Finding] = interconnect.report(group, device)
    if group.rank == 0:
        scratch.write_json(_FINDINGS, findings)
