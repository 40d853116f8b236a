"""The profile of a Kubernetes cluster with KubeRay.

The API server does not check the pods inside a RayJob, so a wrong name would only show as pods that never appear.
"""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from orchestrator.config.section import Section
from orchestrator.launch.profiles import BaseProfile, Line, Mebibytes, Natural, Positive, Words, matching

_LABEL = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"

Name = Annotated[Words, matching(_NAME, "a name of small letters, digits, '-' and '.'")]
Key = Annotated[Words, matching(f"({_NAME}/)?{_LABEL}", "a key such as example.org/pool")]
Value = Annotated[Words, matching(f"({_LABEL})?", "up to 63 letters, digits, '-', '_' and '.'")]
Image = Annotated[Words, matching(r"[\w][\w./:@-]*", "an image such as example.org/orchestrator:cpu")]

_SPOT_LABELS = {
    "cloud.google.com/gke-spot": "true",
    "cloud.google.com/gke-preemptible": "true",
    "eks.amazonaws.com/capacityType": "SPOT",
    "karpenter.sh/capacity-type": "spot",
    "kubernetes.azure.com/scalesetpriority": "spot",
}


class Toleration(Section):
    key: Key | None = None
    """The taint's key."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """`Exists` takes no value."""
    value: Value | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """By default, any."""

    @model_validator(mode="after")
    def _check_operator(self) -> Self:
        if self.value if self.operator == "Exists" else not self.key:
            raise ValueError("needs either a `key`, or `operator: Exists` without a `value`")
        return self


class Volume(Section):
    claim: Name
    """A PersistentVolumeClaim that many nodes can mount at once."""
    path: Annotated[Line, matching(r"/[^:]+", "an absolute path")]
    """Where every pod has it."""


class Pods(Section):
    cpus: Positive = 2
    """CPUs for each pod."""
    memory: Mebibytes = Field("8G")  # type: ignore[assignment]
    """Memory for each pod, shared memory included."""
    shared_memory: Mebibytes = Field("1G")  # type: ignore[assignment]
    """The size of `/dev/shm`, which Ray and NCCL use."""
    node_selector: dict[Key, Value] = {}
    """Labels that a node must have."""
    tolerations: list[Toleration] = []
    """Taints that a node may have."""
    resources: dict[Key, Positive] = {}
    """Other devices for each pod, such as `{rdma/hca: 1}`."""
    ray_start: dict[str, Line] = {}
    """More options for `ray start`, without their dashes."""

    @model_validator(mode="after")
    def _check_memory(self) -> Self:
        if not 512 <= self.shared_memory < self.memory:
            raise ValueError("`shared_memory` should be at least 512M, and less than `memory`, which includes it")
        return self


class Workers(Pods):
    workers: Positive = 1
    """The most pods of this kind. They start when there is work for them, and go when there is none."""
    spot: bool = False
    """Runs them on spot nodes, and else never."""
    grace_seconds: Annotated[int, Field(ge=10, le=86400)] = 120
    """How long a pod that is told to go has for a checkpoint. The cloud's own notice may be shorter."""
    image: Image | None = None
    """By default, the profile's."""


class GpuWorkers(Workers):
    gpus: Positive = 1
    """GPUs for each pod."""


class KubernetesProfile(BaseProfile):
    kind: Literal["kubernetes"]
    context: Line | None = None
    """The `kubectl` context. By default, the current one."""
    namespace: Name | None = None
    """By default, the context's."""
    image: Image
    """An image with this release, such as `cluster/Dockerfile` builds."""
    image_pull_secrets: list[Name] = []
    """Secrets for a private registry."""
    secret: Name | None = None
    """A Secret whose keys become environment variables, such as `AWS_SECRET_ACCESS_KEY`."""
    service_account: Name | None = None
    """The pods' service account, for credentials that the cloud attaches to one."""
    volumes: list[Volume] = []
    """Folders that every pod mounts."""
    labels: dict[Key, Value] = {}
    """Labels for the RayJob and its pods, such as a queue's."""
    annotations: dict[Key, Words] = {}
    """Annotations for the pods."""
    head: Pods = Field({})  # type: ignore[assignment]
    """The pod that runs the driver, and no other work. It is never on a spot node."""
    cpu: Workers | None = None
    """For the stages up to `tokens`."""
    gpu: GpuWorkers | None = None
    """For training. They start when it does."""
    spot_labels: Annotated[dict[Key, Value], Field(min_length=1)] = _SPOT_LABELS
    """A node with any of these is a spot node. By default, the labels of GKE, EKS, Karpenter and AKS."""
    retries: Natural = 3
    """How often a failed job starts again on a new Ray cluster, and resumes."""
    keep_seconds: Natural = 60
    """How long the pods stay after the job has ended."""
    spec: dict[str, JsonValue] = {}
    """Other fields of the RayJob's `spec`, laid over ours."""

    @property
    def most_ranks(self) -> int | None:
        if self.gpu:
            return self.gpu.workers * self.gpu.gpus
        return self.cpu.workers * self.cpu.cpus if self.cpu else None

    @model_validator(mode="after")
    def _check_pods(self) -> Self:
        if not (self.cpu or self.gpu):
            raise ValueError("needs `cpu`, `gpu` or both, since the head does no work")
        for name, pods in {"head": self.head, "cpu": self.cpu, "gpu": self.gpu}.items():
            if pods and not getattr(pods, "spot", False) and pods.node_selector.items() & self.spot_labels.items():
                remedy = "the run would end with the head" if name == "head" else "say `spot: true` too"
                raise ValueError(f"{name}.node_selector asks for a spot node: {remedy}")
        return self
