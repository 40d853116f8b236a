"""How the ranks find each other. It mends two defaults of Ray Train's set-up of torch.distributed."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import psutil
from ray.train.torch import config as ray_torch
from ray.util import get_node_ip_address


def _join(meeting_file: str, **options: Any) -> None:
    address = get_node_ip_address()
    # Left alone, gloo looks up the host's name, which on Debian gives an address that no other node can reach.
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    # Over TCP, torch asks the machine's name server about its peer, even when that is the loopback address.
    if address == "127.0.0.1":
        options["init_method"] = f"file://{meeting_file}"
    ray_torch._setup_torch_process_group(**options)


class _Backend(ray_torch._TorchBackend):
    def on_start(self, worker_group: Any, backend_config: MeetingConfig) -> None:
        join: Any = partial(_join, backend_config.meeting_file)
        join.__name__ = _join.__name__  # Ray Train names each call after its function.
        with mock.patch.object(ray_torch, "_setup_torch_process_group", join):
            super().on_start(worker_group, backend_config)


@dataclass
class MeetingConfig(ray_torch.TorchConfig):
    meeting_file: str = ""
    """Where ranks that are all on this machine meet."""

    backend_cls = _Backend
