"""What the API server accepts in a RayJob, and the operator or a pod then fails on."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import yaml

from orchestrator.config.cluster import SECRET_VARIABLE
from orchestrator.config.section import did_you_mean
from orchestrator.errors import InputError
from orchestrator.store.filesystem import redacted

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
