"""Runs as a KubeRay RayJob, through `kubectl`."""

from __future__ import annotations

import json
import re
import shlex
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import yaml

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.launch.kubernetes_manifest import check_manifest, ray_job
from orchestrator.launch.kubernetes_profile import KubernetesProfile
from orchestrator.launch.launcher import Handle, JobSpec, JobState, RefusedError, call
from orchestrator.store.filesystem import is_local

_RESOURCE = "rayjobs.ray.io"
_OWN_DASHBOARD = "http://127.0.0.1:8265"
_REFUSALS = ("(BadRequest)", "(Forbidden)", "(NotFound)", "is invalid", "error validating")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        # kubectl takes `n`, `1e3` and `0o7` for a boolean and numbers, where PyYAML sees no need for quotes.
        plain = re.fullmatch(r"[A-Za-z/][\w./ -]+", text, re.ASCII)
        style = None if plain else "'" if text.isascii() and text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def render(profile: KubernetesProfile, order: JobSpec, stages: Collection[str]) -> str:
    manifest = json.loads(json.dumps(ray_job(profile, order, stages)))
    check_manifest(manifest)
    return yaml.dump(manifest, Dumper=_Dumper, sort_keys=False, width=1 << 30)


def start(profile: KubernetesProfile, order: JobSpec, stages: Collection[str]) -> Handle:
    if is_local(order.address) and not any(order.address.startswith(f"{v.path.rstrip('/')}/") for v in profile.volumes):
        remedy = "Set `store` to a bucket, or mount the folder through the profile's `volumes`"
        raise InputError(f"{order.address} is in a folder that only this machine can see, and no pod. {remedy}")
    text = render(profile, order, stages)
    where = {"context": profile.context or call("kubectl", "config", "current-context").strip()}
    where |= {"namespace": profile.namespace} if profile.namespace else {}
    _check_references(profile, where)
    try:
        created = json.loads(_kubectl(where, "create", "--validate=strict", "--output=json", "--filename=-", text=text))
    except RefusedError as error:
        if "no matches for kind" in str(error):
            raise InputError("this Kubernetes cluster has no RayJob resource: install the KubeRay operator") from None
        if any(words in str(error) for words in _REFUSALS):
            raise InputError(f"Kubernetes refuses the job: {error}") from None
        raise
    where["namespace"] = created["metadata"]["namespace"]
    output = shlex.join(["kubectl", *_flags(where), "logs", f"job/{order.job_name}"])
    return Handle("kubernetes", [order.job_name], where, output)


def look(handle: Handle) -> JobState:
    found = _kubectl(handle.where, "get", _RESOURCE, handle.ids[0], "--ignore-not-found", "--output=json")
    if not found.strip():
        return JobState("ended", "deleted")
    status = json.loads(found).get("status", {})
    deployment = status.get("jobDeploymentStatus") or "New"
    if deployment in ("Complete", "Failed", "ValidationFailed"):
        last_line = status.get("message", "").strip().rpartition("\n")[2]
        return JobState("ended", f"{deployment}: {last_line}" if last_line else deployment)
    return JobState("running" if deployment == "Running" else "queued", deployment)


def stop(handle: Handle) -> None:
    _kubectl(handle.where, "delete", _RESOURCE, handle.ids[0], "--ignore-not-found", "--wait=false")


def forgo_retries() -> None:
    """On the head. KubeRay retries every job that fails, whatever its exit status, but none that was stopped."""
    from orchestrator.compute.jobs_api import JobsApi, own_submission

    with suppress(OrchestratorError, KeyboardInterrupt):
        if name := own_submission():
            JobsApi(_OWN_DASHBOARD).stop(name)
            time.sleep(10)  # Ray's signal ends this.


def _check_references(profile: KubernetesProfile, where: dict[str, str]) -> None:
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


def _flags(where: dict[str, str]) -> list[str]:
    return [f"--{name}={value}" for name, value in where.items()]


def _kubectl(where: dict[str, str], *arguments: str, text: str = "") -> str:
    return call("kubectl", *_flags(where), "--request-timeout=20s", *arguments, text=text)
