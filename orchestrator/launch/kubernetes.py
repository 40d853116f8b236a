"""The Kubernetes launcher: its profile, the RayJob manifest, and the checks of that.

The API server does not check the pods inside a RayJob, so a wrong name would only show as pods that never appear.
"""

from __future__ import annotations

import json
import re
import shlex
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, JsonValue, model_validator

from orchestrator.compute.cluster import OBJECT_STORE_BYTES, SUPPORTED_RAY
from orchestrator.config.section import Section, deep_merge
from orchestrator.errors import InputError, OrchestratorError, did_you_mean
from orchestrator.launch.launcher import (
    COMMAND,
    CPU_STAGES,
    SECRET_VARIABLE,
    VARIABLE,
    Handle,
    JobSpec,
    JobState,
    Launcher,
    Line,
    Mebibytes,
    Natural,
    Positive,
    RefusedError,
    Verbatim,
    call,
    matching,
)
from orchestrator.store.filesystem import is_local, redacted, without_secrets
from orchestrator.training.hardware import Hardware

_RESOURCE = "rayjobs.ray.io"
_OWN_DASHBOARD = "http://127.0.0.1:8265"
_REFUSALS = ("(BadRequest)", "(Forbidden)", "(NotFound)", "is invalid", "error validating")

_RDMA_DEVICE = re.compile(r"rdma|infiniband|\broce|hca|mlnx|hostdev|\befa\b|\bib\b", re.IGNORECASE)

_LABEL = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"

Name = Annotated[Verbatim, matching(_NAME, "a name of small letters, digits, '-' and '.'")]
Key = Annotated[Verbatim, matching(f"({_NAME}/)?{_LABEL}", "a key such as example.org/pool")]
Value = Annotated[Verbatim, matching(f"({_LABEL})?", "up to 63 letters, digits, '-', '_' and '.'")]
Image = Annotated[Verbatim, matching(r"[\w][\w./:@-]*", "an image such as example.org/orchestrator:cpu")]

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


class WorkerPods(Pods):
    workers: Positive = 1
    """The most pods of this kind. They start when there is work for them, and go when there is none."""
    spot: bool = False
    """Runs them on spot nodes, and else never."""
    grace_seconds: Annotated[int, Field(ge=10, le=86400)] = 120
    """How long a pod that is told to go has for a checkpoint. The cloud's own notice may be shorter."""
    image: Image | None = None
    """By default, the profile's."""


class GpuPods(WorkerPods):
    gpus: Positive = 1
    """GPUs for each pod."""
    lock_memory: bool | None = None
    """Gives Ray `IPC_LOCK`, without which NCCL cannot use RDMA. By default, if `resources` names such a device."""

    @property
    def locks_memory(self) -> bool:
        return any(map(_RDMA_DEVICE.search, self.resources)) if self.lock_memory is None else self.lock_memory


