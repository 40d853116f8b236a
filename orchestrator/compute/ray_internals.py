"""The one module that reaches past Ray's public API. tests/compute/test_ray_internals.py fails when Ray changes it.

Ray reads its settings from the environment as it is imported, so each function imports what it needs itself.
Its native threads read the environment at any time, even after `ray.shutdown`, and adding a variable can free the table
under glibc's `getenv`, which crashes the process. Changing or removing one cannot. So ours are added before Ray starts.
"""

from __future__ import annotations

import logging
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

_SECONDS_BETWEEN_RENEWALS, _SECONDS_TO_LAPSE = 20, 120
_PLACEMENT_GROUP = "placement-group"


@contextmanager
def without_api_server() -> Iterator[None]:
    """Ray's API server asks cloud metadata addresses as a node starts, even with the dashboard and usage stats off."""
    from ray._private import node, utils

    with ExitStack() as stack:
        # There is also no autoscaler to run, and nobody to collect metrics for.
        for name in ("start_api_server", "start_monitor"):
            stack.enter_context(_replaced(node.Node, name, lambda *arguments, **options: None))
        stack.enter_context(_replaced(utils, "get_dashboard_dependency_error", ImportError))
        yield


def on_loopback_only() -> AbstractContextManager[None]:
    """For `ray.init`, in a process that may have imported Ray before the variable for this was set."""
    from ray._private import ray_constants

    return _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)


def start_node(head_address: str | None, ip: str | None, **settings: Any) -> tuple[str, Callable[[], bool]]:
    """As `ray start`, but as children of this process. Returns the head's address, and whether the node still lives."""
    from ray._private import node, parameter, services

    parameters = parameter.RayParams(
        node_ip_address=ip or services.get_node_ip_address(head_address),
        gcs_address=head_address,
        include_dashboard=False,
        # With these, as with the ports that are not named, the system picks a free one.
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=None,
        **settings,
    )
    started = node.Node(parameters, head=head_address is None, shutdown_at_exit=False, spawn_reaper=False)
    raylet = started.all_processes["raylet"][0].process
    return started.gcs_address, lambda: raylet.poll() is None


def draining_nodes() -> set[str]:
    return set(_cluster_state().get_draining_nodes())


def free_resources() -> dict[str, dict[str, float]]:
    """By node id."""
    return _cluster_state().available_resources_per_node()


def autoscaler_limits() -> dict[str, int]:
    return _cluster_state().get_max_resources_from_cluster_config() or {}


def silence_packaging() -> None:
    logging.getLogger("ray._private.runtime_env.packaging").setLevel(logging.WARNING)


class AutoscalerRequest:
    """Asks the autoscaler for machines. Ranks alone would never ask, since they start only where there is room.

    A cluster has one standing request, which Ray Train's coordinator rewrites every 20 seconds. So ours goes through
    that coordinator, where it adds to those of running ranks and of other jobs, and lapses if this process dies.
    """

    def __init__(self) -> None:
        from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator as coordination

        self._name = f"orchestrator-{uuid.uuid4().hex}"
        self._coordinator = coordination.get_or_create_autoscaling_coordinator()
        self._bundles: list[dict[str, int]] = []
        self._closing = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="autoscaler-request", daemon=True)
        self._renewer.start()

    def set(self, resource: str, count: int) -> None:
        self._bundles = [{resource: 1}] * count
        self._send()

    def close(self) -> None:
        self._closing.set()
        self._renewer.join()
        self._coordinator.cancel_request.remote(requester_id=self._name)

    def _renew(self) -> None:
        while not self._closing.wait(_SECONDS_BETWEEN_RENEWALS):
            self._send()

    def _send(self) -> None:
        self._coordinator.request_resources.remote(
            requester_id=self._name, resources=self._bundles, expire_after_s=_SECONDS_TO_LAPSE
        )


def torch_trainer(function: Callable[[], None], timeout: int, scratch: str, **options: Any) -> Any:
    """Ray Train's `TorchTrainer`, with our rendezvous and without the actors that would have nothing to do.

    `scratch` is a folder on this machine, which is also where Ray Train puts its controller.
    """
    from ray._private import worker
    from ray.train.torch import TorchTrainer
    from ray.train.torch import config as ray_torch
    from ray.train.v2._internal.callbacks import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2._internal.execution.callback import WorkerGroupCallback

    class NotePlacement(WorkerGroupCallback):
        def after_worker_group_start(self, worker_group: Any) -> None:
            group = worker_group.get_worker_group_state().placement_group_handle.placement_group
            Path(scratch, _PLACEMENT_GROUP).write_text(group.id.hex())

    class Backend(ray_torch._TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            with _joining_through(f"{scratch}/rendezvous"):
                super().on_start(worker_group, backend_config)

    @dataclass
    class BackendConfig(ray_torch.TorchConfig):
        backend_cls = Backend

    class LeanTrainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            # Each takes seconds to start, at every restart. The cleaner can ask only an API server what to clean.
            has_api_server = bool(worker._global_node.webui_url)
            idle = (DatasetsCallback,) if has_api_server else (DatasetsCallback, PlacementGroupCleanerCallback)
            needed = [callback for callback in super()._create_default_callbacks() if not isinstance(callback, idle)]
            return [*needed, NotePlacement()]

    return LeanTrainer(function, torch_config=BackendConfig(timeout_s=timeout), **options)


def release_placement(scratch: str) -> None:
    """After a kill by Ray's memory monitor, Ray Train leaves its placement group, and so its CPUs or GPUs, taken."""
    import ray
    from ray.util.placement_group import PlacementGroup

    if (noted := Path(scratch, _PLACEMENT_GROUP)).exists():
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(noted.read_text())))


def is_startup_timeout(error: BaseException) -> bool:
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(error, WorkerGroupStartupTimeoutError)


def is_lost_worker(error: BaseException) -> bool:
    from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

    return isinstance(error, WorkerHealthCheckFailedError)


def _joining_through(rendezvous_file: str) -> AbstractContextManager[None]:
    from ray.train.torch import config as ray_torch

    join: Any = partial(_join_process_group, rendezvous_file)
    join.__name__ = _join_process_group.__name__  # Ray Train names each call after its function.
    return _replaced(ray_torch, "_setup_torch_process_group", join)


def _join_process_group(rendezvous_file: str, **options: Any) -> None:
    from ray.train.torch import config as ray_torch
    from ray.util import get_node_ip_address

    address = get_node_ip_address()
    # Left alone, gloo looks up the host's name, which on Debian gives an address that no other node can reach.
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    # Over TCP, torch asks the machine's name server about its peer, even when that is the loopback address.
    if address == "127.0.0.1":
        options["init_method"] = f"file://{rendezvous_file}"
    ray_torch._setup_torch_process_group(**options)


def _cluster_state() -> Any:
    from ray._private.state import state

    return state


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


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
