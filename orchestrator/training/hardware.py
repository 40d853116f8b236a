"""The machines that a training is planned for, as far as a profile describes them."""

from __future__ import annotations

import re
from dataclasses import dataclass

# By the names that `devices.peak_flops` knows, the memory in GB of each card's largest version. The first match counts.
CARDS = {
    "GB200": 186,
    "B200": 180,
    "GH200": 144,
    "H200 NVL": 141,
    "H200": 141,
    "H100 NVL": 94,
    "H100 PCIe": 80,
    "H100": 80,
    "A100": 80,
    "L40S": 48,
    "A40": 48,
    "A10": 24,
    "L4": 24,
    "V100": 32,
    "T4": 16,
    "MI300X": 192,
}
WITHOUT_BF16 = ("V100", "T4")
ASSUMED_CARD = "A100"


@dataclass(frozen=True)
class Hardware:
    """None stands for what is not known."""

    has_gpus: bool | None
    devices: int | None = None
    """GPUs, or else CPUs, over all nodes."""
    nodes: int | None = None
    node_bytes: int | None = None
    """Each node's host memory."""
    gpu_name: str = ""
    """In any scheduler's spelling, such as `a100_40g` or `NVIDIA-H100-80GB-HBM3`."""
    gpu_bytes: int | None = None
    network_gbps: float | None = None
    """Of each node."""
    is_allocated: bool = False
    """Whether the job holds all the devices, used or not."""
    job_seconds: float | None = None
    """How long one job may work."""
    max_requeues: int = 0

    @property
    def card(self) -> str | None:
        return next((name for name in CARDS if re.search(rf"\b{name}(?!\d)", self._words, re.IGNORECASE)), None)

    @property
    def stated_gpu_bytes(self) -> int | None:
        sizes = re.findall(r"\b(\d+)GB?\b", self._words, re.IGNORECASE)
        return self.gpu_bytes or (int(sizes[-1]) * 10**9 if sizes else None)

    @property
    def share_of_card(self) -> float:
        """A MIG instance such as `3g.20gb` has so many sevenths of one."""
        match = re.search(r"\b([1-7])g \d+gb\b", self._words, re.IGNORECASE)
        return int(match[1]) / 7 if match else 1

    @property
    def _words(self) -> str:
        return re.sub(r"[-_.]", " ", self.gpu_name)
