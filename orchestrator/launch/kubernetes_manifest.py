"""The KubeRay RayJob, and the checks of what the API server would accept and the operator then fail on."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import yaml

from orchestrator.compute.cluster import OBJECT_STORE_BYTES, SUPPORTED_RAY
from orchestrator.errors import InputError, did_you_mean
from orchestrator.launch.kubernetes_profile import GpuWorkers, KubernetesProfile, Pods, Workers
from orchestrator.launch.launcher import COMMAND, CPU_STAGES, VARIABLE, JobSpec
from orchestrator.launch.profiles import SECRET_VARIABLE
from orchestrator.store.filesystem import redacted

# Ray must have stopped waiting for its work to leave before Kubernetes kills the pod.
_SECONDS_TO_SHUT_DOWN = 5
_GPU = "nvidia.com/gpu"


def ray_job(profile: KubernetesProfile, order: JobSpec, stages: Collection[str]) -> dict[str, Any]:
    cpu, early = profile.cpu, any(stage in CPU_STAGES for stage in stages)
    gpu = profile.gpu if not cpu or set(stages) - set(CPU_STAGES) else None
    for_data = cpu or gpu
    assert for_data
    order = replace(order, cpus=for_data.workers * for_data.cpus, gpus=gpu.workers * gpu.gpus if gpu else 0)
    head = {
        "rayStartParams": _ray_start(profile.head) | {"num-cpus": "0", "disable-usage-stats": "true"},
        "template": _pod(profile, profile.head, {VARIABLE: order.to_json()}),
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
            "rayVersion": f"{SUPPORTED_RAY}.0",
            "authOptions": {"mode": "token"},
            "enableInTreeAutoscaling": True,
            "autoscalerOptions": {"version": "v2", "upscalingMode": "Default"},
            "headGroupSpec": head,
            "workerGroupSpecs": groups,
        },
    }
    if profile.spec.get("submissionMode", "K8sJobMode") == "K8sJobMode":
        spec["submitterPodTemplate"] = _submitter(_pod(profile, profile.head, {}))
    metadata = _present(name=order.job_name, namespace=profile.namespace, labels=profile.labels)
    return {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": metadata, "spec": _overlaid(spec, profile.spec)}


def _group(profile: KubernetesProfile, name: str, pods: Workers, replicas: int) -> dict[str, Any]:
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
    return _overlaid(head, {"spec": {"containers": [container], "volumes": None}})


def _ray_start(pods: Pods) -> dict[str, str]:
    return {"num-cpus": str(pods.cpus), "object-store-memory": str(OBJECT_STORE_BYTES), **pods.ray_start}


def _pod(profile: KubernetesProfile, pods: Pods, own_variables: dict[str, str]) -> dict[str, Any]:
    worker = pods if isinstance(pods, Workers) else None
    gpus = {_GPU: pods.gpus} if isinstance(pods, GpuWorkers) else {}
    resources = {"cpu": pods.cpus, "memory": f"{pods.memory}Mi", **gpus, **pods.resources}
    claims = {f"volume-{index}": volume for index, volume in enumerate(profile.volumes)}
    spot = bool(worker and worker.spot)
    container = _present(
        name="ray",
        image=(worker and worker.image) or profile.image,
        # Kubernetes would expand $(NAME), and reads $$ as $.
        env=[{"name": name, "value": text.replace("$", "$$")} for name, text in (profile.env | own_variables).items()],
        envFrom=profile.secret and [{"secretRef": {"name": profile.secret}}],
        resources={"requests": resources, "limits": resources},
        volumeMounts=[
            {"name": "shared-memory", "mountPath": "/dev/shm"},
            *({"name": name, "mountPath": volume.path} for name, volume in claims.items()),
        ],
        securityContext={"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    )
    tolerated = [*gpus, *(profile.spot_labels if spot else ())]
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
        securityContext={"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        nodeSelector=pods.node_selector,
        affinity=_affinity(profile.spot_labels, spot),
        tolerations=[
            *(toleration.model_dump(exclude_none=True) for toleration in pods.tolerations),
            *({"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in tolerated),
        ],
    )
    # Node autoscalers would otherwise move the head to pack the nodes, and the run would start again.
    staying = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
    annotations = ({} if worker else staying) | profile.annotations
    return _present(metadata=_present(labels=profile.labels, annotations=annotations), spec=spec)


def _affinity(spot_labels: dict[str, str], spot: bool) -> dict[str, Any]:
    tests = [{"key": key, "operator": "In" if spot else "NotIn", "values": [v]} for key, v in spot_labels.items()]
    # A node must pass one of the terms, and so all the tests within that term.
    terms = [{"matchExpressions": [test]} for test in tests] if spot else [{"matchExpressions": tests}]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _overlaid(ours: Any, theirs: Any) -> Any:
    """Mappings merge, anything else replaces, and null removes."""
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return theirs
    merged = ours | {key: _overlaid(ours.get(key), value) for key, value in theirs.items()}
    return {key: value for key, value in merged.items() if value is not None}


_MODES = ("K8sJobMode", "HTTPMode", "SidecarMode")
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
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        yield from _problems_of_group(group.get("groupName", "head"), group)


def _problems_of_group(name: str, group: dict[str, Any]) -> Iterator[str]:
    if not 0 <= group.get("minReplicas", 0) <= group.get("maxReplicas", 1 << 31):
        yield f"{name}: minReplicas should lie between 0 and maxReplicas"
    for option, value in group.get("rayStartParams", {}).items():
        if option not in RAY_START_OPTIONS:
            yield f"{name}.ray_start: `ray start` has no {option!r}; {did_you_mean(option, RAY_START_OPTIONS)}"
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