class KubernetesLauncher(Launcher):
    """Creates a KubeRay RayJob, through `kubectl`."""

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
    annotations: dict[Key, Verbatim] = {}
    """Annotations for the pods."""
    head: Pods = Field({})  # type: ignore[assignment]
    """The pod that runs the driver, and no other work. It is never on a spot node."""
    cpu: WorkerPods | None = None
    """For the stages up to `tokens`."""
    gpu: GpuPods | None = None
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
    def hardware(self) -> Hardware:
        pods, deadline = self.gpu or self.cpu, self.spec.get("activeDeadlineSeconds")
        assert pods
        named = (value for key, value in pods.node_selector.items() if re.search(r"gpu|accelerator", key))
        return replace(
            super().hardware,
            has_gpus=bool(self.gpu),
            devices=pods.workers * (self.gpu.gpus if self.gpu else pods.cpus),
            nodes=pods.workers,
            node_bytes=pods.memory << 20,
            gpu_name=self.gpu_model or " ".join(named),
            job_seconds=deadline if isinstance(deadline, int) else None,
        )

    @model_validator(mode="after")
    def _check_pods(self) -> Self:
        if not (self.cpu or self.gpu):
            raise ValueError("needs `cpu`, `gpu` or both, since the head does no work")
        for name, pods in {"head": self.head, "cpu": self.cpu, "gpu": self.gpu}.items():
            if pods and not getattr(pods, "spot", False) and pods.node_selector.items() & self.spot_labels.items():
                remedy = "the run would end with the head" if name == "head" else "say `spot: true` too"
                raise ValueError(f"{name}.node_selector asks for a spot node: {remedy}")
        return self

    def render(self, job: JobSpec, stages: Collection[str]) -> str:
        manifest = json.loads(json.dumps(ray_job(self, job, stages)))
        check_manifest(manifest)
        return yaml.dump(manifest, Dumper=_ManifestDumper, sort_keys=False, width=1 << 30)

    def start(self, job: JobSpec, stages: Collection[str]) -> Handle:
        if is_local(job.address) and not any(job.address.startswith(f"{v.path.rstrip('/')}/") for v in self.volumes):
            remedy = "Set `store` to a bucket, or mount the folder through the profile's `volumes`"
            raise InputError(f"{job.address} is in a folder that only this machine can see, and no pod. {remedy}")
        text = self.render(job, stages)
        where = {"context": self.context or call("kubectl", "config", "current-context").strip()}
        where |= {"namespace": self.namespace} if self.namespace else {}
        _check_references(self, where)
        _check_admission(yaml.safe_load(text), where)
        try:
            created = json.loads(
                _kubectl(where, "create", "--validate=strict", "--output=json", "--filename=-", text=text)
            )
        except RefusedError as error:
            if "no matches for kind" in str(error):
                raise InputError(
                    "this Kubernetes cluster has no RayJob resource: install the KubeRay operator"
                ) from None
            if any(phrase in str(error) for phrase in _REFUSALS):
                raise InputError(f"Kubernetes refuses the job: {error}") from None
            raise
        where["namespace"] = created["metadata"]["namespace"]
        output = shlex.join(["kubectl", *_flags(where), "logs", f"job/{job.job_name}"])
        return Handle(self.kind, [job.job_name], where, output)

    @classmethod
    def poll(cls, handle: Handle) -> JobState:
        found = _kubectl(handle.where, "get", _RESOURCE, handle.ids[0], "--ignore-not-found", "--output=json")
        if not found.strip():
            return JobState("ended", "deleted")
        status = json.loads(found).get("status", {})
        deployment = status.get("jobDeploymentStatus") or "New"
        if deployment in ("Complete", "Failed", "ValidationFailed"):
            last_line = status.get("message", "").strip().rpartition("\n")[2]
            return JobState("ended", f"{deployment}: {last_line}" if last_line else deployment)
        return JobState("running" if deployment == "Running" else "queued", deployment)

    @classmethod
    def stop(cls, handle: Handle) -> None:
        _kubectl(handle.where, "delete", _RESOURCE, handle.ids[0], "--ignore-not-found", "--wait=false")

    @classmethod
    def prevent_retry(cls, reason: str) -> None:
        """On the head. KubeRay retries every job that fails, whatever its exit status, but none that was stopped."""
        from orchestrator.compute.jobs_api import JobsApi, own_submission

        print(without_secrets(f"not to be retried: {reason}"), file=sys.stderr, flush=True)
        with suppress(OrchestratorError, KeyboardInterrupt):
            if name := own_submission():
                JobsApi(_OWN_DASHBOARD).stop(name)
                time.sleep(10)  # Ray's signal ends this.


