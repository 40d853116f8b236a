"""Asks Ray's autoscaler for machines. Ranks alone would never ask, since they start only where there is room.

A cluster has one standing request, which Ray Train's coordinator rewrites every 20 seconds. So ours goes through that
coordinator, where it adds to those of running ranks and of other jobs, and lapses if this process dies.
"""

from __future__ import annotations

import threading
import uuid

from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import get_or_create_autoscaling_coordinator

_SECONDS_BETWEEN_RENEWALS, _SECONDS_TO_LAPSE = 20, 120


class Demand:
    def __init__(self) -> None:
        self._name = f"orchestrator-{uuid.uuid4().hex}"
        self._coordinator = get_or_create_autoscaling_coordinator()
        self._bundles: list[dict[str, int]] = []
        self._closing = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="demand", daemon=True)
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
