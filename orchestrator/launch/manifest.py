"""The RayJob. It is one object, with the config in the head's environment, so that deleting it leaves nothing."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from orchestrator.compute.cluster import OBJECT_STORE_BYTES, SUPPORTED_RAY
from orchestrator.config.cluster_kubernetes import GpuWorkers, KubernetesProfile, Pods, Workers
from orchestrator.launch.launcher import CPU_STAGES
from orchestrator.launch.order import COMMAND, VARIABLE, Order

# Ray must have stopped waiting for its work to leave before Kubernetes kills the pod.
_SECONDS_TO_SHUT_DOWN = 5
_GPU = "nvidia.com/gpu"


def ray_job(profile: KubernetesProfile, order: Order, stages: Collection[str]) -> dict[str, Any]:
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