def _check_references(profile: KubernetesLauncher, where: dict[str, str]) -> None:
    """Pods would wait for ever for one that is missing."""
    names = [
        *(f"secret/{name}" for name in (profile.secret, *profile.image_pull_secrets) if name),
        *(f"serviceaccount/{name}" for name in (profile.service_account,) if name),
        *(f"persistentvolumeclaim/{volume.claim}" for volume in profile.volumes),
    ]
    for name in names:
        with suppress(RefusedError):  # A user may be allowed to use what they may not read.
            if not _kubectl(where, "get", name, "--ignore-not-found", "--output=name").strip():
                raise InputError(f"the profile names {name}, which is not in the namespace")


def _check_admission(manifest: dict[str, Any], where: dict[str, str]) -> None:
    """A namespace that forbids a pod would say so only once the operator makes it, which for GPUs is hours later."""
    for group in manifest["spec"]["rayClusterSpec"]["workerGroupSpecs"]:
        pod = deep_merge({"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "ray-"}}, group["template"])
        try:
            _kubectl(where, "create", "--dry-run=server", "--filename=-", text=json.dumps(pod))
        except RefusedError as error:
            if "violates PodSecurity" in str(error):  # A user need not be allowed to create pods.
                remedy = "Use a namespace that allows it, or `lock_memory: false` on nodes with no memlock limit"
                raise InputError(
                    f"the namespace would refuse the {group['groupName']} pods: {error}. {remedy}"
                ) from None


def _flags(where: dict[str, str]) -> list[str]:
    return [f"--{name}={value}" for name, value in where.items()]


def _kubectl(where: dict[str, str], *arguments: str, text: str = "") -> str:
    return call("kubectl", *_flags(where), "--request-timeout=20s", *arguments, text=text)


class _ManifestDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        # kubectl takes `n`, `1e3` and `0o7` for a boolean and numbers, where PyYAML sees no need for quotes.
        plain = re.fullmatch(r"[A-Za-z/][\w./ -]+", text, re.ASCII)
        style = None if plain else "'" if text.isascii() and text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_ManifestDumper.add_representer(str, _ManifestDumper.represent_text)


# Ray must have stopped waiting for its work to leave before Kubernetes kills the pod.
_SECONDS_TO_SHUT_DOWN = 5
_GPU = "nvidia.com/gpu"
_UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}

# KubeRay gives a job up for good once its head has not answered for 300 seconds, but retries one whose submitter has
# failed three times. So the submitter fails after 40 seconds without the head, and no pod stays long on a dead node.
_HEAD_ANSWERS = {
    "exec": {"command": ["sh", "-c", 'wget -q -t 1 -T 8 -O /dev/null "http://$RAY_DASHBOARD_ADDRESS/api/gcs_healthz"']},
    "periodSeconds": 10,
    "timeoutSeconds": 10,
    "failureThreshold": 4,
    "terminationGracePeriodSeconds": 1,
}
_LEAVING_DEAD_NODES = [
    {"key": f"node.kubernetes.io/{taint}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 20}
    for taint in ("unreachable", "not-ready")
]

# Kubernetes puts a capability into effect only for root. So the container starts as root, and hands it to Ray's user.
_LOCKING_MEMORY = {
    "command": [
        *(
            "setpriv",
            "--reuid=1000",
            "--regid=1000",
            "--clear-groups",
            "--inh-caps=+ipc_lock",
            "--ambient-caps=+ipc_lock",
        ),
        *("bash", "-c", 'unset HOME; export HOME=~; ulimit -n 65536; eval "exec $KUBERAY_GEN_RAY_START_CMD"'),
    ],
    "securityContext": _UNPRIVILEGED | {"capabilities": {"drop": ["ALL"], "add": ["IPC_LOCK", "SETUID", "SETGID"]}},
}


def ray_job(profile: KubernetesLauncher, job: JobSpec, stages: Collection[str]) -> dict[str, Any]:
    cpu, early = profile.cpu, any(stage in CPU_STAGES for stage in stages)
    gpu = profile.gpu if not cpu or set(stages) - set(CPU_STAGES) else None
    for_data = cpu or gpu
    assert for_data
    job = replace(job, cpus=for_data.workers * for_data.cpus, gpus=gpu.workers * gpu.gpus if gpu else 0)
    head = {
        "rayStartParams": _ray_start(profile.head) | {"num-cpus": "0", "disable-usage-stats": "true"},
        "template": _pod(profile, profile.head, {VARIABLE: job.to_json()}),
    }
    # One CPU worker is there from the start, for the run to check what workers can reach.
    groups = [
        _group(profile, name, pods, int(early and pods is for_data))
        for name, pods in {"cpu": cpu, "gpu": gpu}.items()
        if pods
    ]
    spec = {
        "entrypoint": " ".join(["python", *COMMAND]),
        "backoffLimit": profile.retries,
        "shutdownAfterJobFinishes": True,
        "ttlSecondsAfterFinished": profile.keep_seconds,
        "rayClusterSpec": {
            "rayVersion": f"{SUPPORTED_RAY[-1]}.0",
            "authOptions": {"mode": "token"},
            "enableInTreeAutoscaling": True,
            "autoscalerOptions": {"version": "v2", "upscalingMode": "Default", "securityContext": _UNPRIVILEGED},
            "headGroupSpec": head,
            "workerGroupSpecs": groups,
        },
    }
    if profile.spec.get("submissionMode", "K8sJobMode") == "K8sJobMode":
        spec["submitterPodTemplate"] = _submitter(_pod(profile, profile.head, {}))
    metadata = _present(name=job.job_name, namespace=profile.namespace, labels=profile.labels)
    return {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": metadata, "spec": _overlaid(spec, profile.spec)}


def _group(profile: KubernetesLauncher, name: str, pods: WorkerPods, replicas: int) -> dict[str, Any]:
    drain = {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(pods.grace_seconds - _SECONDS_TO_SHUT_DOWN)}
    return {
        "groupName": name,
        "replicas": replicas,
        "minReplicas": 0,
        "maxReplicas": pods.workers,
        "rayStartParams": _ray_start(pods),
        "template": _pod(profile, pods, drain),
    }


def _submitter(head: dict[str, Any]) -> dict[str, Any]:
    """KubeRay's own takes only the head's image, which a private registry or a tainted node would refuse it."""
    (ray,), resources = head["spec"]["containers"], {"cpu": "500m", "memory": "1Gi"}
    container = {key: ray[key] for key in ("image", "securityContext")}
    container |= {"name": "ray-job-submitter", "resources": {"requests": resources, "limits": resources}}
    container |= {"livenessProbe": _HEAD_ANSWERS}
    return _overlaid(head, {"spec": {"containers": [container], "volumes": None}})


def _ray_start(pods: Pods) -> dict[str, str]:
    return {"num-cpus": str(pods.cpus), "object-store-memory": str(OBJECT_STORE_BYTES), **pods.ray_start}


def _pod(profile: KubernetesLauncher, pods: Pods, own_variables: dict[str, str]) -> dict[str, Any]:
    worker = pods if isinstance(pods, WorkerPods) else None
    gpus = {_GPU: pods.gpus} if isinstance(pods, GpuPods) else {}
    resources = {"cpu": pods.cpus, "memory": f"{pods.memory}Mi", **gpus, **pods.resources}
    claims = {f"volume-{index}": volume for index, volume in enumerate(profile.volumes)}
    spot, locks = bool(worker and worker.spot), isinstance(pods, GpuPods) and pods.locks_memory
    # A CUDA image asks for all of a node's GPUs, and the device plugin overrules that only where it grants some.
    variables = profile.env | ({} if gpus else {"NVIDIA_VISIBLE_DEVICES": "void"}) | own_variables
    container = _present(
        name="ray",
        image=(worker and worker.image) or profile.image,
        # Kubernetes would expand $(NAME), and reads $$ as $.
        env=[{"name": name, "value": text.replace("$", "$$")} for name, text in variables.items()],
        envFrom=profile.secret and [{"secretRef": {"name": profile.secret}}],
        resources={"requests": resources, "limits": resources},
        volumeMounts=[
            {"name": "shared-memory", "mountPath": "/dev/shm"},
            *({"name": name, "mountPath": volume.path} for name, volume in claims.items()),
        ],
        **(_LOCKING_MEMORY if locks else {"securityContext": _UNPRIVILEGED}),
    )
    tolerated = [*gpus, *(profile.spot_labels if spot else ())]
    user = {"runAsUser": 0} if locks else {"runAsNonRoot": True}
    spec = _present(
        containers=[container],
        volumes=[
            {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": f"{pods.shared_memory}Mi"}},
            *({"name": name, "persistentVolumeClaim": {"claimName": volume.claim}} for name, volume in claims.items()),
        ],
        restartPolicy="Never",
        terminationGracePeriodSeconds=worker and worker.grace_seconds,
        serviceAccountName=profile.service_account,
        imagePullSecrets=[{"name": name} for name in profile.image_pull_secrets],
        securityContext={**user, "seccompProfile": {"type": "RuntimeDefault"}},
        nodeSelector=pods.node_selector,
        affinity=_affinity(profile.spot_labels, spot),
        tolerations=[
            *(toleration.model_dump(exclude_none=True) for toleration in pods.tolerations),
            *_LEAVING_DEAD_NODES,  # The first that matches a taint counts.
            *({"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in tolerated),
        ],
    )
    # Node autoscalers would otherwise move the head to pack the nodes, and the run would start again.
    staying = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
    own_command = {"ray.io/overwrite-container-cmd": "true"} if locks else {}
    annotations = (own_command if worker else staying) | profile.annotations
    return _present(metadata=_present(labels=profile.labels, annotations=annotations), spec=spec)


def _affinity(spot_labels: dict[str, str], spot: bool) -> dict[str, Any]:
    tests = [{"key": key, "operator": "In" if spot else "NotIn", "values": [v]} for key, v in spot_labels.items()]
    # A node must pass one of the terms, and so all the tests within that term.
    terms = [{"matchExpressions": [test]} for test in tests] if spot else [{"matchExpressions": tests}]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _overlaid(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """A null removes its key."""
    merged = deep_merge(ours, theirs).items()
    return {
        key: _overlaid(value, {}) if isinstance(value, dict) else value for key, value in merged if value is not None
    }


_MODES = ("K8sJobMode", "HTTPMode", "SidecarMode")
_KUBERAYS_VARIABLES = ("RAY_REDIS_ADDRESS", "REDIS_USERNAME", "RAY_enable_autoscaler_v2")
RAY_START_OPTIONS = (
    *("num-cpus", "num-gpus", "memory", "resources", "labels", "labels-file", "node-name", "node-ip-address"),
    *("object-store-memory", "object-spilling-directory", "plasma-directory", "temp-dir"),
    *("port", "node-manager-port", "object-manager-port", "min-worker-port", "max-worker-port", "worker-port-list"),
    *("dashboard-agent-grpc-port", "dashboard-agent-listen-port", "runtime-env-agent-port", "metrics-export-port"),
    *("dashboard-host", "include-log-monitor", "disable-usage-stats", "ray-client-server-port"),
    *("enable-resource-isolation", "system-reserved-cpu", "system-reserved-memory", "cgroup-path"),
)


def check_manifest(manifest: dict[str, Any]) -> None:
    try:
        problems = list(_problems(manifest["metadata"]["name"], manifest["spec"]))
    except (KeyError, TypeError, AttributeError) as error:
        problems = [f"the profile's `spec` removes a field, or gives it the wrong shape ({error!r})"]
    if problems:
        raise InputError("\n  ".join(["KubeRay could not run this job:", *problems]))


def _problems(name: str, spec: dict[str, Any]) -> Iterator[str]:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,45}[a-z0-9])?", name):
        yield f"its name, {name}, should have up to 47 small letters, digits and '-'"
    for key in ("backoffLimit", "ttlSecondsAfterFinished", "activeDeadlineSeconds", "preRunningDeadlineSeconds"):
        least = int(key.endswith("DeadlineSeconds"))
        if spec.get(key, least) < least:
            yield f"spec.{key} should be at least {least}"
    if (mode := spec.get("submissionMode", _MODES[0])) not in _MODES:
        yield f"spec.submissionMode cannot be {mode!r}; {did_you_mean(mode, _MODES)}"
    if not spec.get("shutdownAfterJobFinishes") and (spec.get("ttlSecondsAfterFinished") or spec.get("suspend")):
        yield "spec.ttlSecondsAfterFinished and spec.suspend need spec.shutdownAfterJobFinishes"
    if spec.get("shutdownAfterJobFinishes") and "deletionRules" in spec.get("deletionStrategy", {}):
        yield "spec.deletionStrategy.deletionRules cannot go with spec.shutdownAfterJobFinishes"
    if mode == "SidecarMode" and (others := sorted(spec.keys() & {"submitterConfig", "submitterPodTemplate"})):
        yield f"spec.{others[0]} cannot go with SidecarMode"
    if "clusterSelector" in spec:
        yield "spec.clusterSelector names a cluster that is already there: use a profile of `kind: ray` for that"
    try:
        runtime = yaml.safe_load(spec.get("runtimeEnvYAML", "")) or {}
    except yaml.YAMLError:
        runtime = None
    if not isinstance(runtime, dict):
        yield "spec.runtimeEnvYAML should be a YAML mapping"
    if redacted(spec) != spec or _names_a_secret([spec, runtime]):
        yield "it would hold a secret: put that into the Secret that the profile's `secret` names"
    cluster = spec["rayClusterSpec"]
    if cluster["authOptions"]["mode"] != "token" or cluster["authOptions"].get("enableK8sTokenAuth"):
        yield "authOptions should stay `mode: token`, without enableK8sTokenAuth"
    for variable in cluster["headGroupSpec"]["template"]["spec"]["containers"][0].get("env", ()):
        if variable["name"] in _KUBERAYS_VARIABLES:
            yield f"env.{variable['name']} is for KubeRay to set"
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        yield from _problems_of_group(group.get("groupName", "head"), group)


def _problems_of_group(name: str, group: dict[str, Any]) -> Iterator[str]:
    if not 0 <= group.get("minReplicas", 0) <= group.get("maxReplicas", 1 << 31):
        yield f"{name}: minReplicas should lie between 0 and maxReplicas"
    for option, value in group.get("rayStartParams", {}).items():
        if option not in RAY_START_OPTIONS:
            yield f"{name}.ray_start: `ray start` has no {option!r}; {did_you_mean(option, RAY_START_OPTIONS)}"
        elif option == "labels":
            yield f"{name}.ray_start.labels: KubeRay refuses this option"
        elif option != "resources" and not re.fullmatch(r"[\w.,:/=@+-]+", value, re.ASCII):
            yield f"{name}.ray_start.{option}: KubeRay hands this to a shell unquoted, so it cannot be {value!r:.60}"
        elif option == "resources" and not re.fullmatch(r'"\{[\w\\":,. /-]*\}"', value, re.ASCII):
            yield rf"""{name}.ray_start.resources: KubeRay needs it quoted for a shell: '"{{\"name\": 1}}"'"""


def _names_a_secret(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_names_a_secret, value))
    if not isinstance(value, dict):
        return False
    names = [value.get("name")] * ("value" in value) + list(value.get("env_vars") or ())
    return any(SECRET_VARIABLE.fullmatch(str(name)) for name in names) or _names_a_secret(list(value.values()))
